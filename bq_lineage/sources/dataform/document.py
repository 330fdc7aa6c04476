"""Find and validate Dataform's JSON document in saved command output, which may contain other lines."""

import json
import re
from collections.abc import Iterator
from typing import Any, Literal, NamedTuple, TypeVar

from pydantic import ValidationError

from bq_lineage.errors import LineageError
from bq_lineage.json_utils import exceeds_depth, get_first_field_error
from bq_lineage.sources.dataform.proto import MAX_ITEMS, ProtoMessage

MAX_GRAPH_BYTES = 256 * 2**20
# Two characters of JSON can allocate a hundred bytes, so the file size alone does not bound memory.
_MAX_VALUES = 5_000_000
_MAX_DEPTH = 100
# Each decode error can cost one pass over the text.
_MAX_DECODE_ERRORS = 50

# A document starts at the beginning of a line. Nested objects are indented, and console.log prints unquoted keys.
_OBJECT_START = r'(\{)\s*+(?:"|\Z)'
_OBJECT_AT_TEXT_START = re.compile(rf"\s*+{_OBJECT_START}")
_OBJECT_AT_LINE_START = re.compile(rf"\n{_OBJECT_START}")

MessageT = TypeVar("MessageT", bound=ProtoMessage)


class DataformDocument(NamedTuple):
    kind: Literal["graph", "RunResult"]
    data: dict[str, Any]


class _DecodeFailure(NamedTuple):
    valid_length: int
    """The number of characters that were decoded before `error`."""
    error: json.JSONDecodeError


def check_value_count(text: str, source_name: str) -> None:
    """Raise LineageError if the JSON in `text` could have too many values to parse within bounded memory."""
    if sum(map(text.count, "{[,")) > _MAX_VALUES:
        raise LineageError(f"{source_name}: exceeds the limit of {_MAX_VALUES:,} JSON values. Check the path.")


def find_document(text: str, source_name: str) -> DataformDocument | None:
    """Return the graph or RunResult in `text`, or None.

    Raises LineageError if `text` contains several documents, or contains invalid JSON and no document.
    """
    check_value_count(text, source_name)
    failures: list[_DecodeFailure] = []
    documents = list(filter(None, map(_classify_object, _decode_objects(text, source_name, failures))))
    if len(documents) > 1:
        raise LineageError(
            f"{source_name}: contains {len(documents)} Dataform JSON documents. Save each to its own file."
        )
    if documents:
        if exceeds_depth(_MAX_DEPTH, documents[0].data):
            raise _build_depth_error(source_name)
        return documents[0]
    if not failures:
        return None
    error = max(failures, key=lambda failure: failure.valid_length).error
    if "\n" not in text[error.pos :].rstrip() and not text.rstrip().endswith("}"):
        raise LineageError(
            f"{source_name}: the JSON is truncated at line {error.lineno}. Save the command's whole output."
        )
    raise LineageError(
        f"{source_name}: the JSON is truncated or invalid at line {error.lineno}, column {error.colno}. "
        "Save the command's output again, unchanged."
    )


def _decode_objects(text: str, source_name: str, failures: list[_DecodeFailure]) -> Iterator[dict[str, Any]]:
    """Yield the JSON objects that start a line of `text`, and append each invalid one to `failures`."""
    decoder = json.JSONDecoder()
    match = _OBJECT_AT_TEXT_START.match(text) or _OBJECT_AT_LINE_START.search(text)
    while match and len(failures) < _MAX_DECODE_ERRORS:
        start = match.start(1)
        try:
            data, position = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            failures.append(_DecodeFailure(error.pos - start, error))
            position = start + 1
        except RecursionError:
            raise _build_depth_error(source_name) from None
        except ValueError:
            raise LineageError(
                f"{source_name}: the JSON contains a number with too many digits. Check the path."
            ) from None
        else:
            yield data
        match = _OBJECT_AT_LINE_START.search(text, position)


def _build_depth_error(source_name: str) -> LineageError:
    return LineageError(
        f"{source_name}: the JSON is nested deeper than the limit of {_MAX_DEPTH} levels. Check the path."
    )


def _classify_object(data: dict[str, Any]) -> DataformDocument | None:
    """Return `data` as a graph or a RunResult, or None if it is neither."""
    if "projectConfig" in data or "project_config" in data:
        return DataformDocument("graph", data)
    actions = data.get("actions", [])
    if not (isinstance(actions, list) and all(isinstance(action, dict) and "target" in action for action in actions)):
        return None
    has_status = any("status" in action for action in actions) or any(
        {"status", key} <= data.keys() for key in ("timing", "actions")
    )
    return DataformDocument("RunResult", data) if has_status else None


def validate_document(model: type[MessageT], document: DataformDocument, source_name: str) -> MessageT:
    """Return `document` as an instance of `model`. An error names the invalid field's path, never its value."""
    try:
        return model.model_validate(document.data)
    except ValidationError as error:
        field_error = get_first_field_error(error)
    if field_error.type == "too_long":
        raise LineageError(
            f"{source_name}: `{field_error.path}` exceeds the limit of {MAX_ITEMS:,} items. Check the path."
        )
    cause = "is missing" if field_error.type == "missing" else "has an invalid value"
    raise LineageError(f"{source_name}: `{field_error.path}` {cause}. Save the {document.kind} again, unchanged.")
