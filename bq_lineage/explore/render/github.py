"""Render findings and changes as GitHub Actions workflow commands, which annotate the files of a pull request."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from difflib import SequenceMatcher
from pathlib import Path
from typing import Literal, NamedTuple

from bq_lineage.explore.formatting import escape_terminal
from bq_lineage.explore.graph.jobs import JobSummary

_MAX_SOURCE_BYTES = 2**20
_MAX_COMPARED_LINES = 200
_MAX_COMPARED_CHARS = 300


class Annotation(NamedTuple):
    level: Literal["error", "warning"]
    title: str
    message: str
    job: JobSummary
    sql_line: int | None = None
    """The line in the job's compiled SQL."""
    identifier: str | None = None
    """A name that the annotated line contains."""


def _find_source_file(file: str, inputs: Sequence[str]) -> Path | None:
    """Return the path of `file`, which is relative to a project directory or to the working directory."""
    directories = [path if path.is_dir() else path.parent for path in map(Path, inputs)]
    return next((path for directory in (*directories, Path()) if os.path.isfile(path := directory / file)), None)


def _find_source_line(annotation: Annotation, path: Path) -> int | None:
    """Return the line of `path` that `annotation` refers to. Dataform has no source maps, so the text is matched."""
    job = annotation.job
    if not job.target:
        return annotation.sql_line
    lines: list[str] = []
    with suppress(OSError), path.open("rb") as file:
        lines = [line.decode(errors="replace").strip() for line in file.read(_MAX_SOURCE_BYTES).splitlines()]
    compiled_lines = [
        line.strip()
        for sql in (job.sql, job.incremental_sql)
        if sql and annotation.sql_line
        for line in sql.split("\n")[annotation.sql_line - 1 : annotation.sql_line]
    ]
    if not annotation.identifier:
        line_numbers = [number for number, line in enumerate(lines, 1) if line and line in compiled_lines[:1]]
        return line_numbers[0] if len(line_numbers) == 1 else None
    pattern = re.compile(rf"(?<!\w){re.escape(annotation.identifier)}(?!\w)", re.IGNORECASE)
    compiled_line = next(filter(pattern.search, compiled_lines), "")[:_MAX_COMPARED_CHARS]
    return max(
        [number for number, line in enumerate(lines, 1) if pattern.search(line)][:_MAX_COMPARED_LINES],
        key=lambda number: SequenceMatcher(None, lines[number - 1][:_MAX_COMPARED_CHARS], compiled_line).ratio(),
        default=None,
    )


def _escape_message(text: str) -> str:
    return escape_terminal(text).replace("%", "%25")


def _escape_property(text: str) -> str:
    return _escape_message(text).replace(":", "%3A").replace(",", "%2C")


def _format_annotation(annotation: Annotation, inputs: Sequence[str]) -> str:
    file = annotation.job.file
    line = None
    if file and (path := _find_source_file(file, inputs)):
        file = Path(os.path.relpath(path, os.environ.get("GITHUB_WORKSPACE"))).as_posix()
        line = _find_source_line(annotation, path)
    properties = {"file": file, "line": line, "title": f"bq-lineage: {annotation.title}"}
    properties_text = ",".join(f"{key}={_escape_property(str(value))}" for key, value in properties.items() if value)
    # One file can define many actions, and a job from history has no file.
    prefix = "" if annotation.job.source_location == annotation.job.file else f"{annotation.job.source_location}: "
    return f"::{annotation.level} {properties_text}::{_escape_message(prefix + annotation.message)}"


def render_annotations(annotations: Iterable[Annotation], summary: str, inputs: Sequence[str]) -> str:
    """Render `annotations`, errors first, followed by `summary`. Source files are looked up next to `inputs`."""
    sorted_annotations = sorted(annotations, key=lambda annotation: annotation.level)
    return "\n".join([*(_format_annotation(annotation, inputs) for annotation in sorted_annotations), summary])
