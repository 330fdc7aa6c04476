"""Resolve a name from the command line to a table or column."""

import re
from collections.abc import Callable, Iterator
from difflib import get_close_matches

from bq_lineage import names
from bq_lineage.errors import LineageError
from bq_lineage.explore.formatting import escape_terminal, join_names
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.explore.graph.nodes import LineageNode
from bq_lineage.explore.graph.traversal import NodeRef

MAX_NAME_CHARS = 5000

_NameIndex = dict[str, list[LineageNode]]


class NameLookupError(LineageError):
    """A name is invalid, matches no table or column, or matches more than one."""


def _list_accepted_names(node: LineageNode) -> Iterator[str]:
    """Yield the full name of `node` and each suffix of it that starts after a separator."""
    yield node.name
    for match in re.finditer(r"[./:]+", node.name):
        yield node.name[match.end() :]
    if node.dataset.namespace == names.BIGQUERY_NAMESPACE:
        yield "{}:{}.{}".format(*names.split_table_name(node.dataset))  # The format of the `bq` tool.


def _build_name_index(graph: LineageGraph, normalize: Callable[[str], str]) -> _NameIndex:
    index: _NameIndex = {}
    for node in graph.nodes:
        for name in set(map(normalize, _list_accepted_names(node))):
            index.setdefault(name, []).append(node)
    return index


def _split_at_each_dot(name: str) -> Iterator[tuple[str, str]]:
    """Yield each way to split `name` into a table name and a lowercase column path."""
    return ((name[: dot.start()], name[dot.end() :].lower()) for dot in re.finditer(r"\.", name))


def _find_matches(name: str, index: _NameIndex) -> list[NodeRef]:
    nodes = index.get(name, [])
    # A full name takes precedence over a suffix, and an operation's table takes precedence over its job.
    nodes = [node for node in nodes if node.name == name] or nodes
    nodes = [node for node in nodes if not node.is_job] or nodes
    columns = [
        NodeRef(node, path)
        for table, path in _split_at_each_dot(name)
        for node in index.get(table, ())
        if path in node.columns
    ]
    return [NodeRef(node) for node in nodes] + columns


def _format_full_name(ref: NodeRef) -> str:
    return ref.node.name + (f".{ref.node.get_column_name(ref.path)}" if ref.path else "")


def _suggest_labels(name: str, labels_by_name: dict[str, str]) -> list[str]:
    """Return the values of `labels_by_name` whose keys resemble or contain `name`."""
    similar_names = get_close_matches(name, labels_by_name, n=3, cutoff=0.7)
    containing_names = sorted((candidate for candidate in labels_by_name if name in candidate), key=len)[:3]
    return list(dict.fromkeys(labels_by_name[candidate] for candidate in similar_names + containing_names))


def suggest_names(name: str, candidates: list[str]) -> list[str]:
    """Return the `candidates` that `name` may be a misspelling of."""
    other_names = {candidate.lower(): candidate for candidate in candidates if candidate.lower() != name.lower()}
    return [other_names[match] for match in get_close_matches(name.lower(), other_names, cutoff=0.8)]


def suggest_columns(ref: NodeRef) -> list[str]:
    """Return the labels of the columns of `ref.node` that `ref.path` may be a misspelling of."""
    return _suggest_labels(ref.path or "", {path: ref.node.format_label(path) for path in ref.node.columns})


def _suggest_tables_or_columns(lowercase_name: str, graph: LineageGraph, index: _NameIndex) -> list[str]:
    suggestions = _suggest_labels(lowercase_name, {name: nodes[0].label for name, nodes in index.items()})
    if suggestions:
        return suggestions
    if "." not in lowercase_name:
        column_labels = {path: node.format_label(path) for node in graph.nodes for path in node.schema.columns}
        return _suggest_labels(lowercase_name, column_labels)
    for table, path in _split_at_each_dot(lowercase_name):
        for similar_table in get_close_matches(table, index, n=3, cutoff=0.7):
            suggestions += [node.format_label(path) for node in index[similar_table] if path in node.columns]
    return suggestions


def _format_not_found(name: str, graph: LineageGraph, index: _NameIndex, unknown_columns: list[NodeRef]) -> str:
    """Return the error message for `name`. `unknown_columns` are its matches of a known table and an unknown column."""
    if unknown_columns:
        suggestions = [label for ref in unknown_columns for label in suggest_columns(ref)]
        cause = f"Column '{name}' was not found in {join_names([ref.node.label for ref in unknown_columns])}."
        if len(unknown_columns) == 1:
            column_names = [column.name for column in unknown_columns[0].node.columns.values()]
            hint = f"Its columns are {join_names(column_names)}."
        else:
            hint = "Qualify the table name with its dataset or project."
    else:
        suggestions = _suggest_tables_or_columns(name.lower(), graph, index)
        cause = f"Table or column '{name}' was not found."
        hint = "Run `bq-lineage view` to browse the tables and columns."
    if suggestions:
        hint = f"Did you mean {join_names(list(dict.fromkeys(suggestions)))}?"
    return f"{cause} {hint}"


def resolve_name(graph: LineageGraph, raw_name: str) -> NodeRef:
    """Return the one table or column in `graph` that `raw_name` matches, or raise `NameLookupError`.

    `raw_name` may be a suffix of the full name, may be quoted, and may differ in case.
    """
    name = raw_name.replace("`", "").strip().strip("'\"")
    if not name or len(name) > MAX_NAME_CHARS:
        raise NameLookupError(
            f"NAME must have 1 to {MAX_NAME_CHARS} characters, but has {len(name)}. "
            "Specify a table or column, such as orders.amount."
        )
    matches = _find_matches(name, _build_name_index(graph, str))
    if not matches:
        matches = _find_fallback_matches(name, graph)
    if len(matches) > 1:
        candidates = join_names([_format_full_name(ref) for ref in matches])
        raise NameLookupError(escape_terminal(f"Name '{name}' is ambiguous: it matches {candidates}. Qualify it."))
    return matches[0]


def _find_fallback_matches(name: str, graph: LineageGraph) -> list[NodeRef]:
    """Match `name` ignoring case, then as a bare column name, then as an unlisted column of an incomplete schema."""
    lowercase_name = name.lower()
    index = _build_name_index(graph, str.lower)
    matches = _find_matches(lowercase_name, index) or [
        NodeRef(node, lowercase_name) for node in graph.nodes if lowercase_name in node.columns
    ]
    if matches:
        return matches
    unknown_columns = [
        NodeRef(node, path)
        for table, path in _split_at_each_dot(lowercase_name)
        for node in index.get(table, ())
        if not node.is_job
    ]
    if len(unknown_columns) == 1 and not unknown_columns[0].node.is_column_absent(unknown_columns[0].path or ""):
        return unknown_columns
    raise NameLookupError(escape_terminal(_format_not_found(name, graph, index, unknown_columns)))
