"""Collect the findings of `check`, and find races, undeclared sources and tables with several writers."""

from collections.abc import Iterator
from itertools import chain
from typing import NamedTuple

from bq_lineage.explore import FINDING_KINDS
from bq_lineage.explore.action_order import ActionOrder
from bq_lineage.explore.graph.column_paths import get_leaf_name
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.nodes import LineageNode
from bq_lineage.explore.policy_tags import find_untagged_columns
from bq_lineage.explore.validation import find_job_problems
from bq_lineage.names import BIGQUERY_NAMESPACE

_METADATA_NAME_PARTS = ("INFORMATION_SCHEMA", "__TABLES__", "__TABLES_SUMMARY__", "__PARTITIONS_SUMMARY__")


class LineageFinding(NamedTuple):
    """One problem that the `check` command reports."""

    kind: str
    job: JobSummary
    message: str
    table: str | None = None
    line: int | None = None
    identifier: str | None = None
    """The column or table name to look for in the job's source file."""


def _index_writing_actions(node: LineageNode) -> dict[str, JobSummary]:
    """Return one job for each Dataform action that writes `node`, by target."""
    return {writer.job.target: writer.job for writer in node.data_writers if writer.job.target}


def _list_read_tables(graph: LineageGraph) -> Iterator[tuple[LineageNode, dict[str, JobSummary]]]:
    """Yield each BigQuery table with the Dataform actions that read it, by target."""
    for node in graph.nodes:
        if node.dataset.namespace == BIGQUERY_NAMESPACE and not node.is_job and node.readers:
            yield node, {reader.job.target: reader.job for reader in node.readers if reader.job.target}


def _expand_wildcard(node: LineageNode) -> list[LineageNode]:
    """Return `node` and, if it is a wildcard table, the tables that match it."""
    return [node, *(shard for writer in node.writers if writer.is_wildcard for shard in writer.inputs.values())]


def _find_races(graph: LineageGraph, order: ActionOrder) -> Iterator[LineageFinding]:
    for input_node, readers in _list_read_tables(graph):
        for node in _expand_wildcard(input_node):
            writers = _index_writing_actions(node)
            writer_mask = order.build_mask(writers)
            for target, reader in readers.items():
                if (target == node.name and target in writers) or writer_mask & order.ancestor_masks[target]:
                    continue
                # A writer that depends on the reader is not a race: the reader always gets the previous run's rows.
                if unordered_mask := writer_mask & ~(order.descendant_masks[target] | order.build_mask([target])):
                    writer = writers[order.get_first_target(unordered_mask)]
                    fix = "Use ref()" if writer.target == input_node.name else "Add that action to its dependencies"
                    reading, writing = ("calls", "creates") if node.is_routine else ("reads", "writes")
                    message = (
                        f"{reading} {node.label}, which {writer.source_location} {writing}, without depending on it."
                    )
                    yield LineageFinding("race", reader, f"{message} {fix}.", node.name, identifier=node.short_name)


def _find_undeclared_sources(graph: LineageGraph) -> Iterator[LineageFinding]:
    declared_prefixes = tuple(name[:-1] for name in graph.declarations if name.endswith("*"))
    for node, readers in _list_read_tables(graph):
        name = node.name
        is_known = node.is_declared or name in graph.disabled_actions or name.startswith(declared_prefixes)
        is_metadata = any(part in _METADATA_NAME_PARTS for part in name.upper().split("."))
        if is_known or is_metadata or node.is_routine or any(map(_index_writing_actions, _expand_wildcard(node))):
            continue
        message = f"reads {name}. Add a declaration, and use ref()."
        for reader in readers.values():
            if name not in reader.dependencies:
                yield LineageFinding("undeclared", reader, message, name, identifier=node.short_name)


def _find_multiple_writers(graph: LineageGraph, order: ActionOrder) -> Iterator[LineageFinding]:
    for node in graph.nodes:
        if not node.is_job and len(writers := _index_writing_actions(node)) > 1:
            main_target, *other_targets = sorted(
                writers, key=lambda target: (target != node.name, writers[target].source_location)
            )
            for target in other_targets:
                is_ordered = order.are_ordered(main_target, target)
                ordering = "in a fixed order" if is_ordered else "and neither depends on the other"
                message = f"writes {node.label}, as does {writers[main_target].source_location}, {ordering}."
                yield LineageFinding("writers", writers[target], message, node.name, identifier=node.short_name)


def _find_sql_problems(graph: LineageGraph) -> Iterator[LineageFinding]:
    for problem in find_job_problems(graph):
        writer, item, is_invalid, _ = problem
        is_invalid &= not item.is_unreferenced  # `diff` rejects a new one, but existing dead code may run.
        table = writer.output.name if is_invalid and not writer.output.is_job else None
        kind = "invalid" if is_invalid else "unresolved"
        yield LineageFinding(kind, writer.job, problem.format_message(), table, item.line, item.column)


def _find_untagged_columns(graph: LineageGraph) -> Iterator[LineageFinding]:
    for column in find_untagged_columns(graph):
        node, path = column.ref
        identifier = get_leaf_name(path or "")
        yield LineageFinding("untagged", column.writer.job, column.format_message(), node.name, identifier=identifier)


def check_graph(graph: LineageGraph) -> list[LineageFinding]:
    """Return the findings for `graph`, sorted by kind and then by source location."""
    order = ActionOrder(graph.disabled_actions | {job.target: job.dependencies for job in graph.jobs if job.target})
    findings = chain(
        _find_races(graph, order),
        _find_undeclared_sources(graph),
        _find_multiple_writers(graph, order),
        _find_sql_problems(graph),
        _find_untagged_columns(graph),
    )
    return sorted(findings, key=lambda finding: (FINDING_KINDS.index(finding.kind), finding.job.source_location))
