import json
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from bq_lineage.errors import LineageError
from tests.delivery.sample import (
    assert_delivered_once_in_order,
    deliver_events,
    flush_outbox,
    get_event_key,
    list_state_files,
    make_emitter,
    make_event,
    make_facet,
    make_run_events,
    make_table,
    wait_until,
)
from tests.fakes.backend import FakeProxy
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.fakes.storage import FakeStorage

STATE_FIXTURE = Path(__file__).parents[2] / "fixtures" / "state"


@pytest.fixture
def server():
    with FakeLineage() as server:
        yield server


def deny_permission(call):
    return GrpcFault("PERMISSION_DENIED")


def leave_in_outbox(events, server, state, **options):
    server.fault = deny_permission
    report = deliver_events(events, server, state=state, **options)
    server.fault = None
    server.calls = []
    return report


def test_rerun_sends_nothing_and_receipts_are_per_destination(server, tmp_path):
    deliver_events(make_run_events(5), server, state=tmp_path)
    rerun_report = deliver_events(
        make_run_events(5, eventTime="2099-01-01T00:00:00Z", producer="urn:newer"), server, state=tmp_path
    )
    assert (rerun_report.sent, rerun_report.already_sent, len(server.calls), list_state_files(tmp_path, "outbox")) == (
        0,
        10,
        10,
        [],
    )
    with FakeLineage() as staging:
        assert deliver_events(make_run_events(5), staging, state=tmp_path).sent == 10
    assert deliver_events(make_run_events(5), server, state=tmp_path, location="eu").sent == 10


def test_changed_edges_resend_only_final_event(server):
    def make_event_pair(inputs, *columns):
        sources = [make_table("p.d.a") | {"field": column} for column in columns]
        outputs = [make_table("p.d.t", columnLineage=make_facet(fields={"x": {"inputFields": sources}}))]
        return [
            make_event(1, event_type, inputs=list(map(make_table, inputs)), outputs=outputs)
            for event_type in ("START", "COMPLETE")
        ]

    versions = [
        make_event_pair(["p.d.a"]),
        make_event_pair(["p.d.a", "p.d.b"]),
        make_event_pair(["p.d.a", "p.d.b"], "x", "y"),
        make_event_pair(["p.d.b", "p.d.a"], "y", "x"),
        make_event_pair(["p.d.a"]),  # The first version again, which must not replace the later one.
    ]
    counts = [
        (report.sent, report.updated, report.already_sent)
        for report in (deliver_events(version, server) for version in versions)
    ]
    assert counts == [(2, 0, 0), (0, 1, 1), (0, 1, 1), (0, 0, 2), (0, 0, 2)]
    assert len(server.events) == 4


def test_start_is_never_sent_after_final_event(server, tmp_path):
    leave_in_outbox([make_event(1, "START")], server, tmp_path)
    deliver_events([make_event(1), make_event(2), make_event(2, "START")], server, state=tmp_path)
    assert (
        flush_outbox(tmp_path).already_sent,
        deliver_events(make_event(1, "START"), server, state=tmp_path).already_sent,
    ) == (1, 1)
    assert_delivered_once_in_order(server, [make_event(1), make_event(2, "START"), make_event(2)])


def test_duplicates_are_sent_once_and_distinct_running_events_are_sent_in_order(server):
    progress_events = [
        make_event(1, event_type, eventTime=f"2099-01-01T00:00:0{second}Z")
        for event_type in ("RUNNING", "OTHER")
        for second in range(3)
    ]
    events = [make_event(1, "START"), *progress_events, make_event(1)]
    with make_emitter(server) as emitter:
        emitter.emit(events * 2)
        emitter.flush(0)
        emitter.emit(events)
    assert server.events[1:] == events[1:]
    assert (len(server.calls), emitter.report.sent, emitter.report.already_sent, emitter.report.waiting) == (
        8,
        8,
        16,
        0,
    )


