"""Text and JSON formatting that the reports share, and the escaping of names and SQL for each output format."""

import json
import re
from typing import Any

from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.explore.graph.nodes import ROW_SET
from bq_lineage.explore.graph.traversal import NodeRef
from bq_lineage.model import UnresolvedItem

_MAX_LISTED_NAMES = 8
_MAX_EXPRESSION_CHARS = 200
# Control characters, line and paragraph separators, direction overrides and lone surrogates.
_UNPRINTABLE_PATTERN = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def format_count(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def join_names(labels: list[str]) -> str:
    omitted_count = len(labels) - _MAX_LISTED_NAMES
    return ", ".join(labels[:_MAX_LISTED_NAMES]) + (f" and {omitted_count} more" if omitted_count > 0 else "")


def shorten_expression(text: str) -> str:
    return text if len(text) <= _MAX_EXPRESSION_CHARS else text[: _MAX_EXPRESSION_CHARS - 1] + "…"


def format_unresolved(item: UnresolvedItem) -> str:
    return f"SQL line {item.line}: {item.message}" if item.line else item.message


def serialize_ref(ref: NodeRef) -> dict[str, Any]:
    node, path = ref
    column = node.get_column_name(path) if path and path != ROW_SET else path
    return {"namespace": node.dataset.namespace, "name": node.dataset.name, "column": column}


def serialize_job(job: JobSummary) -> dict[str, Any]:
    return {"job": job.name, "file": job.file, "evidence": job.evidence}


def escape_terminal(text: str) -> str:
    """Escape `text` so that it prints as one line and cannot move the cursor or change colors."""
    return _UNPRINTABLE_PATTERN.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def quote_markdown(text: str) -> str:
    """Return `text` as a code span, in which GitHub renders no links, mentions or markup."""
    text = escape_terminal(text)
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if len(fence) > 1 else f"`{text or ' '}`"


def quote_mermaid(text: str) -> str:
    """Return `text` as a Mermaid label. Labels are parsed as Markdown and HTML, so punctuation becomes entities."""
    escaped = re.sub(r"[^\w .-]|(?<![^\W_])_|_(?![^\W_])", lambda match: f"#{ord(match[0])};", escape_terminal(text))
    return f'"{escaped or " "}"'


def quote_dot(text: str) -> str:
    """Return `text` as a DOT label. Graphviz interprets backslash sequences and HTML entities in labels."""
    return '"{}"'.format(escape_terminal(text).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;"))


def serialize_script_json(data: Any) -> str:
    """Serialize `data` as JSON that cannot close the `<script>` element that contains it."""
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
