"""A tracked program that gets SIGTERM, or forks."""

import json
import os
import signal
import subprocess
import sys
import textwrap

import pytest

from bq_lineage import track
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.fakes.storage import FakeStorage
from tests.fakes.warehouse import FakeWarehouse
from tests.integrations.reported import ReportedEvents
from tests.spec import parse_events

PRELUDE = """
import multiprocessing, os, signal, sys, time
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery
from bq_lineage import track

client = bigquery.Client("acme-billing", AnonymousCredentials())

def insert_rows(name):
    client.query_and_wait(f"INSERT `p.d.{name}` (id) SELECT id FROM `p.d.source`")

def send_sigterm():
    os.kill(os.getpid(), signal.SIGTERM)
"""


@pytest.fixture
def events_path(tmp_path):
    return tmp_path / "events.jsonl"


@pytest.fixture
def run_program(events_path):
    def run_code(code, **env):
        env = {**os.environ, **server.env, "BQ_LINEAGE_TO": str(events_path), **env}
        command = [sys.executable, "-c", PRELUDE + textwrap.dedent(code)]
        return subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)

    with FakeWarehouse() as server:
        yield run_code


def test_sigterm_aborts_open_runs_reports_jobs_and_terminates(run_program, events_path):
    result = run_program("""
        with track(client, job="outer"), track(job="inner") as run:
            run.reads("gs://acme-in/orders")
            insert_rows("a")
            send_sigterm()
            time.sleep(60)
    """)
    reported = ReportedEvents(events_path)
    assert (result.returncode, result.stderr) == (-signal.SIGTERM, "")
    assert [reported.get_final_event(name)["eventType"] for name in ("outer", "inner")] == ["ABORT", "ABORT"]
    assert (reported.edges, len(reported.get_final_event("inner")["inputs"])) == ({("p.d.source", "p.d.a")}, 1)


def test_exiting_user_handler_runs_and_run_ends_once(run_program, events_path):
    result = run_program("""
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(7))
        with track(client, job="nightly"):
            send_sigterm()
    """)
    assert (result.returncode, [event["eventType"] for event in ReportedEvents(events_path).final_events]) == (
        7,
        ["ABORT"],
    )


def test_jobs_after_user_handler_are_reported(run_program, events_path):
    result = run_program("""
        signal.signal(signal.SIGTERM, lambda *_: print("stopping"))
        with track(client, job="nightly") as run:
            send_sigterm()
            insert_rows("checkpoint")
            run.writes("gs://acme-out/checkpoint")
    """)
    events = parse_events(events_path.read_text())
    task_events = [(event["eventType"], len(event["outputs"])) for event in events if event["job"]["name"] == "nightly"]
    assert (result.returncode, result.stdout) == (0, "stopping\n")
    assert task_events == [("START", 0), ("ABORT", 0), ("ABORT", 1)]
    assert "p.d.checkpoint" in events_path.read_text()


def test_sigterm_during_outage_on_cloud_run_saves_events_to_bucket(run_program):
    with FakeLineage(lambda call: GrpcFault()) as lineage, FakeStorage() as storage:
        result = run_program(
            f"""
            with track(client, to="gcp", endpoints=["{lineage.endpoint}"], state="gs://acme-state/state"):
                insert_rows("a")
                send_sigterm()
            """,
            CLOUD_RUN_JOB="nightly",
            **storage.env,
        )
    entry = json.loads(result.stderr.splitlines()[-1])
    assert (result.returncode, entry["severity"]) == (-signal.SIGTERM, "WARNING")
    assert "4 lineage events are pending" in entry["message"]
    assert "bq-lineage flush --state gs://acme-state/state" in entry["message"]
    assert any("/outbox/" in str(name) for name in storage.objects)


def test_forked_worker_tracks_own_run_without_affecting_parent(run_program, events_path):
    result = run_program("""
        def run_worker(name):
            with track(bigquery.Client("acme-billing", AnonymousCredentials()), job=name):
                pass

        with track(client, job="nightly"):
            insert_rows("a")
            with multiprocessing.get_context("fork").Pool(2) as pool:  # leaving it sends SIGTERM to the workers
                pool.map(run_worker, ["worker"])
    """)
    reported = ReportedEvents(events_path)
    assert (result.returncode, [event["eventType"] for event in reported.final_events]) == (0, ["COMPLETE"] * 3)
    assert reported.get_parent_name(reported.get_final_event("worker")) == "nightly"


@pytest.mark.parametrize("handler", [signal.SIG_DFL, signal.SIG_IGN, lambda *_: None])
def test_previous_sigterm_handler_is_restored(events_path, handler):
    original = signal.signal(signal.SIGTERM, handler)
    try:
        with track(to=events_path), track(to=events_path):
            assert (signal.getsignal(signal.SIGTERM) is handler) == (handler is signal.SIG_IGN)
        assert signal.getsignal(signal.SIGTERM) is handler
    finally:
        signal.signal(signal.SIGTERM, original)
