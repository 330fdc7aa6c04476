"""The CLI and `track()` give each `BQ_LINEAGE_*` variable the same meaning."""

import logging

import click
import pytest
from openlineage.client import OpenLineageClient
from openlineage.client.event_v2 import Job, Run, RunEvent, RunState

from bq_lineage import track
from bq_lineage.cli import options
from bq_lineage.errors import InvalidArgumentError
from bq_lineage.integrations.airflow_transport import TRANSPORT_TYPE
from bq_lineage.runtime.options import resolve_settings
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events

VALID_VALUES = [
    ("TO", "a.jsonl  b.jsonl", "to", ("a.jsonl", "b.jsonl")),
    ("PROJECT", " acme-billing ", "project", "acme-billing"),
    ("LOCATION", "europe-west1", "location", "europe-west1"),
    ("ENDPOINT", "127.0.0.1:1 127.0.0.1:2", "endpoints", ("127.0.0.1:1", "127.0.0.1:2")),
    ("STATE", "state\n", "state", "state"),
    ("RATE", "0", "rate", 0),
    ("RATE", " ", "rate", None),
    ("TIMEOUT", "2m", "timeout", 120),
    ("BATCH", "50", "batch_size", 50),
    ("DRY_RUN", "true", "dry_run", True),
    *[("FINAL_ONLY", text, "final_only", True) for text in ("y", "T", "1", "yes", "On", " true ")],
    *[("FINAL_ONLY", text, "final_only", False) for text in ("n", "F", "0", "no", "off", "false", "")],
    ("COLUMN_LINKS", "true", "column_links", True),
    ("REPEAT_INTERVAL", "1d", "repeat_interval", 86_400),
    ("SQL", "omit", "sql", "omit"),
    ("TAG", "team:data team:a:b empty:", "tags", (("team", "data"), ("team", "a:b"), ("empty", ""))),
    ("ORIGIN", "COMPOSER", "origin", "COMPOSER"),
    ("RUN_ID_VERSION", "7", "run_id_version", 7),
    ("RUN_ID_VERSION", "", "run_id_version", 5),
    ("INCLUDE_READS", "false", "include_reads", False),
    ("STAGING_TABLE", "scratch.* tmp_*", "staging_tables", ("scratch.*", "tmp_*")),
]
INVALID_VALUES = [
    ("PROJECT", "acme billing"),
    ("LOCATION", "europe/west1"),
    ("RATE", "fast"),
    ("TIMEOUT", "-1"),
    ("BATCH", "1.5"),
    ("BATCH", "0"),
    ("DRY_RUN", "maybe"),
    ("FINAL_ONLY", "2"),
    ("COLUMN_LINKS", "2"),
    ("REPEAT_INTERVAL", "daily"),
    ("SQL", "none"),
    ("TAG", "foo"),
    ("TAG", ":foo"),
    ("RUN_ID_VERSION", "4"),
    ("INCLUDE_READS", "all"),
    ("STAGING_TABLE", "*"),
    ("STAGING_TABLE", "^tmp_.+$"),
]


@click.command()
@options.DELIVERY
@options.EVENTS
@options.INCLUDE_READS
@options.STAGING_TABLES
def command(**arguments):
    return arguments


@pytest.fixture
def events_path(tmp_path):
    return tmp_path / "events.jsonl"


def parse_cli_arguments():
    return command.main([], "bq-lineage", standalone_mode=False)


def test_every_shared_option_has_a_test_case():
    assert {option.envvar for option in command.params} == {f"BQ_LINEAGE_{case[0]}" for case in VALID_VALUES}


@pytest.mark.parametrize(("suffix", "text", "name", "expected"), VALID_VALUES)
def test_cli_and_integrations_parse_variable_identically(monkeypatch, suffix, text, name, expected):
    monkeypatch.setenv(f"BQ_LINEAGE_{suffix}", text)
    assert parse_cli_arguments()[name] == getattr(resolve_settings({}), name) == expected


@pytest.mark.parametrize(("suffix", "text"), INVALID_VALUES)
def test_cli_and_track_both_reject_invalid_variable(monkeypatch, caplog, events_path, suffix, text):
    monkeypatch.setenv(f"BQ_LINEAGE_{suffix}", text)
    with pytest.raises(click.UsageError):
        parse_cli_arguments()
    with track(to=events_path):
        pass
    assert f"This run is not tracked: BQ_LINEAGE_{suffix}" in caplog.text
    assert not events_path.exists()


def test_invalid_tag_is_not_quoted_in_error(monkeypatch):
    monkeypatch.setenv("BQ_LINEAGE_TAG", "token=hunter2")
    with pytest.raises(InvalidArgumentError, match="KEY:VALUE") as python_error:
        resolve_settings({})
    with pytest.raises(click.UsageError, match="KEY:VALUE") as cli_error:
        parse_cli_arguments()
    assert "hunter2" not in f"{python_error.value} {cli_error.value}"


def test_argument_overrides_variable(monkeypatch):
    monkeypatch.setenv("BQ_LINEAGE_DRY_RUN", "true")
    monkeypatch.setenv("BQ_LINEAGE_RATE", "invalid")
    settings = resolve_settings({"dry_run": False, "rate": 0})
    assert (settings.dry_run, settings.rate) == (False, 0)


def test_track_applies_event_variables(monkeypatch, events_path):
    for suffix, text in {"FINAL_ONLY": "y", "TAG": "team:data", "ORIGIN": "COMPOSER"}.items():
        monkeypatch.setenv(f"BQ_LINEAGE_{suffix}", text)
    with track(to=events_path, project="acme-billing", location="us"):
        pass
    (event,) = parse_events(events_path.read_text())
    assert event["eventType"] == "COMPLETE"
    assert [(tag["key"], tag["value"]) for tag in event["run"]["facets"]["tags"]["tags"]] == [("team", "data")]
    assert event["job"]["facets"]["gcp_lineage"]["origin"]["sourceType"] == "COMPOSER"


def test_track_sends_and_stores_nothing_in_dry_run(monkeypatch, caplog, tmp_path, events_path):
    monkeypatch.setenv("BQ_LINEAGE_DRY_RUN", "true")
    destinations = ["gcp://acme-billing/us", events_path]
    with (
        FakeLineage() as lineage,
        track(to=destinations, endpoints=[lineage.endpoint], state=tmp_path / "state") as run,
    ):
        run.writes("gs://acme-out/totals.csv")
    assert (lineage.calls, list(tmp_path.iterdir())) == ([], [])
    assert caplog.messages == ["Dry run: 2 lineage events were built and none was sent."]


def test_dry_run_on_cloud_run_requires_no_destination(monkeypatch, caplog, capsys):
    monkeypatch.setenv("BQ_LINEAGE_DRY_RUN", "true")
    monkeypatch.setenv("CLOUD_RUN_JOB", "nightly")
    with track():
        pass
    assert [record.levelno for record in caplog.records] == [logging.WARNING]
    assert capsys.readouterr().out == ""


def test_airflow_transport_sends_nothing_in_dry_run(monkeypatch, events_path):
    monkeypatch.setenv("BQ_LINEAGE_DRY_RUN", "true")
    client = OpenLineageClient(config={"transport": {"type": TRANSPORT_TYPE, "to": str(events_path)}})
    run = Run("01890000-0000-7000-8000-000000000000")
    client.emit(RunEvent(eventType=RunState.START, eventTime="2027-01-02T03:00:00Z", run=run, job=Job("airflow", "a")))
    assert not events_path.exists()
