"""`flush --rejected`, and `flush` with a wrong `--state`."""

import os
import re
import shlex

import pytest

from tests.command import run_cli
from tests.delivery.backends import assert_received_once_in_order, send_events
from tests.delivery.sample import flush_outbox, list_state_files, make_facet, make_run_events
from tests.delivery.test_command import DATAFORM_ARGUMENTS
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse
from tests.fakes.storage import FakeStorage
from tests.spec import parse_events


@pytest.fixture
def backend():
    with FakeBackend(fault=lambda request: FakeResponse(400, {"message": 'bad ,"reason": here'})) as backend:
        yield backend


def test_printed_command_sends_rejected_events_once(backend, tmp_path):
    result = run_cli(*DATAFORM_ARGUMENTS, "--to", backend.url, "--to", "-", "--state", tmp_path)
    command = shlex.split(re.search(r"bq-lineage (flush --rejected.*)", result.stderr)[1])
    assert (result.exit_code, run_cli(*command).exit_code) == (1, 1)
    backend.fault = None
    assert (run_cli("flush", "--state", tmp_path).exit_code, backend.events) == (0, [])
    assert (run_cli(*command).exit_code, run_cli(*command).exit_code) == (0, 0)
    assert_received_once_in_order(backend, parse_events(result.stdout))
    assert list_state_files(tmp_path, "rejected") == list_state_files(tmp_path, "outbox") == []


def test_rejected_events_are_resent_unchanged_and_start_first(backend, tmp_path):
    events = make_run_events(2, job={"namespace": "n", "name": "j", "facets": {"note": make_facet(a=1, reason="x")}})
    send_events(events[1::2], backend.url, state=tmp_path)
    send_events(events[::2], backend.url, state=tmp_path)
    backend.fault = None
    assert flush_outbox(tmp_path, rejected=True, dry_run=True).waiting == 4
    assert flush_outbox(tmp_path, rejected=True, to="http://127.0.0.1:1").sent == 0
    report = flush_outbox(tmp_path, rejected=True)
    assert (report.sent, report.recover_rejected) == (4, None)
    assert_received_once_in_order(backend, events)
    assert all(event in events for event in backend.events)


def test_rejected_events_that_a_rerun_delivered_are_not_sent_again(backend, tmp_path):
    send_events(make_run_events(2), backend.url, state=tmp_path)
    backend.fault = None
    send_events(make_run_events(1), backend.url, state=tmp_path)
    report = flush_outbox(tmp_path, rejected=True)
    assert (report.sent, report.already_sent) == (2, 2)


def test_corrupt_file_of_rejected_events_is_reported_and_kept(backend, tmp_path):
    send_events(make_run_events(3)[1::2], backend.url, state=tmp_path)
    file = list_state_files(tmp_path, "rejected")[0]
    os.truncate(file, file.stat().st_size - 20)
    backend.fault = None
    report = flush_outbox(tmp_path, rejected=True)
    assert (report.sent, len(list_state_files(tmp_path, "damaged"))) == (2, 1)
    assert "truncated or corrupt" in report.remedies[0]


def test_only_bucket_state_keeps_rejected_events_on_cloud_run(backend, tmp_path, monkeypatch):
    monkeypatch.setenv("CLOUD_RUN_JOB", "nightly")
    assert send_events(make_run_events(1), backend.url, state=tmp_path).recover_rejected is None
    with FakeStorage() as storage:
        for name, value in storage.env.items():
            monkeypatch.setenv(name, value)
        state = "gs://acme-state/lineage"
        assert run_cli("flush", "--state", state).exit_code == 2
        report = send_events(make_run_events(1), backend.url, state=state)
        assert report.recover_rejected == f"bq-lineage flush --rejected --state {state}"
        backend.fault = None
        assert run_cli(*shlex.split(report.recover_rejected)[1:]).exit_code == 0
    assert backend.events == make_run_events(1)


@pytest.mark.parametrize(
    ("name", "expected_cause"),
    [("missing", "does not exist"), ("project", "is not a state directory"), ("project/notes.txt", "does not exist")],
)
def test_flush_fails_if_state_is_not_a_state_directory(tmp_path, name, expected_cause):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "notes.txt").touch()
    result = run_cli("flush", "--state", tmp_path / name)
    assert (result.exit_code, (tmp_path / "missing").exists()) == (2, False)
    assert expected_cause in result.stderr


def test_flush_succeeds_for_empty_directory_and_unused_default(tmp_path):
    assert (run_cli("flush", "--state", tmp_path).exit_code, run_cli("flush").exit_code) == (0, 0)
