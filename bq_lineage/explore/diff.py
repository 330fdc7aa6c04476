"""Compare two lineage graphs, and find the jobs that still read a removed table or column."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from bq_lineage.explore.changes import ChangeType, LineageChange
from bq_lineage.explore.finding_changes import find_new_problems, find_new_untagged_columns
from bq_lineage.explore.formatting import join_names
from bq_lineage.explore.graph.column_paths import (
    get_leaf_name,
    get_parent_path,
    get_root_column,
    has_path_prefix,
    list_path_prefixes,
)
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.nodes import ROW_SET, LineageNode, Transformation
from bq_lineage.explore.graph.routines import find_callers
from bq_lineage.explore.graph.stars import find_star_outputs
from bq_lineage.explore.graph.traversal import NodeRef, traverse_graph
from bq_lineage.explore.sql_changes import SqlComparer
from bq_lineage.flows import map_to_source
from bq_lineage.model import Dataset

MAX_AFFECTED_NODES = 50
"""The number of downstream nodes that a change lists, nearest first. Without a limit the output is quadratic."""

_REJECTING_POLICIES = {"removed": ("IGNORE", "FAIL", "EXTEND"), "added": ("FAIL",)}
"""The values of `onSchemaChange` with which an incremental run fails if a column is removed or added."""


def compare_graphs(old_graph: LineageGraph, new_graph: LineageGraph) -> list[LineageChange]:
    """Return the changes from `old_graph` to `new_graph`, ordered by table."""
    old_nodes = {_get_node_key(node): node for node in old_graph.nodes}
    new_nodes = {_get_node_key(node): node for node in new_graph.nodes}
    sql_comparer = SqlComparer(old_graph.nodes, new_graph.nodes)
    removed_routines = {node.name for key, node in old_nodes.items() if node.is_routine and key not in new_nodes}
    callers_by_routine: dict[str, list[Transformation]] = {}
    for name, caller in dict.fromkeys(find_callers(new_graph.nodes, removed_routines)):
        callers_by_routine.setdefault(name, []).append(caller)
    changes: list[LineageChange] = []
    for key, new_node in (dict.fromkeys(old_nodes) | new_nodes).items():
        old_node = old_nodes.get(key)
        if old_node and old_node.data_writers and old_node.name in new_graph.disabled_actions and not old_node.is_job:
            changes.append(_build_disabled_change(old_node, new_node, callers_by_routine.get(old_node.name, [])))
        elif old_node and _is_table_removed(old_node, new_node):
            readers = _list_other_readers(new_node) if new_node else callers_by_routine.get(old_node.name, [])
            changes.append(
                LineageChange("removed", "table", NodeRef(old_node), before=old_node.kind, broken_readers=readers)
            )
        elif new_node:
            changes += (
                _compare_nodes(old_node, new_node, sql_comparer) if old_node else _list_added_node_changes(new_node)
            )
    changes += _drop_explained_problems(find_new_problems(old_graph, new_graph), changes)
    changes += find_new_untagged_columns(old_graph, new_graph)
    changes.sort(key=lambda change: _get_node_key(change.target.node))
    _set_affected_nodes(changes)
    return changes


def _get_node_key(node: LineageNode) -> tuple[str, bool, Dataset]:
    return node.name, node.is_job, node.dataset


def _list_other_readers(node: LineageNode) -> list[Transformation]:
    return [reader for reader in node.readers if reader.output is not node]


def _build_disabled_change(
    old_node: LineageNode, new_node: LineageNode | None, callers: list[Transformation]
) -> LineageChange:
    """Return the change for a table or routine whose action is now disabled. `callers` call the routine."""
    change = LineageChange("changed", "table", NodeRef(new_node or old_node), before=old_node.kind, after="disabled")
    readers = _list_other_readers(new_node) if new_node else callers
    if locations := list(dict.fromkeys(reader.job.source_location for reader in readers)):
        change.warning = (
            f"{old_node.label} is disabled, so it is no longer updated, but is still read by {join_names(locations)}."
        )
        change.job = next((writer for writer in old_node.writers if writer.job.target == old_node.name), readers[0]).job
    return change


def _drop_explained_problems(problems: Iterable[LineageChange], changes: list[LineageChange]) -> list[LineageChange]:
    """Return `problems` without the unknown columns that `changes` already report as removed but still read."""
    removed_columns = {
        (reader.job.source_location, get_leaf_name(change.target.path))
        for change in changes
        if change.target.path
        for reader in change.broken_readers
    }
    return [
        problem
        for problem in problems
        if not (problem.job and problem.item and problem.item.column)
        or all(
            (problem.job.source_location, name) not in removed_columns
            for name in problem.item.column.lower().split(".")
        )
    ]


def _check_incremental_change(change: LineageChange, old_node: LineageNode, new_node: LineageNode) -> None:
    """Set the error or warning of the column `change` if both nodes are an incremental table that cannot apply it."""
    old_job, job = (
        next((writer.job for writer in node.writers if writer.job.target == node.name and writer.job.incremental), None)
        for node in (old_node, new_node)
    )
    path = change.target.path
    if not (old_job and job and job.incremental and path):
        return
    if change.change_type == "added" and not old_node.is_column_absent(path):
        return
    policy = job.incremental.on_schema_change
    subject = f"{change.target.node.format_label(path)} was {change.change_type}"
    if policy in _REJECTING_POLICIES.get(change.change_type, ()):
        change.job = job
        change.error = (
            f"{subject}, so the next incremental run fails with onSchemaChange {policy}. "
            "Set onSchemaChange to SYNCHRONIZE, or run a full refresh."
        )
    elif policy == "IGNORE" and change.change_type == "added":
        change.job = job
        change.warning = (
            f"{subject}, but incremental runs omit it with onSchemaChange IGNORE. "
            "Set onSchemaChange to EXTEND, or run a full refresh."
        )


def _is_table_removed(old_node: LineageNode, new_node: LineageNode | None) -> bool:
    """Return whether the table no longer exists. The absence of a recent job that writes it is not sufficient."""
    if new_node is None:
        return True
    if not old_node.data_writers or new_node.data_writers:
        return False
    if new_node.writers and new_node.writers[-1].lifecycle_change == "DROP":
        return True
    return not new_node.is_declared and all(writer.job.is_defined_in_code for writer in old_node.data_writers)


def _list_added_node_changes(node: LineageNode) -> list[LineageChange]:
    edge_changes = [
        LineageChange("added", "edge", NodeRef(node), NodeRef(input_node))
        for key, (input_node, _) in _index_incoming_edges(node).items()
        if key.input_path is None
    ]
    return [LineageChange("added", "table", NodeRef(node), after=node.kind), *edge_changes]


def _compare_nodes(old_node: LineageNode, new_node: LineageNode, sql_comparer: SqlComparer) -> list[LineageChange]:
    changes = []
    was_written = bool(old_node.data_writers)
    is_written = bool(new_node.data_writers)
    if was_written != is_written or (was_written and old_node.kind != new_node.kind):
        changes.append(LineageChange("changed", "table", NodeRef(new_node), before=old_node.kind, after=new_node.kind))
    if was_written and not is_written:
        return changes
    for change in _compare_columns(old_node, new_node):
        _check_incremental_change(change, old_node, new_node)
        changes.append(change)
    added_or_removed_paths = {
        change.target.path for change in changes if change.change_type != "changed" and change.target.path
    }
    changes += _compare_edges(old_node, new_node, added_or_removed_paths)
    return changes + sql_comparer.compare_sql(old_node, new_node, has_changes=bool(changes))


def _compare_columns(old_node: LineageNode, new_node: LineageNode) -> Iterator[LineageChange]:
    old_columns = old_node.schema.columns
    new_columns = new_node.schema.columns
    removed_paths = {path for path in old_columns if new_node.is_column_absent(path)}
    # If both schemas are incomplete, a newly listed top-level column was added to the query explicitly.
    added_paths = {
        path
        for path in new_columns.keys() - old_columns.keys()
        if old_node.is_column_absent(path)
        or (old_columns and not new_node.schema.is_complete and "." not in path and not _has_star_edge(new_node, path))
    }
    for path, column in old_columns.items():
        if path in removed_paths and get_parent_path(path) not in removed_paths:
            readers = list(_find_broken_readers(old_node, new_node, path))
            yield LineageChange(
                "removed", "column", NodeRef(old_node, path), before=column.type, broken_readers=readers
            )
        elif path in new_columns and column.type and (new_type := new_columns[path].type) not in (None, column.type):
            yield LineageChange("changed", "column", NodeRef(new_node, path), before=column.type, after=new_type)
    for path, column in new_columns.items():
        if path in added_paths and get_parent_path(path) not in added_paths:
            yield LineageChange("added", "column", NodeRef(new_node, path), after=column.type)


def _has_star_edge(node: LineageNode, path: str) -> bool:
    """Return whether a star may supply the column `path`. Such a column is listed only while a reader names it."""
    return any(map_to_source(entry, path) for writer in node.writers for entry in writer.pass_throughs)


class _EdgeKey(NamedTuple):
    """Identifies an incoming edge of a node across graphs. Both paths are None for a table edge."""

    input_dataset: Dataset
    input_path: str | None = None
    output_path: str | None = None


def _index_incoming_edges(node: LineageNode) -> dict[_EdgeKey, tuple[LineageNode, set[str]]]:
    """Return the input node and the subtype labels of each edge into `node`."""
    edges: dict[_EdgeKey, tuple[LineageNode, set[str]]] = {}
    for writer in node.writers:
        for dataset, input_node in writer.inputs.items():
            edges[_EdgeKey(dataset)] = input_node, set()
        for edge in writer.column_edges:
            key = _EdgeKey(edge.input_node.dataset, edge.input_path, edge.output_path)
            _, labels = edges.setdefault(key, (edge.input_node, set()))
            labels.add(edge.subtype.lower().replace("_", " ") or ("direct" if edge.is_direct else "indirect"))
    return edges


def _compare_edges(old_node: LineageNode, new_node: LineageNode, skipped_paths: set[str]) -> Iterator[LineageChange]:
    """Yield the changed edges into the node, except those into `skipped_paths`, which are reported as columns."""
    old_edges = _index_incoming_edges(old_node)
    new_edges = _index_incoming_edges(new_node)
    # A column edge that is missing only because one version has no column lineage is not a change.
    both_have_column_lineage = all(
        any(writer.column_edges or writer.columns_with_lineage for writer in node.writers)
        for node in (old_node, new_node)
    )
    for key in sorted(
        old_edges.keys() | new_edges.keys(),
        key=lambda key: (key.output_path or "", key.input_dataset, key.input_path or ""),
    ):
        output_path = key.output_path
        if output_path is not None and (
            not both_have_column_lineage or skipped_paths.intersection(list_path_prefixes(output_path))
        ):
            continue
        before = _format_edge_labels(key, old_edges, old_node)
        after = _format_edge_labels(key, new_edges, new_node)
        if before != after:
            change_type: ChangeType = "added" if before is None else "removed" if after is None else "changed"
            input_node, _ = new_edges.get(key) or old_edges[key]
            is_in_new_node = output_path in (None, ROW_SET) or output_path in new_node.columns
            target = NodeRef(new_node if is_in_new_node else old_node, output_path)
            source = NodeRef(input_node, key.input_path)
            yield LineageChange(change_type, "edge", target, source, before or None, after or None)


def _format_edge_labels(
    key: _EdgeKey, edges: dict[_EdgeKey, tuple[LineageNode, set[str]]], node: LineageNode
) -> str | None:
    """Return the labels of the edge `key` into `node`, which is in `edges` or implied by a star, or else None."""
    labels = set(edges[key][1]) if key in edges else set()
    for writer in node.writers:
        if key.input_path and (input_node := writer.inputs.get(key.input_dataset)):
            star_edges = find_star_outputs(writer, input_node, key.input_path)
            labels.update(edge.subtype.lower() for edge in star_edges if edge.output_path == key.output_path)
    return ", ".join(sorted(labels)) if labels or key in edges else None


def _set_affected_nodes(changes: list[LineageChange]) -> None:
    results_by_starts: dict[tuple[NodeRef, ...], tuple[list[LineageNode], bool]] = {}
    for change in changes:
        if change.element_type not in ("unresolved", "untagged"):
            # A query that references a missing column fails entirely, which blocks everything downstream of its output.
            starts = tuple(NodeRef(reader.output) for reader in change.broken_readers) or (change.target,)
            if change.error:
                starts = (NodeRef(change.target.node),)
            if starts not in results_by_starts:
                results_by_starts[starts] = _find_affected_nodes(list(starts))
            change.affected_nodes, change.is_affected_truncated = results_by_starts[starts]


def _find_affected_nodes(starts: list[NodeRef]) -> tuple[list[LineageNode], bool]:
    """Return up to `MAX_AFFECTED_NODES` nodes downstream of `starts`, and whether there are more."""
    start_nodes = {ref.node for ref in starts}
    affected_nodes: dict[LineageNode, None] = {}
    for visit in traverse_graph(starts):
        node = visit.edge.neighbor.node
        if node not in start_nodes and node not in affected_nodes:
            if len(affected_nodes) == MAX_AFFECTED_NODES:
                return list(affected_nodes), True
            affected_nodes[node] = None
    return list(affected_nodes), False


def _find_broken_readers(old_node: LineageNode, new_node: LineageNode, path: str) -> Iterator[Transformation]:
    """Yield the transformations in the new graph that still read the column `path`, which `new_node` does not have."""
    old_readers = {_get_transformation_key(reader): reader for reader in old_node.column_readers}
    # DML that references only the removed column of its own table is not among the table's readers.
    dml_writers = [writer for writer in new_node.data_writers if not writer.replaces_output]
    for reader in dict.fromkeys([*new_node.readers, *dml_writers]):
        old_reader = old_readers.get(_get_transformation_key(reader))
        if reader.is_wildcard:
            # A wildcard table has the schema of its newest shard, so a column is removed only if no shard has it.
            if old_reader and all(shard.is_column_absent(path) for shard in reader.inputs.values()):
                yield from _find_broken_readers(old_reader.output, reader.output, path)
        elif reader.output is new_node and reader.job.sql and not _has_unresolved_column(reader, path):
            continue  # A script may read a column before it drops that column.
        elif _reads_column(reader, new_node, path) or _is_newly_broken(old_reader, reader, old_node, path):
            yield reader


def _get_transformation_key(transformation: Transformation) -> tuple[str, str, Dataset]:
    return transformation.job.namespace, transformation.job.name, transformation.output.dataset


def _reads_column(reader: Transformation, node: LineageNode, path: str) -> bool:
    edges = reader.edges_by_input.get(node, {}).get(get_root_column(path), ())
    return any(has_path_prefix(edge.input_path, path) for edge in edges)


def _has_unresolved_column(reader: Transformation, path: str) -> bool:
    """Return whether the SQL of `reader` references the column `path` and no table in scope has that column.

    The unresolved name may start with a table alias, or lack a prefix of `path` because of UNNEST.
    """
    unresolved_names = [item.column.lower() for item in reader.job.unresolved if item.column]
    return any(f".{path}." in f".{name}." or get_root_column(name) == get_leaf_name(path) for name in unresolved_names)


def _is_newly_broken(
    old_reader: Transformation | None, new_reader: Transformation, old_node: LineageNode, path: str
) -> bool:
    if old_reader is None:
        return _has_unresolved_column(new_reader, path)
    return _has_resolution_changed(old_reader, new_reader, old_node, path) or (
        _has_unresolved_column(new_reader, path) and not _has_unresolved_column(old_reader, path)
    )


def _has_resolution_changed(
    old_reader: Transformation, new_reader: Transformation, old_node: LineageNode, path: str
) -> bool:
    """Return whether unchanged SQL that referenced `path` now resolves it to a table of unknown schema, or fails to."""
    sql = new_reader.job.sql
    if not sql or sql != old_reader.job.sql or not _reads_column(old_reader, old_node, path):
        return False
    if not re.search(rf"(?<!\w){re.escape(get_leaf_name(path))}(?!\w)", sql, re.IGNORECASE):
        return False  # The column was read only through `SELECT *`.

    def find_same_name_edges(reader: Transformation) -> set[tuple[Dataset, str]]:
        return {
            (edge.input_node.dataset, edge.output_path)
            for edge in reader.column_edges
            if has_path_prefix(edge.input_path, path)
        }

    has_new_unresolved_item = any(
        not item.column and item not in old_reader.job.unresolved for item in new_reader.job.unresolved
    )
    return has_new_unresolved_item or bool(find_same_name_edges(new_reader) - find_same_name_edges(old_reader))
