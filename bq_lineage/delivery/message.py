"""Encode events as JSON, and compute the hashes from which receipts and request ids are derived.

Receipts outlive releases: a change to the hashed values makes every user's next run send all events again.
"""

import struct
import uuid
from collections.abc import Container, Iterable, Iterator, Mapping
from hashlib import blake2b
from typing import Any, NamedTuple

import orjson

from bq_lineage.errors import LineageError
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Event

MAX_NESTING_DEPTH = 250

STAGE_OTHER, STAGE_START, STAGE_FINAL = range(3)
STAGE_MASK = 0b11
"""The bits of `Message.event_hash` that contain the stage."""

_INCOMPLETE_HASH_BITS = 0b100
"""Inverted in the `event_hash` of a final event that lacks its `externalQuery` facet."""
_EVENTS_PER_CHUNK = 256
_STAGE_BY_EVENT_TYPE = {"START": STAGE_START, "COMPLETE": STAGE_FINAL, "FAIL": STAGE_FINAL, "ABORT": STAGE_FINAL}
_DEFAULT_TRANSFORMATIONS: list[dict[str, str]] = [{}]
_UINT64 = struct.Struct(">Q")


class Message(NamedTuple):
    """An encoded event with the 64-bit hashes that identify it."""

    run_id_hash: int
    event_hash: int
    """The hash of the event's identity (see `build_message`). Its lowest two bits are the stage."""
    body: bytes
    """The event as JSON."""
    is_update: bool = False
    """Whether another final event of the run was accepted. This is set just before sending, and is not stored."""

    @property
    def stage(self) -> int:
        return self.event_hash & STAGE_MASK

    @property
    def request_id(self) -> str:
        """A UUID that is the same in every attempt and every process that sends this event."""
        return str(uuid.UUID(int=self.run_id_hash << 64 | self.event_hash, version=5))

    def is_completed_by(self, event_hashes: Container[int]) -> bool:
        """Return whether this event lacks its `externalQuery` facet, and `event_hashes` has the event with it."""
        has_counterpart = self.event_hash ^ _INCOMPLETE_HASH_BITS in event_hashes
        return has_counterpart and bool(self.body) and _lacks_external_query(self.decode_event())

    def decode_event(self) -> Event:
        """Return a new copy of the event, which the caller may modify."""
        event: Event = orjson.loads(self.body)
        return event


def build_message(event: Event, body: bytes) -> Message:
    """Return the message for `event`, whose JSON encoding is `body`.

    A START event is identified by its run id; a final event by its run id, type and edges; and any other event by its
    entire content. A final event that lacks its `externalQuery` facet has another identity than with it.
    """
    run = event.get("run")
    run_id = str(run["runId"]).lower() if isinstance(run, dict) and run.get("runId") else None
    event_type = event.get("eventType")
    stage = _STAGE_BY_EVENT_TYPE.get(event_type, STAGE_OTHER) if run_id and isinstance(event_type, str) else STAGE_OTHER
    content: Any = event if stage == STAGE_OTHER else None
    if stage == STAGE_FINAL:
        try:
            content = _list_edges(event)
        except (AttributeError, KeyError, TypeError):  # The server decides whether to reject a malformed event.
            content = event
    event_hash = _hash_json([run_id, event_type, content]) & ~STAGE_MASK | stage
    if stage == STAGE_FINAL and _lacks_external_query(event):
        event_hash ^= _INCOMPLETE_HASH_BITS
    # Copy `body`: the bytes that orjson returns keep a buffer alive that can be many times larger.
    return Message(_hash_json(run_id) if run_id else event_hash, event_hash, bytes(memoryview(body)))


def hash_job_edges(event: Event) -> int:
    """Return a hash that is the same for every run of the job of `event` with the same table and column edges."""
    return _hash_json([event["job"]["namespace"], event["job"]["name"], _list_edges(event)])


def _lacks_external_query(event: Event) -> bool:
    """Return whether `event` is of a BigQuery job whose project or location was unknown."""
    facets = get_nested(event, "run", "facets")
    return bool(get_nested(facets, "bq_lineage", "unqualifiedJobId")) and "externalQuery" not in facets


def _hash_json(value: Any) -> int:
    digest: int = _UINT64.unpack(blake2b(encode_json(value, orjson.OPT_SORT_KEYS), digest_size=8).digest())[0]
    return digest


def _list_edges(event: Event) -> list[Any]:
    inputs = sorted({(dataset["namespace"], dataset["name"]) for dataset in event.get("inputs") or ()})
    outputs = sorted(
        (dataset["namespace"], dataset["name"], _list_column_edges(dataset)) for dataset in event.get("outputs") or ()
    )
    return [inputs, outputs]


def _list_column_edges(output: dict[str, Any]) -> list[tuple[str, ...]]:
    lineage = (output.get("facets") or {}).get("columnLineage") or {}
    columns = [(name, column["inputFields"]) for name, column in (lineage.get("fields") or {}).items()]
    return sorted(
        (
            column_name,
            source["namespace"],
            source["name"],
            source["field"],
            transformation.get("type") or "",
            transformation.get("subtype") or "",
        )
        for column_name, sources in [*columns, ("", lineage.get("dataset") or ())]
        for source in sources
        for transformation in source.get("transformations") or _DEFAULT_TRANSFORMATIONS
    )


def iter_event_chunks(events: Any) -> Iterator[list[Event]]:
    """Yield `events`, which is one event or an iterable of events, as short lists of dicts.

    A lazy iterable may block or raise, so its events are yielded one at a time and none is buffered.
    """
    if isinstance(events, list | tuple):
        for start in range(0, len(events), _EVENTS_PER_CHUNK):
            yield [_convert_to_dict(event) for event in events[start : start + _EVENTS_PER_CHUNK]]
    elif isinstance(events, Iterable) and not isinstance(events, Mapping | str | bytes):
        for event in events:
            yield [_convert_to_dict(event)]
    else:
        yield [_convert_to_dict(events)]


def _convert_to_dict(event: Any) -> Event:
    if isinstance(event, dict):
        return event
    if isinstance(event, Mapping):
        return dict(event)
    if hasattr(event, "__attrs_attrs__") and hasattr(event, "eventTime"):
        from openlineage.client.serde import Serde

        return Serde.to_dict(event)
    raise LineageError(
        f"emit(events) received a {type(event).__name__} object. "
        "Pass dicts or instances of openlineage-python's event classes."
    )


def encode_json(value: Any, option: int = 0) -> bytes:
    """Return `value` as compact UTF-8 JSON. `option` is passed to `orjson.dumps`."""
    try:
        return orjson.dumps(value, option=option)
    except orjson.JSONEncodeError:
        return orjson.dumps(_make_encodable(value, MAX_NESTING_DEPTH), default=str, option=option)


def _make_encodable(value: Any, remaining_depth: int) -> Any:
    """Copy `value`, converting what orjson rejects: lone surrogates, non-string keys, sets and oversized integers."""
    if remaining_depth < 0:
        raise LineageError(
            f"An event is nested more than {MAX_NESTING_DEPTH} levels deep or has a circular reference. "
            "Flatten its facets."
        )
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, Mapping):
        return {
            _make_encodable(str(key), remaining_depth): _make_encodable(item, remaining_depth - 1)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        return [_make_encodable(item, remaining_depth - 1) for item in value]
    if isinstance(value, set | frozenset):
        return _make_encodable(sorted(value, key=str), remaining_depth)
    if isinstance(value, int) and not -(2**63) <= value < 2**64:
        return str(value)
    return value
