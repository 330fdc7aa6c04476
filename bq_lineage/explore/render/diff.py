"""Render the result of `diff` as text, as Markdown for a pull request, as JSON or as GitHub annotations."""

import json
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from click import style

from bq_lineage.explore.changes import LineageChange
from bq_lineage.explore.formatting import (
    escape_terminal,
    format_count,
    quote_markdown,
    serialize_job,
    serialize_ref,
    shorten_expression,
)
from bq_lineage.explore.graph.nodes import ROW_SET, LineageNode
from bq_lineage.explore.graph.traversal import NodeRef
from bq_lineage.explore.render.github import Annotation, render_annotations

MAX_MARKDOWN_CHARS = 60_000
"""GitHub rejects a comment of more than 65,536 characters."""

_SYMBOLS_AND_COLORS = {"added": ("+", "green"), "removed": ("-", "red"), "changed": ("~", "yellow")}
_MAX_LISTED_NODES = 5

_QuoteFunction = Callable[[str], str]


def _format_node_list(nodes: list[LineageNode], is_truncated: bool, quote: _QuoteFunction) -> str:
    omitted_count = len(nodes) - _MAX_LISTED_NODES
    suffix = f" and {'over ' if is_truncated else ''}{omitted_count:,} more" if omitted_count > 0 else ""
    return ", ".join(quote(node.label) for node in nodes[:_MAX_LISTED_NODES]) + suffix


def _format_change(change: LineageChange, quote: _QuoteFunction) -> str:
    node, path = change.target
    detail = " → ".join(quote(value) for value in (change.before, change.after) if value)
    if change.element_type == "sql":
        return "SQL changed"
    if change.element_type == "rows":
        return "rows changed"
    if change.element_type in ("unresolved", "invalid", "untagged"):
        return f"newly {change.element_type}: {detail}"
    if change.element_type == "expression":
        before, after = (quote(shorten_expression(text)) if text else "none" for text in (change.before, change.after))
        subject = f"expression of {quote(node.get_column_name(path or ''))} changed"
        return f"{subject}: {before} → {after}" if detail else subject
    if change.source:
        source = quote(change.source.node.format_label(change.source.path))
        if path is None:
            subject = f"input {source}"
        else:
            subject = f"edge {source} → {'its rows' if path == ROW_SET else quote(node.get_column_name(path))}"
    elif path:
        subject = f"column {quote(node.get_column_name(path))}"
    else:
        subject = "job" if node.is_job else "routine" if node.is_routine else "table"
    return f"{subject} {change.change_type}" + (f" ({detail})" if detail and detail != quote(subject) else "")


def _format_job_message(change: LineageChange, message: str, quote: _QuoteFunction) -> str:
    return f"{quote(change.job.source_location)}: {quote(message)}" if change.job else quote(message)


def _format_breaking_change(change: LineageChange, quote: _QuoteFunction) -> Iterator[str]:
    """Yield a heading for `change`, followed by its detail lines."""
    if change.error:
        yield _format_job_message(change, change.error, quote)
    if change.broken_readers:
        yield f"{quote(change.target.node.format_label(change.target.path))} was removed but is still read by:"
    for reader in change.broken_readers:
        yield f"{quote(reader.output.label)} in {quote(reader.job.file or reader.job.name)}"
    if change.affected_nodes:
        yield f"which blocks {_format_node_list(change.affected_nodes, change.is_affected_truncated, quote)}"


def _group_by_table(
    changes: list[LineageChange], quote: _QuoteFunction
) -> Iterator[tuple[str, list[LineageChange], str]]:
    """Yield the label, the changes and the formatted list of affected nodes for each changed table."""
    for _, group in groupby(changes, key=lambda change: (change.target.node.dataset, change.target.node.is_job)):
        table_changes = list(group)
        nodes = [reader.output for change in table_changes for reader in change.broken_readers]
        nodes += [node for change in table_changes for node in change.affected_nodes]
        unique_nodes = list({node.name: node for node in nodes}.values())
        is_truncated = any(change.is_affected_truncated for change in table_changes)
        label = quote(table_changes[0].target.node.label)
        yield label, table_changes, _format_node_list(unique_nodes, is_truncated, quote)


