"""Render the result of `impact` and `explain` as a text tree or as JSON."""

import json
from collections import Counter, deque
from collections.abc import Iterator

from click import style

from bq_lineage.explore.formatting import (
    escape_terminal,
    format_count,
    format_unresolved,
    serialize_job,
    serialize_ref,
    shorten_expression,
)
from bq_lineage.explore.graph.expressions import ExpressionFinder
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.nodes import ROW_SET, LineageNode
from bq_lineage.explore.graph.traversal import EdgeVisit, LineageTrace, NodeRef
from bq_lineage.explore.lookup import suggest_columns

MAX_TREE_DEPTH = 12
"""A deeper branch continues as a separate tree, so that a long chain stays readable and its output stays linear."""

_INDENT_CHARS = 3
_MAX_LISTED_EXPRESSIONS = 8


def _format_ref(ref: NodeRef, is_upstream: bool) -> str:
    node, path = ref
    if node.is_job:
        return f"{node.label} ({node.kind})"
    if path == ROW_SET:
        return f"the rows of {node.label}" if is_upstream else f"{node.label} (every column)"
    return node.format_label(path)


def _format_edge_type(visit: EdgeVisit) -> str:
    edge = visit.edge
    if edge.uncertainty_reason:
        return style(f"uncertain: {edge.uncertainty_reason}", fg="yellow")
    if edge.is_direct is None or edge.transformation.output.is_job:
        return "" if visit.is_certain else style("uncertain", fg="yellow")
    subtypes = escape_terminal(", ".join(edge.subtypes).lower().replace("_", " "))
    text = ": ".join(filter(None, ("direct" if edge.is_direct else "indirect", subtypes)))
    return style(text, fg="green" if edge.is_direct else "cyan")


def _format_job(job: JobSummary, is_upstream: bool) -> str:
    evidence = f"evidence: {job.evidence}" if job.evidence and (is_upstream or job.evidence == "possible") else None
    parts = (job.file or job.name, evidence, None if job.has_succeeded else "no successful run")
    return style(escape_terminal(f"[{', '.join(filter(None, parts))}]"), dim=True)


def _reaches_own_row_set(visit: EdgeVisit) -> bool:
    return visit.edge.neighbor == (visit.origin.node, ROW_SET)


def _format_visit(visit: EdgeVisit, is_upstream: bool, note: str) -> str:
    parts = [style(escape_terminal(_format_ref(visit.edge.neighbor, is_upstream)), bold=visit.is_tree_edge)]
    if not (is_upstream and _reaches_own_row_set(visit)):
        parts += [_format_edge_type(visit), _format_job(visit.edge.transformation.job, is_upstream)]
    return "  ".join(filter(None, (*parts, note)))


def _group_visits_by_origin(trace: LineageTrace) -> dict[NodeRef, list[EdgeVisit]]:
    """Group `trace.visits`. Row set edges and uncertain edges apply to all columns of a table, so each is kept once."""
    visits_by_origin: dict[NodeRef, list[EdgeVisit]] = {}
    seen_table_edges = set()
    for visit in trace.visits:
        edge = visit.edge
        if edge.uncertainty_reason or (trace.is_upstream and _reaches_own_row_set(visit)):
            key = (visit.origin.node, edge.neighbor, edge.transformation)
            if key in seen_table_edges:
                continue
            seen_table_edges.add(key)
        visits_by_origin.setdefault(visit.origin, []).append(visit)
    return visits_by_origin


def _find_expressions(trace: LineageTrace) -> dict[NodeRef, list[str]]:
    """Return the SQL expressions that compute each column of an upstream `trace`."""
    if not (trace.is_upstream and trace.start.path):
        return {}
    refs = [trace.start, *(visit.edge.neighbor for visit in trace.visits if visit.is_tree_edge)]
    finder = ExpressionFinder({ref.node for ref in refs})
    return {
        ref: list(
            dict.fromkeys(
                expression.text
                for writer in ref.node.data_writers
                for expression in finder.list_column_expressions(writer, ref.path)
            )
        )
        for ref in refs
        if ref.path and ref.path != ROW_SET
    }


def _format_expressions(expressions: list[str], indent: str, *, has_children: bool) -> Iterator[str]:
    texts = [f"= {shorten_expression(text)}" for text in expressions[-_MAX_LISTED_EXPRESSIONS:]]
    if omitted_count := len(expressions) - len(texts):
        texts.insert(0, f"({format_count(omitted_count, 'earlier expression')} omitted)")
    return (f"{indent}{'│' if has_children else ' '}  {style(escape_terminal(text), fg='blue')}" for text in texts)


def _generate_tree_lines(trace: LineageTrace) -> Iterator[str]:
    expressions = _find_expressions(trace)
    visits_by_origin = _group_visits_by_origin(trace)
    roots = deque([trace.start])

    def list_children(ref: NodeRef, indent: str) -> list[tuple[EdgeVisit, str, bool]]:
        visits = visits_by_origin.get(ref, [])
        return [(visit, indent, visit is visits[-1]) for visit in reversed(visits)]

    while roots:
        root = roots.popleft()
        title = style(escape_terminal(_format_ref(root, trace.is_upstream)), bold=True)
        yield title if root == trace.start else f"\n{title}  (continued)"
        stack = list_children(root, "")
        yield from _format_expressions(expressions.pop(root, []), "", has_children=bool(stack))
        while stack:
            visit, indent, is_last_child = stack.pop()
            ref = visit.edge.neighbor
            child_indent = indent + ("   " if is_last_child else "│  ")
            note = ""
            if ref in (visit.origin, trace.start):
                note = "(cycle)"
            elif ref in visits_by_origin and not visit.is_tree_edge:
                note = "(expanded elsewhere)"
            elif ref in visits_by_origin and len(indent) >= _INDENT_CHARS * (MAX_TREE_DEPTH - 1):
                note = "(continued below)"
                roots.append(ref)
            elif visit.is_tree_edge:
                stack += list_children(ref, child_indent)
            yield f"{indent}{'└─' if is_last_child else '├─'} {_format_visit(visit, trace.is_upstream, note)}"
            if visit.is_tree_edge and not note:
                yield from _format_expressions(
                    expressions.pop(ref, []), child_indent, has_children=ref in visits_by_origin
                )


