"""Traverse the lineage graph downstream or upstream from a table or column."""

from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from bq_lineage.explore.graph.column_paths import get_root_column, has_path_prefix
from bq_lineage.explore.graph.nodes import ROW_SET, ColumnEdge, LineageNode, Transformation
from bq_lineage.explore.graph.stars import expands_struct, find_star_outputs, find_star_sources


class NodeRef(NamedTuple):
    """A reference to a whole node (`path` is None), to one of its columns, or to its `ROW_SET`."""

    node: LineageNode
    path: str | None = None


class Edge(NamedTuple):
    """An edge to a neighbor in the direction of traversal."""

    neighbor: NodeRef
    transformation: Transformation
    is_direct: bool | None = None
    """True for DIRECT column lineage, False for INDIRECT, and None for an edge between whole tables."""
    subtypes: tuple[str, ...] = ()
    uncertainty_reason: str | None = None
    """Why the column could not be traced, if `neighbor` is a whole table for that reason."""
    is_masked: bool = False
    """Whether every direct use of the column hides its values."""


class EdgeVisit(NamedTuple):
    """An edge as a traversal reached it from `origin`."""

    origin: NodeRef
    edge: Edge
    is_tree_edge: bool
    """Whether this is the first edge to reach its neighbor. These edges form a spanning tree."""
    depth: int
    is_certain: bool
    """Whether no edge on the path from the start has an `uncertainty_reason`."""


class LineageTrace(NamedTuple):
    """The result of a traversal from `start`."""

    start: NodeRef
    is_upstream: bool
    visits: list[EdgeVisit]
    max_depth: int | None


def _map_path(path: str, near_path: str, far_ref: NodeRef, column_edge: ColumnEdge) -> NodeRef | None:
    """Map `path` across `column_edge`, which connects `near_path` to `far_ref`. Return None if it is unrelated."""
    if has_path_prefix(near_path, path):
        return far_ref
    if not has_path_prefix(path, near_path):
        return None
    if column_edge.is_direct and column_edge.subtype == "IDENTITY" and far_ref.path:
        # A struct that is copied unchanged keeps its fields. A path may get deeper only if it is a known column,
        # because a cycle that nests a struct would otherwise never terminate.
        field_path = far_ref.path + path[len(near_path) :]
        if field_path.count(".") <= path.count(".") or field_path in far_ref.node.columns:
            return NodeRef(far_ref.node, field_path)
    return far_ref


def _merge_edges(
    transformation: Transformation, mapped_edges: list[tuple[NodeRef | None, ColumnEdge]]
) -> Iterator[Edge]:
    """Yield one edge per distinct neighbor in `mapped_edges`."""
    edges_by_neighbor: dict[NodeRef, list[ColumnEdge]] = {}
    for neighbor, column_edge in mapped_edges:
        if neighbor:
            edges_by_neighbor.setdefault(neighbor, []).append(column_edge)
    for neighbor, column_edges in edges_by_neighbor.items():
        subtypes = {edge.subtype: None for edge in column_edges if edge.subtype}
        direct_edges = [edge for edge in column_edges if edge.is_direct]
        is_masked = all(edge.is_masked for edge in direct_edges)
        yield Edge(neighbor, transformation, bool(direct_edges), tuple(subtypes), None, is_masked)


def _is_fully_analyzed(transformation: Transformation) -> bool:
    """Return whether this package analyzed the SQL and knows all columns, so that an unreported edge does not exist."""
    job = transformation.job
    if transformation.pass_throughs:
        return transformation.is_pass_through_complete and job.evidence in ("sql", "possible")
    # The event of a DML statement has no column facet if its values have no sources, as for a literal or COUNT(*).
    is_dml = transformation.lifecycle_change in (None, "TRUNCATE") and transformation.output.kind == "table"
    has_column_metadata = (is_dml and job.has_analyzed_sql) or bool(
        transformation.columns_with_lineage or transformation.output.is_job or "schema" in transformation.output_facets
    )
    return (
        job.is_from_bq_lineage
        and job.evidence in ("sql", "possible")
        and transformation.is_schema_complete
        and has_column_metadata
    )