def _format_summary(changes: list[LineageChange]) -> str:
    if not changes:
        return "No change in lineage."
    breaking_count = sum(change.is_breaking for change in changes)
    return f"{format_count(len(changes), 'change')}, {f'{breaking_count:,}' if breaking_count else 'none'} breaking."


def render_text(changes: list[LineageChange]) -> str:
    lines = []
    for label, table_changes, affected_nodes in _group_by_table(changes, escape_terminal):
        lines.append(style(label, bold=True))
        for change in table_changes:
            symbol, color = _SYMBOLS_AND_COLORS[change.change_type]
            lines.append(f"  {style(symbol, fg=color)} {_format_change(change, escape_terminal)}")
        if affected_nodes:
            lines.append(style(f"    affects {affected_nodes}", dim=True))
        lines.append("")
    for change in changes:
        if change.warning:
            lines += [
                style(f"WARNING: {_format_job_message(change, change.warning, escape_terminal)}", fg="yellow"),
                "",
            ]
    for change in changes:
        if change.is_breaking:
            heading, *details = _format_breaking_change(change, escape_terminal)
            lines += [style(f"BREAKING: {heading}", fg="red", bold=True), *(f"  {line}" for line in details), ""]
    return "\n".join([*lines, _format_summary(changes)])


def _generate_markdown_lines(changes: list[LineageChange]) -> Iterator[str]:
    yield f"### Lineage: {_format_summary(changes)}\n"
    for change in changes:
        if change.is_breaking:
            heading, *details = _format_breaking_change(change, quote_markdown)
            yield f"**Breaking:** {heading}\n"
            yield from (f"- {line}" for line in details)
            yield ""
    for change in changes:
        if change.warning:
            yield f"**Warning:** {_format_job_message(change, change.warning, quote_markdown)}\n"
    for label, table_changes, affected_nodes in _group_by_table(changes, quote_markdown):
        yield f"#### {label}\n"
        yield from (f"- {_format_change(change, quote_markdown)}" for change in table_changes)
        yield f"\nAffects {affected_nodes}.\n" if affected_nodes else ""


def render_markdown(changes: list[LineageChange]) -> str:
    """Render `changes` with the breaking ones first, truncated to `MAX_MARKDOWN_CHARS`."""
    lines = []
    char_count = 0
    for line in _generate_markdown_lines(changes):
        char_count += len(line) + 1
        if char_count > MAX_MARKDOWN_CHARS:
            lines.append("\nThe full report is too long for a comment. Run `bq-lineage diff --format text` to see it.")
            break
        lines.append(line)
    return "\n".join(lines).rstrip()


def _list_annotations(change: LineageChange) -> Iterator[Annotation]:
    node, path = change.target
    identifier = path.rpartition(".")[2] if path else None
    for reader in change.broken_readers:
        message = f"{node.format_label(path)} was removed but is still read here."
        yield Annotation(
            "error", f"{change.element_type} removed", message, reader.job, None, identifier or node.short_name
        )
    if job := change.job:
        title = change.element_type
        line = None
        if change.item:
            line, identifier = change.item.line, change.item.column
        elif change.after == "disabled":
            identifier = "disabled"
        message = change.error or change.warning or change.after or ""
        yield Annotation("error" if change.error else "warning", title, message, job, line, identifier)


def render_github(changes: list[LineageChange], inputs: Sequence[str]) -> str:
    annotations = (annotation for change in changes for annotation in _list_annotations(change))
    return render_annotations(annotations, _format_summary(changes), inputs)


def render_json(changes: list[LineageChange]) -> str:
    rows = [
        {
            "change": change.change_type,
            "what": change.element_type,
            **serialize_ref(change.target),
            "source": change.source and serialize_ref(change.source),
            "before": change.before,
            "after": change.after,
            "breaks": [
                {**serialize_ref(NodeRef(reader.output)), **serialize_job(reader.job)}
                for reader in change.broken_readers
            ],
            "error": change.error,
            "warning": change.warning,
            "file": change.job and change.job.file,
            "affects": [node.name for node in change.affected_nodes],
            "affects_more": change.is_affected_truncated,
        }
        for change in changes
    ]
    return json.dumps({"breaking": any(change.is_breaking for change in changes), "changes": rows})
