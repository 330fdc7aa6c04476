"""Under a quota, the runs that add an edge are sent before those that repeat one."""

import json
import subprocess
import sys

import pytest

from bq_lineage.delivery.scheduling import rate_limiter, route_sender
from tests.command import run_cli
from tests.delivery.sample import assert_delivered_once_in_order, make_emitter, make_event, make_table, wait_until
from tests.fakes.lineage import FakeLineage, GrpcFault

QUOTA_CALL_COUNT = 100
EDGE_COUNT = 11


def make_history(run_count, start=0, project="acme-dw"):
    """Return runs that repeat one edge, except for 10 that each add one. The last run is one of those."""
    return [
        make_event(
            number,
            event_type,
            project=project,
            outputs=[make_table(f"{project}.mart.t{0 if (number + 1) % (run_count // 10) else number}")],
            validate=False,
        )
        for number in range(start, start + run_count)
        for event_type in ("START", "COMPLETE")
    ]


def make_limited_emitter(server, **options):
    """Return an emitter that may make `QUOTA_CALL_COUNT` calls in a minute."""
    return make_emitter(server, rate=None, tasks=1000 // QUOTA_CALL_COUNT, **options)


def leave_in_outbox(events, server):
    server.fault = lambda call: GrpcFault("PERMISSION_DENIED")
    with make_limited_emitter(server) as emitter:
        emitter.emit(events)
        assert emitter.close().waiting == len(events)
    server.fault = None
    server.calls.clear()


@pytest.mark.parametrize("other_project_count", [0, 40])
def test_first_minute_of_quota_completes_graph_and_all_runs_arrive_later(other_project_count):
    events = [make_event(0, project=f"p{index}", inputs=[], validate=False) for index in range(other_project_count)]
    events += make_history(300)
    with FakeLineage() as server:
        with make_limited_emitter(server) as emitter:
            emitter.emit(events)
            wait_until(lambda: len(server.table_links) == EDGE_COUNT)
            assert emitter.close(0).waiting >= 600 - QUOTA_CALL_COUNT
        with make_emitter(server) as emitter:
            emitter.resend()
    assert_delivered_once_in_order(server, events)


def test_new_edge_overtakes_backlog_that_exceeds_backpressure_limit(monkeypatch):
    monkeypatch.setattr(route_sender, "_MAX_BACKLOG_BYTES", 100_000)
    monkeypatch.setattr(route_sender, "OUTBOX_BATCH_BYTES", 20_001)
    with FakeLineage() as server, make_emitter(server, rate=600) as emitter:
        emitter.emit(iter(make_history(2000)))
        wait_until(lambda: len(server.table_links) == EDGE_COUNT)
        assert emitter.close(0).waiting > 3600


def test_repeats_do_not_use_quota_that_final_events_of_new_edges_need(monkeypatch):
    new_runs = [
        make_event(number, event_type, validate=False)
        for number in range(1000, 1030)
        for event_type in ("START", "COMPLETE")
    ]
    monkeypatch.setattr(rate_limiter, "_MAX_BURST_CONCURRENCY", 8)
    with FakeLineage() as server, make_limited_emitter(server) as emitter:
        emitter.emit(make_history(100) + new_runs)
        wait_until(lambda: len(server.table_links) == EDGE_COUNT + 30)
        emitter.close(0)


def test_flush_also_sends_new_edges_first(monkeypatch):
    monkeypatch.setattr(route_sender, "OUTBOX_BATCH_BYTES", 40_000)
    with FakeLineage() as server:
        leave_in_outbox(make_history(300), server)
        with make_limited_emitter(server) as emitter:
            emitter.resend()
            wait_until(lambda: len(server.table_links) == EDGE_COUNT)
            emitter.close(0)


def test_start_precedes_final_event_when_batches_separate_them(monkeypatch):
    monkeypatch.setattr(route_sender, "OUTBOX_BATCH_BYTES", 20_000)
    events = make_history(100)
    events = events[::2] + events[1::2]
    with FakeLineage() as server, make_emitter(server, rate=600_000) as emitter:
        emitter.emit(events)
    assert_delivered_once_in_order(server, events)


def test_kill_loses_no_deferred_run(tmp_path):
    events = make_history(200)
    (path := tmp_path / "events.jsonl").write_text("\n".join(map(json.dumps, events)))
    with FakeLineage() as server:
        arguments = ["replay", path, "--to", "gcp", "--location", "US", "--endpoint", server.endpoint, "--rate", "1200"]
        with subprocess.Popen([sys.executable, "-m", "bq_lineage", *arguments]) as process:
            wait_until(lambda: len(server.table_links) == EDGE_COUNT)
            process.kill()
        assert len(server.events) < 200
        assert run_cli("flush", "--rate", 0).exit_code == 0
    assert_delivered_once_in_order(server, events)
