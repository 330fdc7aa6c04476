"""Render the findings of `check` as text, JSON or GitHub annotations."""

import json
from collections import Counter
from collections.abc import Collection, Sequence

from click import style

from bq_lineage.explore.checks import LineageFinding
from bq_lineage.explore.formatting import escape_terminal, format_count
from bq_lineage.explore.render.github import Annotation, render_annotations

_HEADINGS = {
    "invalid": "Actions and scripts that cannot run",
    "untagged": "Values from a column with a policy tag, in a column without one",
    "race": "Read without ref(), so Dataform may run the reader first",
    "undeclared": "Sources that are not declared",
    "writers": "Tables that several actions write",
    "unresolved": "Not resolved, so lineage may be missing",
}


def _format_summary(findings: list[LineageFinding], failing_kinds: Collection[str]) -> str:
    if not findings:
        return "No findings."
    failed_kinds = ", ".join({finding.kind: None for finding in findings if finding.kind in failing_kinds})
    result = f"Failed on: {failed_kinds}." if failed_kinds else "None of them fails the check (see --fail-on)."
    return f"{format_count(len(findings), 'finding')}. {result}"


def render_text(findings: list[LineageFinding], failing_kinds: Collection[str]) -> str:
    """Render `findings` by kind, followed by a summary that names those `failing_kinds` that occur."""
    lines = []
    for kind, count in Counter(finding.kind for finding in findings).items():
        color = "red" if kind in failing_kinds else "yellow"
        lines.append(style(f"{kind}: {_HEADINGS[kind]} ({count:,})", fg=color, bold=True))
        lines += [
            escape_terminal(f"  {finding.job.source_location}: {finding.message}")
            for finding in findings
            if finding.kind == kind
        ]
        lines.append("")
    return "\n".join([*lines, _format_summary(findings, failing_kinds)])


def render_github(findings: list[LineageFinding], failing_kinds: Collection[str], inputs: Sequence[str]) -> str:
    annotations = (
        Annotation("error" if kind in failing_kinds else "warning", kind, message, job, line, identifier)
        for kind, job, message, _, line, identifier in findings
    )
    return render_annotations(annotations, _format_summary(findings, failing_kinds), inputs)


def render_json(findings: list[LineageFinding], failing_kinds: Collection[str]) -> str:
    rows = [
        {
            "kind": finding.kind,
            "fails": finding.kind in failing_kinds,
            "job": finding.job.target or finding.job.name,
            "file": finding.job.file,
            "table": finding.table,
            "line": finding.line,
            "message": finding.message,
        }
        for finding in findings
    ]
    return json.dumps({"failed": any(row["fails"] for row in rows), "findings": rows})