def test_rejected_event_is_saved_with_masked_reason_and_does_not_block_others(server, tmp_path):
    fault = GrpcFault("INVALID_ARGUMENT", "Invalid value: 'ann@example.com'")
    server.fault = lambda call: fault if get_event_key(call.event) == get_event_key(make_event(0, "START")) else None
    report = deliver_events(make_run_events(3), server, state=tmp_path)
    assert (report.sent, report.rejected, report.waiting, list_state_files(tmp_path, "outbox")) == (5, 1, 0, [])
    (rejected_file,) = list_state_files(tmp_path, "rejected")
    record = json.loads(rejected_file.read_text().splitlines()[1])
    assert record["event"] == make_event(0, "START")
    assert record["reason"].startswith("INVALID_ARGUMENT")
    assert str(rejected_file.parent) in report.remedies[0]
    assert "ann@" not in record["reason"] + report.remedies[0]
    assert rejected_file.stat().st_mode & 0o777 == 0o600


def test_outbox_contains_only_undelivered_events_after_close(server, tmp_path):
    server.fault = lambda call: GrpcFault() if call.event["job"]["name"] == "job-0" else None
    with make_emitter(server, state=tmp_path / "my state") as emitter:
        emitter.emit(make_run_events(5))
        wait_until(lambda: emitter.report.sent == 8)
        report = emitter.close(0)
    assert (report.sent, report.waiting, report.recover) == (8, 2, f"bq-lineage flush --state '{tmp_path}/my state'")
    server.fault = None
    assert flush_outbox(tmp_path / "my state", dry_run=True).waiting == 2
    assert flush_outbox(tmp_path / "my state", to="gcp://other/us", endpoints=[server.endpoint]).sent == 0
    report = flush_outbox(tmp_path / "my state")
    assert (report.sent, report.already_sent, report.waiting) == (2, 0, 0)
    assert_delivered_once_in_order(server, make_run_events(5))


def test_later_run_adopts_only_abandoned_batches(server, tmp_path):
    leave_in_outbox(make_run_events(1), server, tmp_path)
    (old_batch,) = list_state_files(tmp_path, "outbox")
    leave_in_outbox(make_run_events(1, start=1), server, tmp_path)
    old_batch.rename(old_batch.with_name(f"{time.time_ns() - 7200 * 10**9}{old_batch.name[19:]}"))
    deliver_events(make_run_events(1, start=2), server, state=tmp_path)
    assert_delivered_once_in_order(server, make_run_events(1) + make_run_events(1, start=2))


def test_flush_does_not_send_credentials_to_endpoint_from_outbox(tmp_path):
    from google.auth.credentials import AnonymousCredentials

    options = {"endpoints": ["127.0.0.1:1"], "credentials": AnonymousCredentials(), "state": tmp_path, "timeout": 0}
    assert deliver_events(make_run_events(1), **options).recover.endswith("--endpoint 127.0.0.1:1")
    report = flush_outbox(tmp_path)
    assert report.waiting == 2
    assert report.remedies[0].endswith("run flush with: --endpoint 127.0.0.1:1")


@pytest.mark.parametrize("corrupt_data", [lambda data: data[:-20], lambda data: b"jab".join(data.rsplit(b"job", 1))])
def test_corrupt_batch_loses_only_corrupt_lines_and_is_reported(server, tmp_path, corrupt_data):
    leave_in_outbox(make_run_events(3), server, tmp_path)
    (batch,) = list_state_files(tmp_path, "outbox")
    batch.write_bytes(corrupt_data(batch.read_bytes()))
    report = flush_outbox(tmp_path)
    assert (report.sent, report.rejected, report.waiting, len(list_state_files(tmp_path, "damaged"))) == (5, 1, 0, 1)
    assert "1 of its 6 events cannot be read" in report.remedies[0]
    assert deliver_events(make_run_events(3), server, state=tmp_path).sent == 1
    assert_delivered_once_in_order(server, make_run_events(3))


def test_corruption_is_reported_when_file_name_has_wrong_event_count(server, tmp_path):
    leave_in_outbox(make_run_events(2), server, tmp_path)
    (batch,) = list_state_files(tmp_path, "outbox")
    batch.write_bytes(batch.read_bytes()[:-20])
    batch.rename(batch.with_name(batch.name.replace("-4.jsonl", "-1.jsonl")))
    report = flush_outbox(tmp_path)
    assert (report.sent, len(list_state_files(tmp_path, "damaged"))) == (3, 1)
    assert "truncated or corrupt" in report.remedies[0]


