"""Detect the kind of an input from its file names and content."""

import os
import re
from typing import Literal

from bq_lineage.errors import LineageError
from bq_lineage.sources.files import StrPath, expand_paths, is_stream, peek_text
from bq_lineage.sources.sql_files import SQL_SUFFIXES

InputKind = Literal["dataform", "sql", "stored"]
"""Dataform projects or graphs, SQL scripts, or stored jobs and events."""

_PROJECT_FILE_NAMES = ("workflow_settings.yaml", "dataform.json")
_PREFIX_SIZE_BYTES = 2**18
_IDENTIFYING_KEY_PATTERN = re.compile(
    r'"(?:(?P<dataform>projectConfig|canonicalTarget|dependencyTargets|dataformCoreVersion|graphErrors'
    r'|(?:tables|operations)(?="\s*+:\s*+\[))'
    r'|eventType|eventTime|runId|jobReference|job_id|protoPayload|proto_payload|jobChange)"\s*:'
)


def detect_input_kind(path: StrPath) -> tuple[InputKind, list[StrPath]]:
    """Return the kind of input at `path`, and the paths to pass to the reader for that kind.

    A directory or glob has one kind: `sql` if it contains any SQL file, and otherwise the kind of its first file.
    """
    if any(os.path.exists(os.path.join(path, file)) for file in _PROJECT_FILE_NAMES):
        return "dataform", [path]
    files = expand_paths([path])
    if any(file.endswith(".sqlx") for file in files):
        raise LineageError(f"{path}: SQLX must be compiled. Pass the directory that contains workflow_settings.yaml.")
    if sql_files := [file for file in files if file.lower().endswith(SQL_SUFFIXES)]:
        return "sql", [*sql_files]
    try:
        prefix = peek_text(files[0], _PREFIX_SIZE_BYTES)
    except LineageError:  # the reader reports the error and continues with the other files
        return "stored", [path]
    if key_match := _IDENTIFYING_KEY_PATTERN.search(prefix):
        return ("dataform", [*files]) if key_match["dataform"] else ("stored", [path])
    # A pipe has no file extension, so its content is SQL unless it starts like JSON.
    return "sql" if is_stream(path) and prefix.lstrip()[:1] not in "{[" else "stored", [path]
