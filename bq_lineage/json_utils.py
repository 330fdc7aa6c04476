"""Helpers for parsed JSON: nested lookup, size limits, message envelopes and validation errors."""

import base64
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

import orjson

if TYPE_CHECKING:
    from pydantic import ValidationError

MAX_ENVELOPE_DEPTH = 6
"""The maximum number of nested envelopes around one record."""

_PAGE_KEYS = ("entries", "receivedMessages")  # Cloud Logging's entries.list and Pub/Sub's pull


def get_nested(value: Any, *keys: str) -> Any:
    """Return `value[keys[0]][keys[1]]...`, or None if a key is missing or an intermediate value is not a dict."""
    for key in keys:
        if not isinstance(value, dict):
            return None
        value = value.get(key)
    return value


def exceeds_depth(max_depth: int, data: Any) -> bool:
    """Return whether `data` has more than `max_depth` levels of objects and arrays.

    The JSON parsers' own limits differ between Python versions, so callers enforce a fixed one.

    >>> exceeds_depth(2, {"a": [1]}), exceeds_depth(2, {"a": [[]]})
    (False, True)
    """
    return isinstance(data, dict | list) and exceeds_tree_limits(data, _get_child_containers, max_depth=max_depth)


def _get_child_containers(container: dict[str, Any] | list[Any]) -> list[Any]:
    members = container.values() if isinstance(container, dict) else container
    return [member for member in members if isinstance(member, (dict, list))]


def exceeds_tree_limits(
    root: Any, get_children: Callable[[Any], Iterable[Any]], *, max_depth: int, max_values: float = float("inf")
) -> bool:
    """Return whether `root` has a descendant at `max_depth`, or more than `max_values` descendants.

    A value is counted once for each reference to it, because a few YAML aliases can expand to billions of values.
    """
    level = [root]
    remaining_count = max_values
    for _ in range(max_depth):
        next_level: list[Any] = []
        for value in level:
            next_level += get_children(value)
            if len(next_level) > remaining_count:
                return True
        if not next_level:
            return False
        remaining_count -= len(next_level)
        level = next_level
    return True


def unwrap_envelope(record: dict[str, Any]) -> list[Any] | None:
    """Return the payloads of a Pub/Sub message, a CloudEvent or a page of log entries, or None for another `record`.

    One level is removed, so a payload may be another envelope. Raises ValueError if the `data` is not JSON.

    >>> unwrap_envelope({"data": "eyJhIjogMX0"})
    [{'a': 1}]
    """
    for key in _PAGE_KEYS:
        if isinstance(items := record.get(key), list):
            return items
    if isinstance(message := record.get("message"), dict):
        return [message]
    if data := record.get("data") or record.get("data_base64"):
        return [decode_embedded_json(data)]
    return None


def decode_embedded_json(data: Any) -> Any:
    """Parse `data` as JSON text or as JSON in either base64 alphabet. A value other than a string is returned as is."""
    if not isinstance(data, str):
        return data
    try:
        return orjson.loads(data if "{" in data else base64.b64decode(data + "==", altchars=b"-_"))
    except ValueError:
        raise ValueError("the data inside it is not JSON") from None


class FieldError(NamedTuple):
    """A pydantic validation error without the input value, which may be sensitive."""

    path: str
    """The dotted path of the field. It is empty for the root."""
    type: str
    """The pydantic error type, such as `missing` or `too_long`."""
    message: str


def get_first_field_error(error: "ValidationError", *, max_path_length: int | None = None) -> FieldError:
    """Return the first failure in `error`, with at most `max_path_length` keys in its path."""
    details = error.errors(include_input=False, include_url=False)[0]
    keys = details["loc"]
    if keys[-1:] == ("[key]",):  # an invalid dict key is input too, so the path ends at the dict
        keys = keys[:-2]
    path = ".".join(map(str, keys[:max_path_length]))
    return FieldError(path, details["type"], details["msg"].removeprefix("Value error, "))
