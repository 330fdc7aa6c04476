"""Determine which temporary tables a job shares with other jobs, without analyzing its SQL."""

import re
from collections.abc import Iterator, Mapping
from typing import Literal, NamedTuple

from bq_lineage import names
from bq_lineage.model import BigQueryJob, Dataset
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher

WriteMode = Literal["replace", "append", "modify", "drop"]
"""`append` creates the table if it does not exist, and `modify` requires it to exist."""

TABLE_REFERENCE_PATTERN = re.compile(
    r"\b(?:(?P<append>create\s+(?:external\s+)?table\s+if\s+not\s+exists|load\s+data\s+into)"
    r"|(?P<replace>create\s+(?:or\s+replace\s+)?(?:external\s+)?(?:table|view)|truncate\s+table|load\s+data\s+overwrite)"
    r"|(?P<drop>drop\s+(?:external\s+)?(?:table|view)(?:\s+if\s+exists)?)"
    r"|(?P<alter>alter\s+table(?:\s+if\s+exists)?)"
    r"|(?P<modify>(?:insert|merge)(?:\s+into)?|update|delete(?:\s+from)?)"
    r"|from|join|using|copy|clone|like)"
    r"\s+(?P<path>(?:`[^`\n]++`|[\w-]++)(?:\.(?:`[^`\n]++`|[\w-]++)){0,2})(?P<rename>(?=\s+rename\s+to\b))?",
    re.IGNORECASE,
)
"""Matches a table path with the keywords before it."""

_WRITE_MODES: tuple[WriteMode, ...] = ("replace", "append", "modify", "drop")
_IF_NOT_EXISTS_PATTERN = re.compile(r"table\s+if\s+not\s+exists\b")


class TableUsage(NamedTuple):
    """The temporary tables of one top-level job."""

    reads: tuple[Dataset, ...]
    """The tables that it reads with rows from earlier jobs."""
    writes: Mapping[Dataset, WriteMode]
    """The net effect of its successful statements on each table."""


NO_USAGE = TableUsage((), {})


def find_table_usage(job: BigQueryJob, matcher: TemporaryTableMatcher) -> TableUsage:
    """Return the temporary tables that `job` and its children read and write."""
    if not (
        job.children
        or any(map(matcher.is_temporary, job.input_datasets + job.referenced_views + job.output_datasets))
        or _lacks_listed_tables(job)
    ):
        return NO_USAGE
    reads: dict[Dataset, None] = {}
    writes: dict[Dataset, WriteMode] = {}
    for table, mode in _iterate_accesses(job, matcher):
        previous_mode = writes.get(table)
        if "._SESSION." in table.name:  # All sessions use this alias, so it identifies no table.
            continue
        if mode is None:
            if previous_mode not in ("replace", "drop"):
                reads[table] = None
        elif previous_mode is None or mode in ("replace", "drop"):
            writes[table] = mode
        elif previous_mode == "drop":
            writes[table] = "replace"
    return TableUsage(tuple(reads), writes)


def may_be_skipped(job: BigQueryJob) -> bool:
    """Return whether `job` is a CREATE TABLE IF NOT EXISTS whose record does not specify whether it was skipped."""
    if job.lifecycle_change or job.skipped or not (job.statement_type or "").startswith("CREATE"):
        return False
    sql = (job.sql or "").lower()
    return "exists" in sql and _IF_NOT_EXISTS_PATTERN.search(sql) is not None


def _lacks_listed_tables(job: BigQueryJob) -> bool:
    """Return whether only the SQL of `job` shows its tables, as for DDL, a failed statement or a childless script."""
    if job.type != "QUERY" or job.statement_type == "SELECT":
        return False
    if not job.output_datasets or job.status != "COMPLETE":
        return True
    return job.statement_type in ("SCRIPT", "CREATE_TABLE", "CREATE_VIEW", "ALTER_TABLE")


def _iterate_accesses(job: BigQueryJob, matcher: TemporaryTableMatcher) -> Iterator[tuple[Dataset, WriteMode | None]]:
    """Yield each temporary table that `job` uses, in execution order. The mode is None for a read."""
    has_succeeded = job.status == "COMPLETE" and not job.skipped
    for child in job.children:
        yield from _iterate_accesses(child, matcher)
    for table in filter(matcher.is_temporary, job.input_datasets + job.referenced_views):
        # BigQuery lists the target of a DML statement as read whether or not it was.
        if table not in job.output_datasets or (job.statement_type or "SELECT").startswith(("CREATE", "SELECT")):
            yield table, None
    if not job.children and job.sql and _lacks_listed_tables(job):
        yield from ((table, mode) for table, mode in _scan_sql(job, matcher) if has_succeeded or mode is None)
    if has_succeeded:
        yield from ((table, _get_write_mode(job, table)) for table in filter(matcher.is_temporary, job.output_datasets))


def _get_write_mode(job: BigQueryJob, table: Dataset) -> WriteMode:
    statement_type = job.statement_type or "SELECT"
    if statement_type.startswith("DROP"):
        return "drop"
    if job.lifecycle_change in ("OVERWRITE", "RENAME") or statement_type.startswith(("CREATE", "TRUNCATE")):
        return "append" if may_be_skipped(job) else "replace"
    if job.type == "QUERY" and statement_type in ("SELECT", "SCRIPT"):
        return "replace" if names.is_temporary_table(table) else "append"
    return "modify" if job.type == "QUERY" and statement_type != "LOAD_DATA" else "append"


def _scan_sql(job: BigQueryJob, matcher: TemporaryTableMatcher) -> Iterator[tuple[Dataset, WriteMode | None]]:
    """Yield the staging tables that the SQL of `job` names. A false match only adds a job to the analysis."""
    prefix = job.default_dataset or (job.project,)
    for match in TABLE_REFERENCE_PATTERN.finditer(job.sql or ""):
        parts = match["path"].replace("`", "").rsplit(".", 2)
        parts = [*prefix[: 3 - len(parts)], *parts]
        if len(parts) < 3 or not matcher.is_staging(table := names.make_table_dataset(*parts)):
            continue
        if match["alter"] and match["rename"] is not None:
            yield from ((table, None), (table, "drop"))
        else:
            yield table, "modify" if match["alter"] else next((mode for mode in _WRITE_MODES if match[mode]), None)
