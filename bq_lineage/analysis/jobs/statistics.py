"""Derive flows from the tables that a job's record lists, for jobs whose SQL is absent or unresolved."""

import re
from collections.abc import Iterable

from bq_lineage import names
from bq_lineage.analysis.jobs.scope import JobScope
from bq_lineage.model import BigQueryJob, Dataset
from bq_lineage.sql.fingerprint import fingerprint_sql

_NO_INPUT_STATEMENT_PREFIXES = ("DROP", "TRUNCATE", "ALTER")
_NON_TABLE_STATEMENT_SUFFIXES = ("SCHEMA", "FUNCTION", "PROCEDURE", "POLICY", "POLICIES", "INDEX")
_WILDCARD_TABLE_PATTERN = re.compile(r"\b(\w++)`?\.`?(\w*+)\*`")


def filter_persistent_tables(datasets: Iterable[Dataset]) -> tuple[Dataset, ...]:
    """Return `datasets` without BigQuery's own temporary tables. Staging tables are kept."""
    return tuple([dataset for dataset in datasets if not names.is_temporary_table(dataset)])


class TemporaryTableTracker:
    """Maps each temporary table to the persistent tables upstream of it, according to the jobs added so far."""

    def __init__(self, scope: JobScope) -> None:
        self.scope = scope
        self.upstream_tables = {table: set(contents.inputs) for table, contents in scope.temporary_tables.items()}

    def add_job(self, job: BigQueryJob, *, calls_unknown_routine: bool = False) -> set[Dataset]:
        """Record the writes of `job`, and return the persistent tables that it read directly or indirectly."""
        inputs: set[Dataset] = set()
        for table in get_listed_inputs(job, calls_unknown_routine=calls_unknown_routine):
            inputs.update(self.upstream_tables.get(table, () if names.is_temporary_table(table) else (table,)))
        for output in filter(self.scope.is_temporary, job.output_datasets):
            replaces_rows = (job.statement_type or "").startswith(("CREATE", "TRUNCATE"))
            keeps_upstream = not replaces_rows or output in job.input_datasets
            self.upstream_tables[output] = inputs.union(self.upstream_tables.get(output, ()) if keeps_upstream else ())
        return inputs


def get_listed_outputs(job: BigQueryJob, scope: JobScope) -> list[Dataset]:
    """Return the persistent destination or DDL target of `job`, unless it is a dataset, routine, policy or index."""
    if (job.statement_type or "").endswith(_NON_TABLE_STATEMENT_SUFFIXES):
        return []
    return [table for table in job.output_datasets if not scope.is_temporary(table)]


def get_listed_inputs(job: BigQueryJob, *, calls_unknown_routine: bool = False) -> set[Dataset]:
    """Return the datasets that the record of `job` lists as read, including temporary tables.

    BigQuery lists a statement's target as read whether or not it was, so the target is excluded. It also lists the
    base tables of each view. If the complete SQL is available, only the tables that it names are kept, unless
    the job `calls_unknown_routine`, which may read any of the others.
    """
    if (job.statement_type or "").startswith(_NO_INPUT_STATEMENT_PREFIXES) and job.lifecycle_change != "RENAME":
        return set()
    external_files = (file for _, files in job.external_tables for file in files)
    inputs = {*job.input_datasets, *job.referenced_views, *external_files} - set(job.output_datasets)
    if not job.sql or not (job.referenced_views or "*`" in job.sql):
        return inputs
    # Jobs with the same fingerprint share a cached result, so it must not depend on a string literal or a comment.
    stripped_sql, _ = fingerprint_sql(job.sql)
    wildcards = _WILDCARD_TABLE_PATTERN.findall(stripped_sql)
    inputs = {
        table if contains_table_name(stripped_sql, table) else _replace_with_wildcard(table, wildcards)
        for table in inputs
    }
    if job.referenced_views and not (job.sql_truncated or calls_unknown_routine):
        unnamed_tables = {
            table
            for table in filter_persistent_tables(inputs)
            if table.namespace == names.BIGQUERY_NAMESPACE and not contains_table_name(stripped_sql, table)
        }
        if not unnamed_tables.issuperset(job.referenced_views):
            return inputs - unnamed_tables
    return inputs


def _replace_with_wildcard(table: Dataset, wildcards: list[tuple[str, str]]) -> Dataset:
    """Return the wildcard table that matches `table`, which is the name that SQL analysis reports, or else `table`."""
    project, dataset_id, table_id = names.split_table_name(table)
    for wildcard_dataset_id, prefix in wildcards if table.namespace == names.BIGQUERY_NAMESPACE else ():
        if wildcard_dataset_id == dataset_id and table_id.startswith(prefix):
            return names.make_table_dataset(project, dataset_id, f"{prefix}*")
    return table


def contains_table_name(sql: str, table: Dataset) -> bool:
    """Return whether the unqualified name of `table` occurs in `sql` as a whole word."""
    table_id = names.split_table_name(table)[2]
    return table_id in sql and re.search(rf"(?<!\w){re.escape(table_id)}(?!\w)", sql) is not None
