import math
from datetime import UTC, datetime, timedelta

import pytest

from bq_lineage import LineageEmitter
from bq_lineage.errors import InvalidArgumentError
from tests import history
from tests.command import run_cli
from tests.delivery.sample import assert_delivered_once_in_order, deliver_events, make_emitter, make_event, make_table
from tests.delivery.test_google_links import get_column_paths, make_write_event
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.spec import parse_events

START_TIME = datetime.now(UTC) - timedelta(days=2)
HOUR_SECONDS = 3600


def make_run(minute, event_type="COMPLETE", *, job_name="load", source="orders"):
    fields = {
        "eventTime": (START_TIME + timedelta(minutes=minute)).isoformat(),
        "job": {"namespace": "tests", "name": job_name},
        "inputs": [make_table(f"p.d.{source}")],
        "outputs": [make_table("acme-dw.mart.t")],
    }
    return [make_event(minute, stage, validate=False, **fields) for stage in ("START", event_type)]


def make_runs(minutes):
    return [event for minute in minutes for event in make_run(minute)]


def test_default_sends_every_run():
    with FakeLineage() as server:
        report = deliver_events(make_runs(range(5)), server)
    assert (report.sent, report.repeated) == (10, 0)


def test_one_run_is_sent_per_interval_across_invocations_and_rerun_makes_no_call(tmp_path):
    to = ["gcp", tmp_path / "events.jsonl"]
    with FakeLineage() as server:
        report = deliver_events(iter(make_runs(range(0, 100, 10))), server, to=to, repeat_interval=HOUR_SECONDS)
        assert (report.sent - 20, report.repeated, report.waiting) == (4, 16, 0)
        deliver_events(make_runs(range(100, 130, 10)), server, repeat_interval=HOUR_SECONDS)
        report = deliver_events(make_runs(range(120, -1, -10)), server, repeat_interval=HOUR_SECONDS)
    assert (report.already_sent, report.repeated, len(server.calls)) == (6, 20, 6)
    assert_delivered_once_in_order(server, make_runs([0, 60, 120]))
    assert len(parse_events((tmp_path / "events.jsonl").read_text())) == 20


def test_failed_runs_other_jobs_changed_edges_and_updates_are_never_skipped():
    events = [
        *make_run(0, "FAIL"),
        *make_run(1),
        *make_run(2, "FAIL"),
        *make_run(3, "ABORT"),
        *make_run(4, job_name="other"),
        *make_run(5, source="refunds"),
    ]
    with FakeLineage() as server:
        deliver_events(events + make_run(6), server, repeat_interval=HOUR_SECONDS)
        assert_delivered_once_in_order(server, events)
        assert deliver_events(make_run(5), server, repeat_interval=HOUR_SECONDS).updated == 1


def test_run_whose_start_is_sent_or_pending_gets_its_final_event():
    first_start, first_final, second_start, second_final = make_runs([1, 2])
    with FakeLineage() as server, make_emitter(server, repeat_interval=HOUR_SECONDS) as emitter:
        emitter.emit([*make_run(0), first_start])
        emitter.flush()
        server.fault = lambda call: GrpcFault("PERMISSION_DENIED")
        emitter.emit(second_start)
        emitter.flush()
        server.fault = None
        emitter.emit([first_final, second_final])
        emitter.flush()
    assert_delivered_once_in_order(server, make_runs([0, 1, 2]))


def test_rejected_run_does_not_suppress_later_runs():
    with FakeLineage(lambda call: GrpcFault("INVALID_ARGUMENT")) as server:
        with make_emitter(server, repeat_interval=HOUR_SECONDS) as emitter:
            emitter.emit(make_run(0))
            assert emitter.flush().rejected == 2
            server.fault = None
            emitter.emit(make_run(1))
        assert_delivered_once_in_order(server, make_run(1))


def test_run_is_not_skipped_when_its_column_links_are_due():
    events = [make_write_event(day, ["a"], columns={"x": "a.x"}, day=day) for day in range(10)]
    with FakeLineage() as server:
        report = deliver_events(events, server, column_links=True, repeat_interval=20 * 24 * HOUR_SECONDS)
    assert (report.sent, report.repeated, get_column_paths(server)) == (2, 8, [("x", "x")] * 2)


def test_summary_counts_repeated_events(tmp_path):
    sql = "INSERT `p.d.t` (id) SELECT id FROM `p.d.s` WHERE id > "
    jobs = [
        history.build_query_job(f"j{index}", f"{sql}{index}", "INSERT", ["p.d.s"], "p.d.t", start_offset_seconds=index)
        for index in range(5)
    ]
    with FakeLineage() as server:
        arguments = (
            "replay",
            history.write_jobs(tmp_path / "jobs.json", jobs),
            "--to=gcp",
            "--endpoint",
            server.endpoint,
        )
        assert "Events: 2 sent, 8 repeated." in run_cli(*arguments, "--repeat-interval", "1h").stderr
        result = run_cli(*arguments, env={"BQ_LINEAGE_REPEAT_INTERVAL": "1h"})
    assert (result.exit_code, len(server.calls)) == (0, 2)


@pytest.mark.parametrize("value", [-1, math.inf, math.nan])
def test_invalid_interval_raises(value):
    with pytest.raises(InvalidArgumentError, match="repeat_interval="):
        LineageEmitter("-", repeat_interval=value)
