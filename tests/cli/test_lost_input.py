"""A job that cannot be listed or routed changes the exit code, and does not affect the other jobs."""

import json

import pytest

from bq_lineage import Tally, read_jobs
from tests.command import run_cli
from tests.fakes.backend import FakeBackend
from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.lineage import FakeLineage
from tests.history import HISTORY, PROJECT, START_TIME, to_jobs_view_row
from tests.sources.bigquery.test_exports import JOB_EVENT
from tests.spec import parse_events


class PartlyUnreachableBigQuery(FakeBigQuery):
    unreachable_location = "europe-west5"

    def handle_request(self, request):
        response = super().handle_request(request)
        if response.body.get("kind") == "bigquery#jobList":
            response.body["unreachable"] = [self.unreachable_location]
        return response


@pytest.fixture
def bigquery(monkeypatch):
    with PartlyUnreachableBigQuery() as server:
        server.add_jobs(*HISTORY)
        monkeypatch.setenv("BIGQUERY_EMULATOR_HOST", server.url)
        yield server


def test_unreachable_location_exits_75_and_other_jobs_are_reported(bigquery):
    result = run_cli("jobs", "--since", START_TIME.isoformat(), "--project", PROJECT)
    assert result.exit_code == 75
    assert result.stderr.count("location europe-west5") == 1
    assert len(parse_events(result.stdout)) > 10


@pytest.mark.parametrize(("location", "expected_locations"), [("europe-west5", set()), ("us", {"us"})])
def test_only_location_of_a_requested_script_must_be_reachable(bigquery, location, expected_locations):
    bigquery.unreachable_location = location
    tally = Tally()
    assert len(list(read_jobs(f"{PROJECT}:US.script_balances", tally=tally))) == 1
    assert tally.unreachable == expected_locations


def test_records_without_location_or_project_are_invalid_and_others_are_delivered():
    rows = [to_jobs_view_row(job) for job in HISTORY[1:4]]
    rows[1]["location"] = None
    event = {"eventTime": "2026-03-02T01:00:00Z", "run": {"runId": "1"}, "job": {"namespace": "n", "name": "other"}}
    located_event = event | {"run": {"runId": "2", "facets": {"bq_lineage": {"location": "us"}}}}
    with FakeLineage() as server:
        records = json.dumps([event, located_event, *rows])
        result = run_cli("replay", "-", "--to", "gcp", "--endpoint", server.endpoint, input=records)
    assert result.exit_code == 1
    assert f"job {PROJECT}:merge_ledger: Destination 'gcp' requires a location" in result.stderr
    assert result.stderr.count("an event of job other: ") == 2
    assert len({event["run"]["runId"] for event in server.events}) == 2


def test_job_event_is_sent_to_google_once_as_a_completed_run():
    with FakeLineage() as server:
        arguments = ("replay", "-", "--to", "gcp://acme/us", "--endpoint", server.endpoint)
        assert [run_cli(*arguments, input=json.dumps(JOB_EVENT)).exit_code for _ in range(2)] == [0, 0]
    [event] = server.events
    assert event["eventType"] == "COMPLETE"
    assert (event["inputs"], event["outputs"]) == (JOB_EVENT["inputs"], JOB_EVENT["outputs"])


def test_job_event_is_sent_to_a_backend_without_a_run():
    event = JOB_EVENT | {"job": {"namespace": "static", "name": "load", "facets": {}}}
    with FakeBackend() as backend:
        assert run_cli("replay", "-", "--to", backend.url, input=json.dumps(event)).exit_code == 0
    assert backend.events == [event]
