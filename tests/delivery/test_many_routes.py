import os
import threading
import time

import pytest

from bq_lineage.delivery.scheduling import journal_writer
from tests.delivery.sample import (
    assert_delivered_once_in_order,
    deliver_events,
    flush_outbox,
    list_state_files,
    make_emitter,
    make_event,
    make_facet,
    start_subprocess,
    wait_until,
)
from tests.fakes.lineage import FakeLineage, GrpcFault


def make_project_events(project_count, run_number=0, **fields):
    """Return a START and a COMPLETE for one run in each of `project_count` projects."""
    return [
        make_event(run_number, event_type, project=f"acme-{index}", validate=False, **fields)
        for index in range(project_count)
        for event_type in ("START", "COMPLETE")
    ]


def count_delivery_threads():
    return sum(thread.name.startswith("bq-lineage") for thread in threading.enumerate())


def count_open_files():
    return len(os.listdir("/dev/fd"))


@pytest.mark.parametrize("is_flush", [False, True])
def test_threads_and_file_descriptors_do_not_grow_with_project_count(tmp_path, is_flush):
    events = make_project_events(200)
    with FakeLineage() as server:
        if is_flush:
            server.fault = lambda call: GrpcFault("PERMISSION_DENIED")
            assert deliver_events(events, server, state=tmp_path).waiting == 400
            server.fault = None
        thread_count, file_count = count_delivery_threads(), count_open_files()
        with make_emitter(server, to=None if is_flush else "gcp", state=tmp_path) as emitter:
            emitter.resend() if is_flush else emitter.emit(events)
            assert emitter.flush().sent == 400
            assert count_delivery_threads() - thread_count <= 21
            assert count_open_files() - file_count <= 10
        wait_until(lambda: count_delivery_threads() <= thread_count)
        assert deliver_events(events, server, state=tmp_path).already_sent == 400
    assert_delivered_once_in_order(server, events)
    assert list_state_files(tmp_path, "outbox") == list(tmp_path.glob("journal/*")) == []


@pytest.mark.parametrize("max_journal_bytes", [2**25, 30_000])
def test_state_files_in_outage_do_not_grow_with_projects_times_writes(tmp_path, monkeypatch, max_journal_bytes):
    monkeypatch.setattr(journal_writer, "MAX_JOURNAL_BYTES", max_journal_bytes)
    rounds = [make_project_events(20, run_number) for run_number in range(10)]
    with FakeLineage(lambda call: GrpcFault()) as server:
        with make_emitter(server, state=tmp_path) as emitter:
            for events in rounds:
                emitter.emit(events * 2)
                assert emitter.flush(0).saved
            report = emitter.close(0)
        assert (report.waiting, report.saved, list(tmp_path.glob("journal/*"))) == (400, True, [])
        if max_journal_bytes == 2**25:
            assert len(list_state_files(tmp_path, "outbox")) <= 4 * 10 + 16 * 2
        server.fault = None
        assert flush_outbox(tmp_path).sent == 400
    assert_delivered_once_in_order(server, [event for events in rounds for event in events])


def test_events_are_delivered_once_when_outage_ends_after_checkpoints(tmp_path):
    job = {"namespace": "n", "name": "j", "facets": {"note": make_facet(text="x" * 100_000)}}
    rounds = [make_project_events(6, run_number, job=job) for run_number in range(14)]
    with FakeLineage(lambda call: GrpcFault("PERMISSION_DENIED")) as server:
        with make_emitter(server, state=tmp_path) as emitter:
            for events in [*rounds, rounds[-1]]:
                emitter.emit(events)
                emitter.flush()
            server.fault = None
            report = emitter.flush()
        assert (report.sent, report.already_sent, report.waiting) == (168, 12, 0)
    assert_delivered_once_in_order(server, [event for events in rounds for event in events])
    assert list_state_files(tmp_path, "outbox") == list(tmp_path.glob("journal/*")) == []


def leave_in_journal(events, server, state):
    """Emit `events` in a process that is killed without a flush, after the projects `acme-1*` have accepted theirs."""
    program = """
emitter.emit(events)
while not (emitter.report.saved and emitter.report.sent):
    time.sleep(0.01)
os.kill(os.getpid(), signal.SIGKILL)
"""
    server.fault = lambda call: None if "acme-1" in call.parent else GrpcFault()
    with start_subprocess(program, server, state, events):
        pass
    server.fault = None
    (journal_file,) = state.glob("journal/*")
    return journal_file


def test_flush_sends_journal_of_killed_process(tmp_path):
    events = make_project_events(20)
    with FakeLineage() as server:
        leave_in_journal(events, server, tmp_path)
        assert flush_outbox(tmp_path, dry_run=True).waiting >= 32
        report = flush_outbox(tmp_path)
    assert (report.waiting, report.remedies, list(tmp_path.glob("journal/*"))) == (0, (), [])
    assert_delivered_once_in_order(server, events)


def test_later_run_recovers_abandoned_journal_and_reports_corrupt_lines(tmp_path):
    events = make_project_events(9)
    with FakeLineage() as server:
        journal_file = leave_in_journal(events, server, tmp_path)
        journal_file.write_bytes(journal_file.read_bytes()[:-20])
        journal_file.rename(journal_file.with_name(f"{time.time_ns() - 7200 * 10**9}{journal_file.name[19:]}"))
        report = deliver_events(make_event(1, project="acme-7"), server, state=tmp_path)
        assert report.sent == 3
        assert "1 of its 10 events cannot be read" in report.remedies[0]
        flush_outbox(tmp_path)
    assert_delivered_once_in_order(server, [*events[:-1], make_event(1, project="acme-7")])


def test_unwritable_journal_does_not_stop_delivery(tmp_path):
    (tmp_path / "journal").touch()
    with FakeLineage() as server:
        assert deliver_events(make_project_events(9), server, state=tmp_path).sent == 18


def test_failing_projects_back_off_together_and_do_not_delay_healthy_project():
    failing_events = [event for run_number in range(10) for event in make_project_events(40, run_number)]
    with (
        FakeLineage(lambda call: None if "acme-dw" in call.parent else GrpcFault()) as server,
        make_emitter(server, timeout=1) as emitter,
    ):
        emitter.emit(failing_events)
        emitter.flush()
        call_count = len(server.calls)
        emitter.emit(make_event(1))
        wait_until(lambda: emitter.report.sent == 1)
        report = emitter.close(0)
    assert call_count < 40 * 20  # Alone, a project retries each of its 10 runs about five times a second.
    assert (report.waiting, report.remedies[20:]) == (800, ("20 more errors are not shown.",))
