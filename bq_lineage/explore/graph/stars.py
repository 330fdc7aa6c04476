"""Follow columns through the stars over tables of unknown schema that events record as pass-throughs."""

from collections.abc import Iterable, Iterator

from bq_lineage.explore.graph.column_paths import get_root_column, has_path_prefix, list_path_prefixes
from bq_lineage.explore.graph.facets import parse_schema_fields
from bq_lineage.explore.graph.nodes import ColumnEdge, LineageNode, Transformation
from bq_lineage.flows import map_to_output, map_to_source
from bq_lineage.model import SchemaField

_MAX_COLUMN_COUNT = 10_000  # BigQuery's limit. It bounds the paths that a cycle of struct expansions generates.


def find_star_outputs(reader: Transformation, node: LineageNode, path: str) -> Iterator[ColumnEdge]:
    """Yield the edges along which the stars of `reader` copy the column `path` of `node`."""
    for pass_through in reader.pass_throughs:
        if pass_through.source.dataset == node.dataset and (output_path := map_to_output(pass_through, path)):
            yield ColumnEdge(node, path, output_path, True, pass_through.source.subtype)


def expands_struct(reader: Transformation, node: LineageNode, path: str) -> bool:
    """Return whether `reader` turns the unknown fields inside the column `path` of `node` into columns."""
    return any(
        source.dataset == node.dataset
        and has_path_prefix(source.field, path)
        and output_path not in reader.columns_with_lineage
        for source, output_path, *_ in reader.pass_throughs
    )


def find_star_sources(writer: Transformation, path: str) -> tuple[list[ColumnEdge], list[LineageNode]]:
    """Return the edges along which the stars of `writer` fill its column `path`, and the inputs that only may."""
    edges: list[ColumnEdge] = []
    candidates: list[LineageNode] = []
    if not writer.pass_throughs or _is_added_by_other_writer(writer, path):
        return edges, candidates
    for pass_through in writer.pass_throughs:
        node = writer.inputs[pass_through.source.dataset]
        input_path = map_to_source(pass_through, path)
        if input_path is None:
            if not pass_through.source.field and has_path_prefix(pass_through.output_path, path):
                candidates.append(node)  # The column is a struct of all the columns of `node`.
        elif not pass_through.is_ambiguous or input_path in node.columns:
            edges.append(ColumnEdge(node, input_path, path, True, pass_through.source.subtype))
        elif not node.is_column_absent(input_path):
            candidates.append(node)
    return edges, [] if edges else candidates


def _is_added_by_other_writer(writer: Transformation, path: str) -> bool:
    return any(
        column.name.lower() == get_root_column(path)
        for other_writer in writer.output.writers
        if other_writer is not writer and other_writer.lifecycle_change == "ALTER"
        for column in parse_schema_fields(other_writer.output_facets.get("schema"))
    )


def add_star_columns(nodes: Iterable[LineageNode]) -> None:
    """Add each known column of a star's output to the `columns` of the table that it must come from."""
    pending = [
        (node, path) for node in nodes if any(writer.pass_throughs for writer in node.writers) for path in node.columns
    ]
    while pending:
        node, path = pending.pop()
        for writer in node.writers:
            for source, input_path, *_ in find_star_sources(writer, path)[0]:
                if input_path in source.columns or source.is_column_absent(input_path):
                    continue
                if len(source.columns) < _MAX_COLUMN_COUNT:
                    name = node.get_column_name(path) if input_path == path else input_path
                    for prefix in list_path_prefixes(name):
                        source.columns.setdefault(prefix.lower(), SchemaField(prefix))
                    pending.append((source, input_path))
