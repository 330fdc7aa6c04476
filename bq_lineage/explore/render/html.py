"""Bundle the graph and the files in `web/` into one self-contained HTML page."""

import hashlib
from base64 import b64encode
from enum import IntEnum
from importlib.resources import files
from string import Template
from typing import Any

from bq_lineage.explore.formatting import format_unresolved, serialize_script_json
from bq_lineage.explore.graph.column_paths import get_root_column, list_path_prefixes
from bq_lineage.explore.graph.expressions import ExpressionFinder
from bq_lineage.explore.graph.jobs import LastRun
from bq_lineage.explore.graph.nodes import ROW_SET, LineageNode, Transformation
from bq_lineage.explore.graph.traversal import Edge, NodeRef, find_downstream_edges, find_upstream_edges
from bq_lineage.explore.render.diagrams import group_nodes
from bq_lineage.model import SchemaField

# The scripts are concatenated in this order and share one scope.
_SCRIPTS = (
    *("dom", "graph", "state", "scene", "layout", "arrows", "draw", "camera"),
    *("sidebar", "sql", "details", "path", "app"),
)
_STYLESHEETS = ("theme", "page", "canvas", "details")


class _EdgeKind(IntEnum):
    """The indexes of `EDGE_KINDS` in `web/graph.js`."""

    TABLE = 0
    DIRECT = 1
    INDIRECT = 2
    UNCERTAIN = 3


def _read_asset(name: str) -> str:
    return (files("bq_lineage.explore") / "web" / name).read_text(encoding="utf-8")


def _serialize_last_run(last_run: LastRun) -> dict[str, Any]:
    return {
        "status": last_run.status,
        "time": last_run.time,
        "errorMessage": last_run.error_message,
        "jobId": last_run.job_id,
        "consoleUrl": last_run.console_url,
        "hasAssertionResult": last_run.has_assertion_result,
    }


def _serialize_expressions(writer: Transformation, finder: ExpressionFinder) -> dict[str, Any]:
    """Return the SQL expressions with which `writer` computes or renames columns.

    `expressions` lists each once, as its masked text and its line in `sql`. `columnExpressions` maps the lowercase name
    of each top-level column that is not a plain copy to indexes into that list, in source order.
    """
    indexes: dict[tuple[str, int], int] = {}
    indexes_by_column = {
        column: [indexes.setdefault(expression[:2], len(indexes)) for expression in expressions]
        for column in dict.fromkeys(map(get_root_column, writer.output.columns))
        if (expressions := finder.list_column_expressions(writer, column))
    }
    return {"expressions": list(indexes), "columnExpressions": indexes_by_column}


def _serialize_writer(
    writer: Transformation, node_indexes: dict[LineageNode, int], finder: ExpressionFinder
) -> dict[str, Any]:
    job = writer.job
    optional_members = {
        "job": job.name,
        "file": job.file,
        "evidence": job.evidence,
        "sql": job.sql,
        "assertedTable": job.asserted_table,
        "dropsTable": writer.lifecycle_change == "DROP",
        "isWildcard": writer.is_wildcard,
        "unresolved": [format_unresolved(item) for item in job.unresolved],
        "lastRun": job.last_run and _serialize_last_run(job.last_run),
        **_serialize_expressions(writer, finder),
    }
    inputs = [node_indexes[node] for node in writer.inputs.values() if node in node_indexes]
    return {"inputs": inputs} | {key: value for key, value in optional_members.items() if value}


def _sort_columns(node: LineageNode) -> list[SchemaField]:
    """Return the columns of `node` in order, each followed by its nested fields, even those known only from readers."""
    indexes = {path: index for index, path in enumerate(node.columns)}

    def get_sort_key(path: str) -> list[int]:
        return [indexes.get(prefix, -1) for prefix in list_path_prefixes(path)]

    return [node.columns[path] for path in sorted(node.columns, key=get_sort_key)]


def _serialize_graph(nodes: list[LineageNode], node_indexes: dict[LineageNode, int]) -> dict[str, Any]:
    finder = ExpressionFinder(nodes)
    group_indexes = {name: index for index, name in enumerate(group_nodes(nodes))}
    return {
        "groups": list(group_indexes),
        "nodes": [
            {
                "name": node.name,
                "title": node.short_name,
                "group": group_indexes[node.group_name],
                "kind": node.kind,
                "isJob": node.is_job,
                "description": node.description,
                "isSchemaComplete": node.schema.is_complete,
                "columns": [[column.name, column.type, column.description] for column in _sort_columns(node)],
                "writers": [_serialize_writer(writer, node_indexes, finder) for writer in node.writers],
            }
            for node in nodes
        ],
    }


def _get_edge_kind(edge: Edge) -> _EdgeKind:
    if edge.uncertainty_reason:
        return _EdgeKind.UNCERTAIN
    if edge.is_direct is None:
        return _EdgeKind.TABLE
    return _EdgeKind.DIRECT if edge.is_direct else _EdgeKind.INDIRECT


def _serialize_column_graph(node_indexes: dict[LineageNode, int]) -> dict[str, Any]:
    """Precompute the edges of every column, so that the page traces a column exactly as `impact` and `explain` do.

    The result has four parallel lists with one entry per `NodeRef`, whole nodes first. Each edge is packed into one
    integer: 4 times the index of its neighbor, plus its `_EdgeKind`.
    """
    refs = [NodeRef(node) for node in node_indexes]
    refs += [NodeRef(node, path) for node in node_indexes for path in node.columns]
    ref_indexes = {ref: index for index, ref in enumerate(refs)}
    upstream: list[list[int]] = []
    downstream: list[list[int]] = []
    for ref in refs:  # `refs` grows when an edge reaches a row set, or a field that no schema lists.
        for adjacency_lists, find_edges in ((upstream, find_upstream_edges), (downstream, find_downstream_edges)):
            packed_edges = []
            for edge in find_edges(ref):
                if edge.neighbor.node in node_indexes:
                    if edge.neighbor not in ref_indexes:
                        ref_indexes[edge.neighbor] = len(refs)
                        refs.append(edge.neighbor)
                    packed_edges.append(4 * ref_indexes[edge.neighbor] + _get_edge_kind(edge))
            adjacency_lists.append(packed_edges)
    return {
        "nodeIndexes": [node_indexes[node] for node, _ in refs],
        "columns": [path if path is None or path == ROW_SET else node.get_column_name(path) for node, path in refs],
        "upstream": upstream,
        "downstream": downstream,
    }


def _compute_csp_hash(source: str) -> str:
    """Return the Content-Security-Policy expression that allows the inline script or style `source`."""
    return f"'sha256-{b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


def render_html(nodes: list[LineageNode]) -> str:
    node_indexes = {node: index for index, node in enumerate(nodes)}
    library = f"/*\n{_read_asset('vendor/dagre.LICENSE')}*/\n{_read_asset('vendor/dagre.min.js')}"
    script = '"use strict";\n' + "\n".join(_read_asset(f"{name}.js") for name in _SCRIPTS)
    style = "\n".join(_read_asset(f"{name}.css") for name in _STYLESHEETS)
    script_hashes = f"{_compute_csp_hash(library)} {_compute_csp_hash(script)}"
    return Template(_read_asset("index.html")).substitute(
        policy=f"default-src 'none'; script-src {script_hashes}; style-src {_compute_csp_hash(style)}",
        style=style,
        library=library,
        script=script,
        graph=serialize_script_json(_serialize_graph(nodes, node_indexes)),
        column_graph=serialize_script_json(_serialize_column_graph(node_indexes)),
    )
