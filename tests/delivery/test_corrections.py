"""A rerun with a corrected `--project` or tenant tag is not hidden by receipts."""

import pytest

from bq_lineage.delivery.message import build_message
from tests.command import run_cli
from tests.delivery.backends import send_events
from tests.delivery.test_command import DATAFORM_ARGUMENTS
from tests.fakes.backend import FakeBackend
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events

ARGUMENTS_WITHOUT_PROJECT = DATAFORM_ARGUMENTS[:-2]


def has_external_query(event):
    return "externalQuery" in event["run"]["facets"]


@pytest.mark.parametrize("server_type", [FakeBackend, FakeLineage])
def test_passing_project_sends_completed_events_as_updates(server_type):
    with server_type() as server:
        options = ("--to", server.url) if server_type is FakeBackend else ("--to", "gcp", "--endpoint", server.endpoint)
        assert "Pass --project" in run_cli(*ARGUMENTS_WITHOUT_PROJECT, *options).stderr
        first_count = len(server.events)
        result = run_cli(*DATAFORM_ARGUMENTS, *options, "--to", "-")
        completed_count = sum(map(has_external_query, parse_events(result.stdout)))
        assert f"{completed_count} updated" in result.stderr
        for arguments in (DATAFORM_ARGUMENTS, ARGUMENTS_WITHOUT_PROJECT):
            assert "Events: 0 sent" in run_cli(*arguments, *options).stderr
    assert list(map(has_external_query, server.events[first_count:])) == [True] * completed_count != []


def test_incomplete_event_is_not_sent_after_complete_event():
    complete_events = parse_events(run_cli(*DATAFORM_ARGUMENTS).stdout)
    with FakeBackend() as backend:
        send_events(complete_events, backend.url)
        report = send_events(parse_events(run_cli(*ARGUMENTS_WITHOUT_PROJECT).stdout), backend.url)
    assert (report.already_sent, len(backend.events)) == (len(complete_events), len(complete_events))


def test_complete_events_keep_identity_that_ignores_run_facets():
    for event in parse_events(run_cli(*DATAFORM_ARGUMENTS).stdout):
        assert build_message(event, b"") == build_message({**event, "run": {"runId": event["run"]["runId"]}}, b"")


def test_run_is_sent_once_to_each_tenant():
    received_counts = []
    with FakeBackend() as backend:
        for tag in ("ibm_project_id:a", "ibm_project_id:b", "ibm_space_id:a", "ibm_project_id:b", "team:data"):
            run_cli(*DATAFORM_ARGUMENTS, "--to", backend.url, "--tag", tag)
            received_counts.append(len(backend.events))
    assert received_counts == [received_counts[0] * factor for factor in (1, 2, 3, 3, 3)]


def test_receipts_without_tenant_apply_to_every_tenant():
    with FakeBackend() as backend:
        run_cli(*DATAFORM_ARGUMENTS, "--to", backend.url)
        result = run_cli(*DATAFORM_ARGUMENTS, "--to", backend.url, "--tag", "ibm_project_id:a")
    assert "Events: 0 sent" in result.stderr
