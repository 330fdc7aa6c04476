"""Serialize events as Data Lineage API requests in protobuf's wire format."""

from typing import Any

from google.cloud.datacatalog_lineage_v1 import ProcessOpenLineageRunEventRequest
from google.protobuf.struct_pb2 import NULL_VALUE, Struct, Value

_RequestProto = ProcessOpenLineageRunEventRequest.pb()
_MAX_MESSAGE_DEPTH = 100
"""The nesting limit of protobuf's parsers. A JSON object adds three levels of messages, and a list adds two."""


class NestingTooDeepError(Exception):
    """The value exceeds the nesting limit of the server's protobuf parser."""


def serialize_event(event: dict[str, Any]) -> bytes:
    """Return a serialized request in which only the event field is set. `event` must contain only JSON types."""
    request = _RequestProto()
    _fill_struct(request.open_lineage, event, 3)
    serialized: bytes = request.SerializeToString()
    return serialized


def serialize_request(parent: str, serialized_event: bytes, request_id: str) -> bytes:
    """Add `parent` and `request_id` to the result of `serialize_event`. Protobuf merges concatenated messages."""
    other_fields: bytes = _RequestProto(parent=parent, request_id=request_id).SerializeToString()
    return other_fields + serialized_event


def _fill_struct(target: Struct, data: dict[str, Any], depth: int) -> None:
    """Copy `data`, whose values are at nesting level `depth`, into `target`.

    This equals `Struct.update` but makes fewer calls, because it is the most expensive step in sending an event.
    """
    if depth > _MAX_MESSAGE_DEPTH:
        raise NestingTooDeepError
    if not data:
        target.SetInParent()
    fields = target.fields
    for key, value in data.items():
        value_type = type(value)
        if value_type is str:
            fields[key].string_value = value
        elif value_type is dict:
            _fill_struct(fields[key].struct_value, value, depth + 3)
        else:
            _set_value(fields[key], value, depth)


def _set_value(target: Value, value: Any, depth: int) -> None:
    value_type = type(value)
    if value_type is list:
        if depth + 2 > _MAX_MESSAGE_DEPTH:
            raise NestingTooDeepError
        list_value = target.list_value
        if not value:
            list_value.SetInParent()
        add_item = list_value.values.add
        for item in value:
            if type(item) is dict:
                _fill_struct(add_item().struct_value, item, depth + 5)
            else:
                _set_value(add_item(), item, depth + 2)
    elif value_type is str:
        target.string_value = value
    elif value_type is bool:
        target.bool_value = value
    elif value is None:
        target.null_value = NULL_VALUE
    else:
        target.number_value = value
