"""Restore the struct columns of an INFORMATION_SCHEMA.JOBS row that an export flattened or wrote as JSON text."""

import functools
import re
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, NamedTuple

import orjson

_NESTED_COLUMNS = (
    "error_result",
    "destination_table",
    "referenced_tables",
    "referenced_logical_views",
    "labels",
    "dml_statistics",
    "session_info",
    "job_stages",
)
# A flattened column has the field's own name, as after `SELECT error_result.reason`, or has the struct's as a prefix.
_FLATTENED_COLUMN_PATTERNS = {
    "error_result": re.compile(r"(?:error(?:_?result)?[._]*+)?(reason|message)"),
    "destination_table": re.compile(r"dest(?:ination)?(?:_table)??[._]++(project|dataset|table)(?:_id)?"),
    "dml_statistics": re.compile(r"(?:dml_statistics[._]++)?((?:inserted|updated|deleted)_row_count)"),
}
_ERROR_COLUMN_PATTERN = re.compile(r"error|(?<![a-z])fail(?:ed|ure)?(?![a-z])")
_FALSE_TEXTS = ("", "0", "false", "no", "null", "none", "{}")


class RowLayout(NamedTuple):
    """How the columns of a row differ from those of the view."""

    flattened_columns: tuple[tuple[str, str, str], ...]
    """The name of each flattened column, with its struct and its field."""
    error_columns: tuple[str, ...]
    """The columns whose names refer to the job's error, including `error_result` and its flattened fields."""
    has_error_location: bool
    """Whether `location` is the field of `error_result`, as after `SELECT error_result.*`."""
    has_destination: bool


@functools.lru_cache(maxsize=1024)
def detect_row_layout(columns: tuple[str, ...]) -> RowLayout:
    """Return the layout of a row that has the lower-case `columns`, in that order."""
    flattened_columns = tuple(
        (column, struct, f"{match[1]}_id" if struct == "destination_table" else match[1])
        for column in columns
        for struct, pattern in _FLATTENED_COLUMN_PATTERNS.items()
        if (match := pattern.fullmatch(column))
    )
    struct_by_column = {column: struct for column, struct, _ in flattened_columns}
    return RowLayout(
        flattened_columns,
        tuple(column for column in columns if _ERROR_COLUMN_PATTERN.search(struct_by_column.get(column, column))),
        has_error_location=("reason", "location") in pairwise(columns),
        has_destination="destination_table" in (*columns, *struct_by_column.values()),
    )


def restore_structs(row: Mapping[str, Any], layout: RowLayout) -> Mapping[str, Any]:
    """Return `row` with the view's nested columns. Raises ValueError if one cannot be restored."""
    has_view_columns = not layout.flattened_columns and layout.error_columns in ((), ("error_result",))
    if has_view_columns and str not in map(type, map(row.get, _NESTED_COLUMNS)):
        return row
    restored = dict(row)
    if layout.has_error_location:
        del restored["location"]
    if isinstance(row.get("error"), dict | str):
        restored.setdefault("error_result", row["error"])
    for column in _NESTED_COLUMNS:
        if isinstance(text := restored.get(column), str):
            restored[column] = _parse_nested_text(column, text.strip())
    for column, struct, field in layout.flattened_columns:
        fields = restored.get(struct) or {}
        if row[column] not in (None, "") and isinstance(fields, dict):
            restored[struct] = {field: row[column], **fields}
    if not restored.get("error_result"):
        for column in layout.error_columns:
            if row[column] and str(row[column]).strip().lower() not in _FALSE_TEXTS:
                raise ValueError(
                    f"the column {column} indicates an error, but error_result is missing. Export that column whole"
                )
    return restored


def _parse_nested_text(column: str, text: str) -> Any:
    if text.lower() in _FALSE_TEXTS:
        return None
    if column == "error_result" and text[0] not in "{[":  # one field under the struct's name
        return {"message" if " " in text else "reason": text}
    try:
        return orjson.loads(text)
    except ValueError:
        raise ValueError(f"{column} is text that is not JSON. Export that column whole") from None