def _get_downstream_uncertainty(reader: Transformation, input_node: LineageNode) -> str | None:
    """Return the reason why `reader` may use more columns of `input_node` than its lineage reports, or None."""
    job = reader.job
    if not all(item.is_pass_through for item in job.unresolved):
        return "some of its SQL is unresolved"
    is_star_input = any(entry.source.dataset == input_node.dataset for entry in reader.pass_throughs)
    if is_star_input or _is_fully_analyzed(reader):
        return None
    if not reader.column_edges:
        return "no column lineage"
    if input_node not in reader.edges_by_input:
        return "no column lineage for this input"
    if job.is_from_bq_lineage:
        return None
    if not any(edge.subtype or not edge.is_direct for edge in reader.column_edges):
        return "its producer does not report filters and joins"
    if not reader.has_lineage_for_all_columns:
        return "some of its columns have no lineage"
    return None


def _get_upstream_uncertainty(writer: Transformation, path: str, *, has_sources: bool) -> str | None:
    """Return the reason why the output column `path` may have more sources than `writer` reports, or None."""
    unresolved = [item for item in writer.job.unresolved if not item.is_pass_through]
    if writer.unresolved_columns and path in writer.columns_with_lineage:
        is_unresolved = path in writer.unresolved_columns
    else:
        is_unresolved = bool(unresolved and not has_sources) or any(
            has_path_prefix(name, path) or has_path_prefix(path, name) for name in writer.unresolved_columns
        )
    if is_unresolved or any(item.level == "statement" for item in unresolved):
        return "some of its SQL is unresolved"
    if has_sources or path in writer.columns_with_lineage:
        return None
    if not (writer.columns_with_lineage or writer.is_pass_through_complete or _is_fully_analyzed(writer)):
        return "no column lineage"
    return None if writer.job.is_from_bq_lineage else "no column lineage for this column"


def find_downstream_edges(ref: NodeRef) -> Iterator[Edge]:
    """Yield the edges from `ref` to its immediate downstream neighbors."""
    node, path = ref
    if path is None or path == ROW_SET:
        yield from (Edge(NodeRef(reader.output), reader) for reader in node.readers)
        return
    for reader in node.column_readers:
        if reader.is_wildcard:
            yield Edge(NodeRef(reader.output, path), reader, is_direct=True)
            continue
        column_edges = reader.edges_by_input.get(node, {}).get(get_root_column(path), [])
        if reader.pass_throughs:
            column_edges = [*column_edges, *find_star_outputs(reader, node, path)]
        if column_edges:
            mapped_edges = [
                (_map_path(path, edge.input_path, NodeRef(reader.output, edge.output_path), edge), edge)
                for edge in column_edges
            ]
            yield from _merge_edges(reader, mapped_edges)
        reason = _get_downstream_uncertainty(reader, node)
        if reader.pass_throughs and not reason and expands_struct(reader, node, path):
            reason = "the fields of this struct are unknown"
        if reason and reader.output is not node:
            yield Edge(NodeRef(reader.output), reader, uncertainty_reason=reason)


