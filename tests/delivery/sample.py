"""Factories for small valid events and emitters, and the assertions that the delivery tests share."""

import json
import subprocess
import sys
import tempfile
import time
import uuid
from collections import Counter
from datetime import UTC, datetime
from pathlib import Path

from bq_lineage.delivery.emitter import LineageEmitter
from tests.spec import validate_events

PRODUCER = "https://example.com/tests"
NOW = datetime.now(UTC).isoformat()
_SPEC_URL = "https://openlineage.io/spec"
_WAIT_TIMEOUT_SECONDS = 30


def make_facet(**fields):
    return {"_producer": PRODUCER, "_schemaURL": f"{_SPEC_URL}/2-0-2/OpenLineage.json#/$defs/BaseFacet", **fields}


def make_table(name, **facets):
    return {"namespace": "bigquery", "name": name} | ({"facets": facets} if facets else {})


def make_event(number, event_type="COMPLETE", *, project="acme-dw", validate=True, **fields):
    event = {
        "eventType": event_type,
        "eventTime": NOW,
        "producer": PRODUCER,
        "schemaURL": f"{_SPEC_URL}/2-0-2/OpenLineage.json#/$defs/RunEvent",
        "run": {"runId": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{project}/{number}"))},
        "job": {"namespace": "tests", "name": f"job-{number}"},
        "inputs": [make_table("acme-raw.shop.orders")],
        "outputs": [make_table(f"{project}.mart.t{number}")],
        **fields,
    }
    return validate_events([event])[0] if validate else event


def make_run_events(count, start=0, **fields):
    """Return a START and a COMPLETE for each of `count` runs. They are alike, so only the first pair is validated."""
    numbers = range(start, start + count)
    return [
        make_event(number, event_type, validate=number == start, **fields)
        for number in numbers
        for event_type in ("START", "COMPLETE")
    ]


def make_emitter(*servers, to="gcp", **options):
    defaults = {"location": "US", "endpoints": [server.endpoint for server in servers], "rate": 0, "timeout": 20}
    return LineageEmitter(to, **defaults | options)


def deliver_events(events, *servers, **options):
    with make_emitter(*servers, **options) as emitter:
        emitter.emit(events)
        return emitter.close()


def flush_outbox(state, *, rejected=False, **options):
    with LineageEmitter(state=state, rate=0, **options) as emitter:
        emitter.resend(rejected=rejected)
        return emitter.close()


def list_state_files(state, subdirectory):
    return sorted((state / subdirectory).glob("*/*"))


def start_subprocess(program, server, state, events=None):
    """Run `program` in a new process that has an `emitter` for `server` and the directory `state`."""
    prelude = f"""
import os, signal, sys, time
import json
from bq_lineage.delivery.emitter import LineageEmitter
events = json.load(sys.stdin)
get_run_events = lambda count, start=0: events[2 * start : 2 * (start + count)]
emitter = LineageEmitter("gcp", location="us", endpoints=[{server.endpoint!r}], state={str(state)!r}, rate=0)
"""
    with tempfile.TemporaryFile("w+") as events_file:  # Built here because the schemas are slow to load.
        json.dump(events or make_run_events(100), events_file)
        events_file.seek(0)
        command = [sys.executable, "-c", prelude + program]
        return subprocess.Popen(
            command, cwd=Path(__file__).parents[2], stdin=events_file, stdout=subprocess.PIPE, text=True
        )


def wait_until(condition):
    deadline = time.monotonic() + _WAIT_TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def get_event_key(event):
    return event["run"]["runId"], event["eventType"]


def assert_delivered_once_in_order(server, expected_events):
    assert Counter(map(get_event_key, server.events)) == Counter(map(get_event_key, expected_events))
    finished_run_ids = set()
    for call in server.calls:
        run_id, event_type = get_event_key(call.event)
        assert not (event_type == "START" and run_id in finished_run_ids), "a START was sent after its final event"
        if event_type in ("COMPLETE", "FAIL", "ABORT"):
            finished_run_ids.add(run_id)
