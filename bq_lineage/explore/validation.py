"""Decide which unresolved references and config columns are certain to make a job fail."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from bq_lineage.explore.formatting import format_unresolved
from bq_lineage.explore.graph.column_paths import get_leaf_name
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.nodes import LineageNode, Transformation
from bq_lineage.explore.lookup import suggest_names
from bq_lineage.model import UnresolvedItem

_CREATE_IF_NOT_EXISTS = re.compile(r"\b(?:TABLE|VIEW)\s+IF\s+NOT\s+EXISTS\b", re.IGNORECASE)
_STAR_OR_COPY = re.compile(
    r"\*\s*+(?:[,#]|--|/\*|FROM\b|EXCEPT\b|REPLACE\b)|\|>|\b(?:CLONE|COPY|LIKE)\s++[`\w]", re.IGNORECASE
)
_SCHEMA_CHANGES = ("CREATE", "OVERWRITE", "ALTER", "RENAME")


class JobProblem(NamedTuple):
    """An unresolved reference in the job of `writer`."""

    writer: Transformation
    item: UnresolvedItem
    is_invalid: bool = False
    """Whether the job is certain to fail. Unlike `item.is_invalid`, this requires that the schemas are reliable."""
    hint: str = ""

    def format_message(self) -> str:
        message = format_unresolved(self.item) + (" (in a CTE that is never referenced)" * self.item.is_unreferenced)
        return f"{message}. {self.hint}".rstrip() if self.is_invalid else message


def _has_unresolved_statement(job: JobSummary) -> bool:
    return any(item.level == "statement" for item in job.unresolved)


def _has_unreliable_schema(node: LineageNode, graph: LineageGraph) -> bool:
    """Return whether the real table may have other columns than the complete schema that its readers were given."""
    if node.name in graph.disabled_actions:
        return True  # The table, if it exists, was built by an earlier version of the action.
    if "schema" not in node.input_facets:
        return False
    return any(
        # A supplied schema describes the table before the writer replaces it.
        (writer.replaces_output and not writer.is_schema_complete)
        or (writer.job.target == node.name and _has_unresolved_statement(writer.job))
        or (writer.lifecycle_change == "CREATE" and _CREATE_IF_NOT_EXISTS.search(writer.job.sql or ""))
        for writer in node.data_writers
    )


def _find_unreliable_tables(graph: LineageGraph) -> set[LineageNode]:
    """Return the tables with an unreliable schema, and those that may inherit their columns from one."""
    pending = [node for node in graph.nodes if _has_unreliable_schema(node, graph)]
    tables = set(pending)
    while pending:
        for reader in pending.pop().readers:
            if reader.output not in tables and _STAR_OR_COPY.search(reader.job.sql or ""):
                tables.add(reader.output)
                pending.append(reader.output)
    return tables


def _is_added_by_other_job(item: UnresolvedItem, node: LineageNode) -> bool:
    """Return whether several jobs define the columns of `node`, so that `item` may depend on their order."""
    writers = [writer for writer in node.data_writers if writer.lifecycle_change in _SCHEMA_CHANGES]
    if len({writer.job.source_location for writer in writers}) < 2:
        return False
    name = get_leaf_name(item.column or "").lower()
    return not name or any(name == get_leaf_name(path) for writer in writers for path in writer.schema_paths)


def _format_hint(item: UnresolvedItem, tables: list[LineageNode]) -> str:
    column_names = [column.name for table in tables for column in table.schema.columns.values()]
    suggestions = suggest_names(get_leaf_name(item.column), column_names) if item.column else []
    return f"Did you mean {suggestions[0]}?" if suggestions else ""


def _find_config_errors(writer: Transformation) -> Iterator[JobProblem]:
    """Yield an error for each column in the Dataform config of `writer` that its query does not have."""
    for setting, column in writer.job.key_columns if writer.output.name == writer.job.target else ():
        if writer.output.is_column_absent(column.lower()):
            message = f"{setting} names the column {column}, which the query does not have"
            item = UnresolvedItem(message, level="column", column=column, is_invalid=True)
            yield JobProblem(writer, item, True, _format_hint(item, [writer.output]))


def _group_writers_by_job(graph: LineageGraph) -> Iterator[list[Transformation]]:
    """Yield the transformations of each action, file or other job, starting with the one that writes its target."""
    groups: dict[str, list[Transformation]] = {}
    for node in graph.nodes:
        for writer in node.writers:
            if writer.job.unresolved or writer.job.key_columns:
                groups.setdefault(writer.job.target or writer.job.source_location, []).append(writer)
    for writers in groups.values():
        yield sorted(writers, key=lambda writer: (writer.output.is_job, writer.output.name != writer.job.target))


def _is_untested_code(job: JobSummary) -> bool:
    """Return whether `job` is code that has not just run successfully, which would show that a schema is outdated."""
    return job.is_defined_in_code and (job.is_declared or not job.has_succeeded)


def find_job_problems(graph: LineageGraph) -> Iterator[JobProblem]:
    """Yield the unresolved references and the errors of each job in `graph`."""
    unreliable_tables = _find_unreliable_tables(graph)
    # An operation that could not be analyzed may add columns to any table before its dependents run.
    opaque_operations = {job.target for job in graph.jobs if job.type == "operation" and _has_unresolved_statement(job)}
    for writers in _group_writers_by_job(graph):
        main_writer = writers[0]
        job = main_writer.job
        tables = list({node: None for writer in writers for node in writer.inputs.values()})
        tables += [writer.output for writer in writers if not writer.replaces_output]
        is_certain = _is_untested_code(job) and opaque_operations.isdisjoint(job.dependencies)
        if is_certain and main_writer.output not in unreliable_tables:
            yield from _find_config_errors(main_writer)
        is_certain = is_certain and unreliable_tables.isdisjoint(tables)
        error_messages = set()
        for item in dict.fromkeys(item for writer in writers for item in writer.job.unresolved):
            if not (item.is_invalid and is_certain) or any(_is_added_by_other_job(item, table) for table in tables):
                yield JobProblem(main_writer, item)
            elif item.message not in error_messages:  # The full and the incremental query often have the same error.
                error_messages.add(item.message)
                yield JobProblem(main_writer, item, True, _format_hint(item, tables))
