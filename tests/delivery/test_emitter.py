import random
import signal
import threading
import time
import tracemalloc

import pytest

from bq_lineage.delivery.emitter import LineageEmitter
from tests.delivery.sample import (
    assert_delivered_once_in_order,
    deliver_events,
    make_emitter,
    make_event,
    make_facet,
    make_run_events,
    start_subprocess,
    wait_until,
)
from tests.fakes.lineage import FakeLineage, GrpcFault


def test_events_are_delivered_once_despite_errors_lost_responses_and_sigkill(tmp_path):
    rng = random.Random(1)
    with FakeLineage(lambda call: GrpcFault(store_event=rng.random() < 0.3) if rng.random() < 0.1 else None) as server:
        for stored_count in (30, 130):
            with start_subprocess("emitter.emit(get_run_events(100)); emitter.close()", server, tmp_path) as process:
                wait_until(lambda stored_count=stored_count: len(server.stored_calls) >= stored_count)
                process.kill()
        server.fault = None
        assert deliver_events(make_run_events(100), server, state=tmp_path).waiting == 0
    assert_delivered_once_in_order(server, make_run_events(100))


def test_sigterm_during_flush_saves_all_events(tmp_path):
    program = """
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
try:
    emitter.emit(get_run_events(50))
    emitter.flush()
finally:
    report = emitter.close(0)
    print(report.waiting, report.saved)
"""
    with FakeLineage(lambda call: GrpcFault()) as server:
        with start_subprocess(program, server, tmp_path) as process:
            wait_until(lambda: server.calls)
            process.send_signal(signal.SIGTERM)
            assert (process.stdout.read(), process.wait()) == ("100 True\n", 143)
        server.fault = None
        with LineageEmitter(state=tmp_path, rate=0) as flush_emitter:
            flush_emitter.resend()
    assert_delivered_once_in_order(server, make_run_events(50))


def test_parent_and_child_deliver_their_own_events_after_fork(tmp_path):
    program = """
emitter.emit(get_run_events(2)); emitter.flush()
emitter.emit(get_run_events(2, start=2)); emitter.flush(0)  # so that calls are in flight
if os.fork() == 0:
    signal.alarm(20)
    emitter.emit(get_run_events(3, start=4))
    os._exit(emitter.close().sent)
print(os.waitstatus_to_exitcode(os.wait()[1]), emitter.close().sent)
"""
    with FakeLineage(latency=0.1) as server, start_subprocess(program, server, tmp_path) as process:
        assert process.stdout.read() == "6 8\n"
    assert_delivered_once_in_order(server, make_run_events(7))


def test_full_disk_does_not_stop_delivery_and_unclosed_emitter_saves_at_exit(tmp_path):
    program = """
import resource
limit = resource.getrlimit(resource.RLIMIT_FSIZE)
resource.setrlimit(resource.RLIMIT_FSIZE, (20, limit[1]))
emitter.emit(get_run_events(5))
report = emitter.flush()
print(report.sent, report.remedies)
resource.setrlimit(resource.RLIMIT_FSIZE, limit)
emitter.emit(get_run_events(5, start=5))
"""
    with FakeLineage() as server:
        with start_subprocess(program, server, tmp_path) as process:
            output = process.stdout.read()
        assert output.startswith("10 ")
        assert "cannot write state files: File too large" in output
        with LineageEmitter(state=tmp_path, rate=0) as flush_emitter:
            flush_emitter.resend()
        assert deliver_events(make_run_events(10), server, state=tmp_path).already_sent == 20
    assert_delivered_once_in_order(server, make_run_events(10))
    assert not list(tmp_path.rglob(".part-*"))


def test_close_returns_while_calls_hang():
    unblock_calls = threading.Event()
    with FakeLineage(lambda call: unblock_calls.wait(30) and GrpcFault()) as server:
        emitter = make_emitter(server)
        emitter.emit(make_run_events(2))
        report = emitter.close(0.2)
        unblock_calls.set()
    assert (report.sent, report.waiting, report.saved) == (0, 4, True)


@pytest.mark.parametrize(("location", "task_quota"), [("us", 10), ("europe-west1", 20)])
def test_quota_is_per_project_and_divided_by_task_count(monkeypatch, location, task_quota):
    monkeypatch.setenv("CLOUD_RUN_TASK_COUNT", "100")
    with FakeLineage() as server, make_emitter(server, rate=None, location=location, timeout=5) as emitter:
        emitter.emit(make_run_events(30) + make_run_events(30, project="acme-other"))
        wait_until(lambda: emitter.report.sent >= 2 * task_quota)
        report = emitter.close(0.2)
    assert (len(server.calls), report.waiting, report.saved) == (2 * task_quota, 120 - 2 * task_quota, True)


def test_explicit_rate_spaces_calls_evenly():
    with FakeLineage() as server:
        start_time = time.monotonic()
        report = deliver_events(make_run_events(5), server, rate=2400, tasks=2)
    assert report.sent == 10
    assert all(call.time - start_time >= number * 0.05 for number, call in enumerate(server.calls))


def test_exhausted_quota_drops_no_events():
    with FakeLineage(quota=20, window=0.2) as server:
        report = deliver_events(make_run_events(25), server)
    assert (report.sent, report.rejected) == (50, 0)
    assert any(call.code == "RESOURCE_EXHAUSTED" for call in server.calls)
    assert {call.request_id for call in server.stored_calls} == {call.request_id for call in server.calls}


@pytest.mark.parametrize("is_cloud_run", [False, True])
def test_memory_is_bounded_while_project_is_suspended(tmp_path, monkeypatch, is_cloud_run):
    monkeypatch.setenv("CLOUD_RUN_JOB", "nightly" if is_cloud_run else "")
    job = {"namespace": "n", "name": "j", "facets": {"note": make_facet(text="x" * 2**19)}}
    with FakeLineage(lambda call: GrpcFault("PERMISSION_DENIED") if "acme-dw" in call.parent else None) as server:
        emitter = make_emitter(server, state=tmp_path)
        tracemalloc.start()
        emitter.emit(make_event(number, job=job, validate=False) for number in range(250))
        emitter.emit(make_run_events(1, project="acme-other"))
        report = emitter.close()
        peak_memory_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    disk_bytes = sum(file.stat().st_size for file in tmp_path.rglob("*.jsonl"))
    assert (report.sent, report.waiting, report.saved) == (2, 250, not is_cloud_run)
    assert peak_memory_bytes < 80 * 2**20
    assert disk_bytes < 70 * 2**20 if is_cloud_run else disk_bytes > 125 * 2**20
    for file in tmp_path.rglob("*.jsonl"):
        file.unlink()


def test_context_manager_logs_undelivered_events(caplog):
    with FakeLineage(lambda call: GrpcFault("UNAUTHENTICATED")) as server, make_emitter(server) as emitter:
        emitter.emit(make_run_events(1))
    assert "2 lineage events are pending in the outbox. Send them with: bq-lineage flush" in caplog.text