@pytest.mark.parametrize("end_offset", [0, 5, -16])
def test_truncated_receipt_file_only_causes_repeated_sends(server, tmp_path, end_offset):
    deliver_events(make_run_events(3), server, state=tmp_path)
    for file in list_state_files(tmp_path, "receipts"):
        file.write_bytes(file.read_bytes()[:end_offset])
    report = deliver_events(make_run_events(3), server, state=tmp_path)
    assert (report.sent, len(server.events)) == (6, 6)
    assert "No events are lost" in report.remedies[0]


def test_unwritable_state_does_not_stop_delivery_and_is_reported_as_unsaved(server, tmp_path):
    (tmp_path / "file").touch()
    report = leave_in_outbox(make_run_events(2), server, tmp_path / "file")
    assert (report.waiting, report.saved, report.recover) == (4, False, None)
    report = deliver_events(make_run_events(2), server, state=tmp_path / "file")
    assert_delivered_once_in_order(server, make_run_events(2))
    assert any("cannot write state files" in error_message for error_message in report.remedies)


def test_newer_state_format_raises_and_leaves_files_unchanged(server, tmp_path):
    leave_in_outbox(make_run_events(1), server, tmp_path)
    pending_files = list_state_files(tmp_path, "outbox")
    (tmp_path / "format.json").write_text('{"format": 2}')
    with pytest.raises(LineageError, match=r"format 2.* Upgrade bq-lineage"):
        flush_outbox(tmp_path)
    assert list_state_files(tmp_path, "outbox") == pending_files


def test_corrupt_format_version_in_file_header_is_ignored(server, tmp_path):
    deliver_events(make_run_events(1), server, state=tmp_path)
    leave_in_outbox(make_run_events(1, start=1), server, tmp_path)
    for file in list_state_files(tmp_path, "outbox") + list_state_files(tmp_path, "receipts"):
        file.write_bytes(file.read_bytes().replace(b'"format":1', b'"format":3'))
    assert flush_outbox(tmp_path).sent == 2
    assert deliver_events(make_run_events(3), server, state=tmp_path).sent == 2


def make_oversized(file):
    os.truncate(file, 2**30)  # A sparse file uses no disk space.


def replace_with_directory(file):
    file.unlink()
    file.mkdir()


@pytest.mark.parametrize(
    ("make_unreadable", "expected_cause"),
    [(make_oversized, "exceeds the 128 MiB limit"), (replace_with_directory, "cannot read state files")],
)
def test_unreadable_file_is_reported_and_does_not_block_other_files(server, tmp_path, make_unreadable, expected_cause):
    deliver_events(make_event(0), server, state=tmp_path)
    leave_in_outbox(make_run_events(1, start=1), server, tmp_path)
    unreadable_files = list_state_files(tmp_path, "receipts") + list_state_files(tmp_path, "outbox")
    deliver_events(make_run_events(1, start=2), server, state=tmp_path)
    leave_in_outbox(make_run_events(1, start=3), server, tmp_path)
    (tmp_path / "outbox" / "Thumbs.db").touch()
    for file in unreadable_files:
        make_unreadable(file)
    report = flush_outbox(tmp_path)
    assert (report.sent, report.waiting) == (2, 2)
    assert [
        error_message.partition(": ")[0] for error_message in report.remedies if expected_cause in error_message
    ] == list(map(str, unreadable_files))
    assert deliver_events(make_run_events(3, start=1), server, state=tmp_path).already_sent == 4
    for file in filter(Path.is_file, unreadable_files):
        file.unlink()