def find_upstream_edges(ref: NodeRef) -> Iterator[Edge]:
    """Yield the edges from `ref` to its immediate upstream neighbors."""
    node, path = ref
    row_set_writers = []
    for writer in node.writers:
        if path is None:
            yield from (Edge(NodeRef(source), writer) for source in writer.inputs.values())
            continue
        inputs = [source for source in writer.inputs.values() if not source.is_routine]
        if writer.is_wildcard:
            yield from (Edge(NodeRef(source, path), writer, is_direct=path != ROW_SET) for source in inputs)
            continue
        star_edges, star_candidates = ([], []) if path == ROW_SET else find_star_sources(writer, path)
        column_edges = [*writer.edges_by_output.get(get_root_column(path), ()), *star_edges]
        mapped_edges = [
            (_map_path(path, edge.output_path, NodeRef(edge.input_node, edge.input_path), edge), edge)
            for edge in column_edges
        ]
        edges = list(_merge_edges(writer, mapped_edges))
        yield from edges
        if path == ROW_SET:
            # The row set of an input that supplies a filter or key column is reached through that column.
            key_inputs = {edge.input_node for edge in column_edges}
            yield from (
                Edge(NodeRef(source, ROW_SET), writer, is_direct=False) for source in inputs if source not in key_inputs
            )
            continue
        if reason := _get_upstream_uncertainty(writer, path, has_sources=bool(edges)):
            yield from (Edge(NodeRef(source), writer, uncertainty_reason=reason) for source in inputs)
        elif star_candidates:
            reason = "its schema is unknown"
            yield from (Edge(NodeRef(source), writer, uncertainty_reason=reason) for source in star_candidates)
        # A column without a source column, such as COUNT(*), still depends on the row set.
        if ROW_SET in writer.edges_by_output or (inputs and not edges and not reason):
            row_set_writers.append(writer)
    if row_set_writers:
        yield Edge(NodeRef(node, ROW_SET), row_set_writers[0], is_direct=False)


def traverse_graph(
    starts: list[NodeRef], *, upstream: bool = False, max_depth: int | None = None
) -> Iterator[EdgeVisit]:
    """Visit each edge within `max_depth` of `starts` once, breadth first.

    Uncertain edges are visited last, so a neighbor that has a certain path is first reached by that path.
    """
    find_edges = find_upstream_edges if upstream else find_downstream_edges
    visited = set(starts)
    certain_queue = deque((start, 0) for start in starts)
    uncertain_queue: deque[tuple[NodeRef, Edge, int]] = deque()

    def visit_edge(origin: NodeRef, edge: Edge, depth: int, is_certain: bool) -> EdgeVisit:
        is_tree_edge = edge.neighbor not in visited
        visited.add(edge.neighbor)
        return EdgeVisit(origin, edge, is_tree_edge, depth, is_certain)

    def expand_ref(ref: NodeRef, depth: int) -> Iterator[tuple[Edge, int]]:
        if max_depth is None or depth < max_depth:
            for edge in find_edges(ref):
                # The edge from a column to its own table's row set does not count toward the depth.
                is_own_row_set = upstream and edge.neighbor == (ref.node, ROW_SET)
                yield edge, depth if is_own_row_set else depth + 1

    while certain_queue:
        ref, depth = certain_queue.popleft()
        for edge, neighbor_depth in expand_ref(ref, depth):
            if edge.uncertainty_reason:
                uncertain_queue.append((ref, edge, neighbor_depth))
                continue
            visit = visit_edge(ref, edge, neighbor_depth, is_certain=True)
            yield visit
            if visit.is_tree_edge:
                certain_queue.append((edge.neighbor, neighbor_depth))
    while uncertain_queue:
        ref, edge, depth = uncertain_queue.popleft()
        visit = visit_edge(ref, edge, depth, is_certain=False)
        yield visit
        if visit.is_tree_edge:
            uncertain_queue.extend((edge.neighbor, *pair) for pair in expand_ref(edge.neighbor, depth))


def trace_lineage(start: NodeRef, *, upstream: bool, max_depth: int | None = None) -> LineageTrace:
    """Return everything upstream or downstream of `start`, within `max_depth` edges."""
    visits = list(traverse_graph([start], upstream=upstream, max_depth=max_depth))
    return LineageTrace(start, upstream, visits, max_depth)


def find_related_nodes(start: NodeRef, max_depth: int | None) -> list[LineageNode]:
    """Return the node of `start` and the nodes within `max_depth` edges upstream or downstream, sorted by name."""
    nodes = {start.node}
    for upstream in (True, False):
        visits = traverse_graph([start], upstream=upstream, max_depth=max_depth)
        nodes.update(visit.edge.neighbor.node for visit in visits)
    return sorted(nodes, key=lambda node: (node.name, node.is_job))
