"""Extract the reasons from the JSON body of an error response, in the formats of common web frameworks."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

_MAX_DEPTH = 6
_MESSAGE_KEYS = ("message", "msg", "detail", "error", "reason", "defaultMessage", "title")
_NESTED_KEYS = (*_MESSAGE_KEYS, "errors", "details")
"""Other members are not read, because validators copy the invalid value into `input` or `rejectedValue`."""
_LOCATION_KEYS = ("loc", "location", "field")
_FIELD_PATH_PATTERN = re.compile(r"[\w.\[\]]{1,200}")


class ErrorReason(NamedTuple):
    message: str
    """Unmasked text from the server."""
    field_path: str = ""
    """The member of the request that `message` refers to, such as `run.runId`."""


def iter_error_reasons(value: Any, depth: int = 0) -> Iterator[ErrorReason]:
    """Yield the reasons in the JSON `value`, the general ones before their details.

    >>> list(iter_error_reasons({"detail": [{"loc": ["body", "run", "runId"], "msg": "Required", "input": "x"}]}))
    [ErrorReason(message='Required', field_path='run.runId')]
    """
    if isinstance(value, str):
        yield ErrorReason(value)
    elif isinstance(value, list) and depth < _MAX_DEPTH:
        for item in value:
            yield from iter_error_reasons(item, depth + 1)
    elif isinstance(value, dict) and depth < _MAX_DEPTH:
        message_key = next((key for key in _NESTED_KEYS if isinstance(value.get(key), str) and value[key]), None)
        if message_key:
            yield ErrorReason(value[message_key], _get_field_path(value))
        for key in _NESTED_KEYS:
            if key != message_key and (key in ("detail", "details") or not isinstance(value.get(key), str)):
                yield from iter_error_reasons(value.get(key), depth + 1)


def _get_field_path(error: dict[str, Any]) -> str:
    location = next((error[key] for key in _LOCATION_KEYS if key in error), "")
    path = ".".join(map(str, location)) if isinstance(location, list) else str(location or "")
    return path.removeprefix("body.") if _FIELD_PATH_PATTERN.fullmatch(path) else ""