def test_files_moved_from_another_route_are_treated_as_corrupt(server, tmp_path):
    deliver_events(make_run_events(1), server, state=tmp_path, location="eu")
    leave_in_outbox(make_run_events(1, start=1), server, tmp_path, location="eu")
    foreign_files = list_state_files(tmp_path, "receipts") + list_state_files(tmp_path, "outbox")
    leave_in_outbox(make_run_events(1), server, tmp_path)
    (own_batch,) = set(list_state_files(tmp_path, "outbox")) - set(foreign_files)
    for file in foreign_files:
        os.renames(file, file.parents[1] / own_batch.parent.name / file.name)
    report = flush_outbox(tmp_path)
    assert (report.sent, report.already_sent, report.rejected) == (2, 0, 2)
    assert [get_event_key(call.event) for call in server.calls] == list(map(get_event_key, make_run_events(1)))


def test_emitter_skips_events_sent_by_concurrent_flush(server, tmp_path):
    server.fault = deny_permission
    with make_emitter(server, state=tmp_path) as emitter:
        emitter.emit(make_run_events(3))
        assert emitter.flush().waiting == 6
        server.fault = None
        assert flush_outbox(tmp_path).sent == 6
        report = emitter.flush()
    assert (report.sent, report.already_sent, report.waiting) == (0, 6, 0)
    assert_delivered_once_in_order(server, make_run_events(3))


def test_concurrent_emitters_share_state_directory(server, tmp_path):
    def run_task(number):
        with make_emitter(server, state=tmp_path) as emitter:
            for start in range(number * 15, number * 15 + 15):
                emitter.emit(make_run_events(1, start=start))
                assert emitter.flush().remedies == ()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(run_task, range(4)))
    assert deliver_events(make_run_events(60), server, state=tmp_path).already_sent == len(server.calls) == 120
    assert list_state_files(tmp_path, "outbox") == []


def test_only_bucket_state_is_reported_as_saved_on_cloud_run(server, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_RUN_JOB", "nightly")
    report = leave_in_outbox(make_run_events(2), server, tmp_path)
    assert (report.saved, report.recover) == (False, None)
    assert "--state gs://" in report.remedies[-1]
    with FakeStorage() as storage:
        for name, value in storage.env.items():
            monkeypatch.setenv(name, value)
        state = "gs://acme-state/lineage"
        assert leave_in_outbox(make_run_events(2), server, state).recover == f"bq-lineage flush --state {state}"
        assert flush_outbox(state).sent == 4
        assert deliver_events(make_run_events(2), server, state=state).already_sent == 4
        assert not [name for name in storage.objects if "/outbox/" in name]
        receipts = next(name for name in storage.objects if "/receipts/" in name)
        oversized_name = receipts.rpartition("-")[0] + f"-{0:032}.bin"
        storage.objects[oversized_name] = bytes(2**27 + 1)
        assert "exceeds the 128 MiB limit" in deliver_events(make_event(1), server, state=state).remedies[0]
        del storage.objects[oversized_name]
        storage.deny_access = True
        report = leave_in_outbox(make_run_events(1, start=9), server, state)
        assert not report.saved
        assert "--role=roles/storage.objectUser" in report.remedies[0]
    assert_delivered_once_in_order(server, make_run_events(2))


def test_state_from_first_release_is_readable(server, tmp_path, monkeypatch):
    """Never regenerate the fixture. In it, run 0 is accepted, run 1 is rejected and run 2 is pending.

    Its endpoint has a fixed port that may be in use, so a proxy forwards that endpoint to this test's server.
    """
    state = shutil.copytree(STATE_FIXTURE, tmp_path / "state")
    for file in list_state_files(state, "receipts"):  # Update the timestamps, or the receipts would expire.
        file.rename(file.with_name(f"{int(time.time())}{file.name[10:]}"))
    with FakeProxy(SimpleNamespace(url=server.endpoint), "ann:pass") as proxy:
        monkeypatch.setenv("grpc_proxy", proxy.url.replace("://", "://ann:pass@"))
        monkeypatch.setenv("no_grpc_proxy", "none.test")
        report = flush_outbox(state)
        assert (report.sent, report.remedies) == (2, ())
        assert (
            deliver_events(make_run_events(3), state=state, endpoints=[f"http://{proxy.tunnels[0]}"]).already_sent == 4
        )
    assert_delivered_once_in_order(server, make_run_events(2, start=1))
