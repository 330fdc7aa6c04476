"""The examples in docs/track.md, and the command in docs/datapipelab.md."""

import shlex

import google.auth
from google.auth.credentials import AnonymousCredentials

from tests.command import run_cli
from tests.fakes.lineage import FakeLineage
from tests.fakes.warehouse import FakeWarehouse
from tests.integrations.examples import ROOT, read_doc_examples
from tests.integrations.reported import ReportedEvents
from tests.spec import parse_events, validate_events

CLIENT_EXAMPLE, DECORATOR_EXAMPLE = read_doc_examples("track.md", "python")


def test_client_without_location_reports_to_location_of_its_jobs(monkeypatch, caplog):
    monkeypatch.setattr(google.auth, "default", lambda *args, **options: (AnonymousCredentials(), None))
    with FakeWarehouse(location="europe-west2") as bigquery, FakeLineage() as lineage:
        for name, value in {**bigquery.env, "BQ_LINEAGE_ENDPOINT": lineage.endpoint}.items():
            monkeypatch.setenv(name, value)
        exec(CLIENT_EXAMPLE, {})
    reported = ReportedEvents(validate_events(lineage.events))
    assert reported.edges == {("orders", "acme-data.raw.orders"), ("acme-data.raw.orders", "acme-data.mart.totals")}
    assert [reported.get_parent_name(job) for job in reported.job_events] == ["nightly"] * 2
    assert {call.parent for call in lineage.calls} == {"projects/acme-billing/locations/europe-west2"}
    assert not caplog.records


def test_decorator_example_declares_inputs_per_output(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(DECORATOR_EXAMPLE, {})
    assert ReportedEvents(tmp_path / "events.jsonl").edges == {
        ("acme-data.mart.totals", "totals.csv"),
        ("acme-data.crm.people", "people.csv"),
        ("shop.public.consent", "people.csv"),
    }


def test_datapipelab_command_example_reads_configuration(monkeypatch):
    monkeypatch.chdir(ROOT)
    result = run_cli(*shlex.split(*read_doc_examples("datapipelab.md", "bash"))[1:])
    assert result.exit_code == 0
    assert ReportedEvents(parse_events(result.stdout)).edges > {("sales.orders", "mart.net_orders")}