def _find_unresolved_jobs(trace: LineageTrace) -> list[JobSummary]:
    """Return the jobs in `trace` that have unresolved SQL. Upstream, this includes writers with no known input."""
    jobs = [visit.edge.transformation.job for visit in trace.visits]
    if trace.is_upstream:
        expanded_refs = [
            visit.edge.neighbor for visit in trace.visits if visit.is_tree_edge and visit.depth != trace.max_depth
        ]
        expanded_nodes = dict.fromkeys(ref.node for ref in (trace.start, *expanded_refs))
        jobs += [writer.job for node in expanded_nodes for writer in node.writers]
    # A star over an unknown schema is not listed by itself, because the trace follows it.
    jobs = [job for job in jobs if not all(item.is_pass_through for item in job.unresolved)]
    # Deduplicate, because the parts of a run inherit the unresolved items of the enclosing run.
    return list({(job.source_location, job.unresolved): job for job in jobs}.values())


def _get_summary_category(node: LineageNode) -> str:
    if node.kind in ("assertion", "routine"):
        return node.kind
    return "job" if node.is_job else "table"


def _format_summary(trace: LineageTrace) -> str:
    direction = "upstream" if trace.is_upstream else "downstream"
    tree_visits = [visit for visit in trace.visits if visit.is_tree_edge]
    certain_nodes = {visit.edge.neighbor.node for visit in tree_visits if visit.is_certain} - {trace.start.node}
    uncertain_nodes = {visit.edge.neighbor.node for visit in tree_visits} - certain_nodes - {trace.start.node}
    counts = Counter(map(_get_summary_category, certain_nodes))
    counts["column"] = sum(visit.edge.neighbor.path not in (None, ROW_SET) for visit in tree_visits)
    totals = [
        format_count(counts[noun], noun) for noun in ("column", "table", "routine", "assertion", "job") if counts[noun]
    ]
    depth_limit = f" within {format_count(trace.max_depth, 'step')}" if trace.max_depth else ""
    if totals:
        summary = f"{direction.capitalize()}{depth_limit}: {', '.join(totals)}."
    elif uncertain_nodes:
        summary = f"Nothing is known to be {direction}{depth_limit}."
    else:
        summary = f"Nothing is {direction}{depth_limit} in this input."
    if uncertain_nodes:
        summary += f" Uncertain: {len(uncertain_nodes):,} more, traced by table because column lineage is incomplete."
    return summary


def _is_unknown_column(ref: NodeRef) -> bool:
    return ref.path is not None and ref.path not in ref.node.columns


def render_text(trace: LineageTrace) -> str:
    lines = [*_generate_tree_lines(trace), ""]
    if _is_unknown_column(trace.start):
        suggestions = suggest_columns(trace.start)
        hint = f"Did you mean {', '.join(suggestions)}?" if suggestions else "Check its spelling."
        label = trace.start.node.label
        lines.append(escape_terminal(f"This column was not found, but the schema of {label} is incomplete. {hint}"))
    if trace.is_upstream and not trace.visits:
        lines += [f"Written by {_format_job(writer.job, is_upstream=True)}" for writer in trace.start.node.data_writers]
    lines.append(_format_summary(trace))
    if jobs := _find_unresolved_jobs(trace):
        lines += ["", style("Unresolved:", fg="yellow")]
        for job in jobs:
            lines += [escape_terminal(f"  {job.source_location}: {format_unresolved(item)}") for item in job.unresolved]
    return "\n".join(lines)


def render_json(trace: LineageTrace) -> str:
    """Render `trace` as flat lists, so that a deep graph cannot overflow a JSON parser. Edges point downstream."""
    expressions = _find_expressions(trace)
    edges = []
    for origin, edge, *_ in trace.visits:
        source, target = (edge.neighbor, origin) if trace.is_upstream else (origin, edge.neighbor)
        edges.append(
            {
                "from": serialize_ref(source),
                "to": serialize_ref(target),
                "type": {True: "DIRECT", False: "INDIRECT", None: "TABLE"}[edge.is_direct],
                "subtypes": edge.subtypes,
                "doubt": edge.uncertainty_reason,
                **serialize_job(edge.transformation.job),
            }
        )
    nodes = [
        {
            **serialize_ref(visit.edge.neighbor),
            "kind": visit.edge.neighbor.node.kind,
            "depth": visit.depth,
            "certain": visit.is_certain,
            "expressions": expressions.get(visit.edge.neighbor, []),
        }
        for visit in trace.visits
        if visit.is_tree_edge
    ]
    unresolved = [
        {**serialize_job(job), "line": item.line, "message": item.message}
        for job in _find_unresolved_jobs(trace)
        for item in job.unresolved
    ]
    return json.dumps(
        {
            "start": {
                **serialize_ref(trace.start),
                "known": not _is_unknown_column(trace.start),
                "expressions": expressions.get(trace.start, []),
            },
            "direction": "upstream" if trace.is_upstream else "downstream",
            "nodes": nodes,
            "edges": edges,
            "unresolved": unresolved,
        }
    )
