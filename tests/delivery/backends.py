"""Helpers for the tests of HTTP backends and configured transports."""

import json
from collections import Counter
from pathlib import Path

from bq_lineage import LineageEmitter
from tests.delivery.sample import get_event_key


def send_events(events, to=None, **options):
    """Emit `events` with a new emitter, and return its final report."""
    with LineageEmitter(to, **{"timeout": 20, **options}) as emitter:
        emitter.emit(events)
        return emitter.close()


def flush_outbox(to=None, **options):
    """Send the events in the outbox with a new emitter, and return its final report."""
    with LineageEmitter(to, **options) as emitter:
        emitter.resend()
        return emitter.close()


def make_http_transport(backend, **settings):
    return {"type": "http", "url": backend.url, **settings}


def get_tags(event, owner):
    """Return the tags of the `run` or the `job` of `event` as a dict."""
    return {tag["key"]: tag["value"] for tag in event[owner]["facets"]["tags"]["tags"]}


def assert_received_once_in_order(backend, expected_events):
    received_keys = [get_event_key(event) for event in backend.events]
    assert Counter(received_keys) == Counter(map(get_event_key, expected_events))
    for index, (run_id, event_type) in enumerate(received_keys):
        assert event_type != "START" or (run_id, "COMPLETE") not in received_keys[:index]


def dump_state_directory(state_directory):
    """Return all paths and file contents under `state_directory` as one string."""
    paths = list(Path(state_directory).rglob("*"))
    return json.dumps([str(path) for path in paths]) + "".join(
        str(path.read_bytes()) for path in paths if path.is_file()
    )


def fail_first_requests(request_count, response):
    """Return a `FakeBackend.fault` function that returns `response` for the first `request_count` requests."""
    responses = iter([response] * request_count)
    return lambda request: next(responses, None)
