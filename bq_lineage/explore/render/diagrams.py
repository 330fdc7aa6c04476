"""Render the graph for other tools: as Mermaid, Graphviz DOT or JSON."""

import json
from collections.abc import Iterator

from bq_lineage.explore.formatting import quote_dot, quote_mermaid, serialize_job, serialize_ref
from bq_lineage.explore.graph.nodes import LineageNode
from bq_lineage.explore.graph.traversal import NodeRef


def group_nodes(nodes: list[LineageNode]) -> dict[str, list[tuple[int, LineageNode]]]:
    """Return the `(index, node)` pairs of `nodes` by group name."""
    groups: dict[str, list[tuple[int, LineageNode]]] = {}
    for index, node in enumerate(nodes):
        groups.setdefault(node.group_name, []).append((index, node))
    return groups


def _list_edges(nodes: list[LineageNode]) -> Iterator[tuple[int, int, bool]]:
    """Yield each edge as its source index, its target index, and whether all its evidence is `possible`."""
    node_indexes = {node: index for index, node in enumerate(nodes)}
    for target, node in enumerate(nodes):
        is_possible: dict[int, bool] = {}
        for writer in node.writers:
            for input_node in writer.inputs.values():
                if (source := node_indexes.get(input_node)) is not None:
                    is_possible[source] = is_possible.get(source, True) and writer.job.evidence == "possible"
        yield from ((source, target, is_possible[source]) for source in sorted(is_possible))


def render_mermaid(nodes: list[LineageNode]) -> str:
    lines = ["flowchart LR"]
    for group_index, (group_name, members) in enumerate(group_nodes(nodes).items()):
        lines.append(f"  subgraph g{group_index}[{quote_mermaid(group_name)}]")
        for index, node in members:
            label = quote_mermaid(node.short_name)
            lines.append(f"    n{index}([{label}])" if node.is_job else f"    n{index}[{label}]")
        lines.append("  end")
    for source, target, is_possible in _list_edges(nodes):
        lines.append(f"  n{source} {'-.->' if is_possible else '-->'} n{target}")
    return "\n".join(lines)


def render_dot(nodes: list[LineageNode]) -> str:
    lines = ["digraph lineage {", "  rankdir=LR;", "  node [shape=box];"]
    for group_index, (group_name, members) in enumerate(group_nodes(nodes).items()):
        lines += [f"  subgraph cluster_{group_index} {{", f"    label={quote_dot(group_name)};"]
        for index, node in members:
            lines.append(
                f"    n{index} [label={quote_dot(node.short_name)}{', style=rounded' if node.is_job else ''}];"
            )
        lines.append("  }")
    for source, target, is_possible in _list_edges(nodes):
        lines.append(f"  n{source} -> n{target}{' [style=dashed]' if is_possible else ''};")
    return "\n".join([*lines, "}"])


def render_json(nodes: list[LineageNode]) -> str:
    included_nodes = set(nodes)
    writers = [writer for node in nodes for writer in node.writers]
    return json.dumps(
        {
            "nodes": [
                {
                    "namespace": node.dataset.namespace,
                    "name": node.dataset.name,
                    "kind": node.kind,
                    "description": node.description,
                    "columns": [
                        {"name": column.name, "type": column.type, "description": column.description}
                        for column in node.columns.values()
                    ],
                    "columns_complete": node.schema.is_complete,
                }
                for node in nodes
            ],
            "edges": [
                {
                    "from": serialize_ref(NodeRef(input_node)),
                    "to": serialize_ref(NodeRef(writer.output)),
                    **serialize_job(writer.job),
                }
                for writer in writers
                for input_node in writer.inputs.values()
                if input_node in included_nodes
            ],
            "column_edges": [
                {
                    "from": serialize_ref(NodeRef(edge.input_node, edge.input_path)),
                    "to": serialize_ref(NodeRef(writer.output, edge.output_path)),
                    "type": "DIRECT" if edge.is_direct else "INDIRECT",
                    "subtype": edge.subtype or None,
                }
                for writer in writers
                for edge in writer.column_edges
                if edge.input_node in included_nodes
            ],
        }
    )
