"""The run that `track()` reports for the tracked code itself."""

import asyncio
import json
import sys
import threading
from datetime import date
from pathlib import Path

import pytest
from google.cloud import bigquery
from openlineage.client.event_v2 import InputDataset
from openlineage.client.facet_v2 import processing_engine_run

from bq_lineage import track
from bq_lineage.model import Dataset
from tests.integrations.reported import ReportedEvents, get_error_message
from tests.spec import parse_events

SCHEDULER_RUN_ID = "0190a1b2-0000-7000-8000-000000000001"


@pytest.fixture
def events_path(tmp_path):
    return tmp_path / "events.jsonl"


def test_run_reports_declared_datasets_and_facets(events_path):
    with track(job="export", namespace="billing", to=events_path, tags={"team": "data"}) as run:
        run.reads("acme-data.mart.totals")
        run.writes("gs://acme-out/totals.csv")
        run.facet("acme_export", {"rows": 3}, day=date(2027, 1, 2))
        run.facet("processing_engine", processing_engine_run.ProcessingEngineRunFacet(version="2", name="pandas"))
    reported = ReportedEvents(events_path)
    (final_event,) = reported.final_events
    facets = final_event["run"]["facets"]
    assert (final_event["eventType"], final_event["job"]["namespace"], final_event["run"]["runId"]) == (
        "COMPLETE",
        "billing",
        run.run_id,
    )
    assert reported.edges == {("acme-data.mart.totals", "totals.csv")}
    assert (facets["acme_export"]["rows"], facets["acme_export"]["day"]) == (3, "2027-01-02")
    assert (facets["processing_engine"]["name"], facets["tags"]["tags"][0]["value"]) == ("pandas", "data")


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("`acme-data.raw.orders$20270101`", ("bigquery", "acme-data.raw.orders")),
        (" acme-data:raw.orders ", ("bigquery", "acme-data.raw.orders")),
        ("example.com:acme.raw.orders", ("bigquery", "example.com:acme.raw.orders")),
        ("raw.orders", ("bigquery", "acme-billing.raw.orders")),
        (bigquery.Table("acme-data.raw.orders"), ("bigquery", "acme-data.raw.orders")),
        (["gs://acme-in/orders/*.csv"], ("gs://acme-in", "orders")),
        ("postgres://app:hunter2@db:5432/shop.public.orders?password=x", ("postgres://db:5432", "shop.public.orders")),
        (Path("/data/orders"), ("file", "/data/orders")),
        ("orders.csv", ("file", str(Path("orders.csv").absolute()))),
        (Dataset("kafka://broker", "orders"), ("kafka://broker", "orders")),
        (InputDataset("custom", "orders"), ("custom", "orders")),
    ],
)
def test_dataset_argument_forms_are_parsed(events_path, argument, expected):
    with track(to=events_path, project="acme-billing") as run:
        run.reads(argument)
    assert [(item["namespace"], item["name"]) for item in ReportedEvents(events_path).final_events[0]["inputs"]] == [
        expected
    ]


@pytest.mark.parametrize(
    ("reads", "writes", "edges"),
    [
        ("ab", {"x": None}, {"ax", "bx"}),
        ("a", {"x": None, "y": None}, {"ax", "ay"}),
        ("", {"x": "a", "y": "bc"}, {"ax", "by", "cy"}),
        ("ab", {"x": None, "y": "c", "z": ""}, {"ax", "bx", "cy"}),
        ("ab", {"x": "a"}, {"ax"}),
        ("ab", {"x": None, "y": None}, set()),
    ],
)
def test_only_unambiguous_declared_edges_are_reported(events_path, caplog, reads, writes, edges):
    with track(to=events_path) as run:
        run.reads(Dataset("custom", name) for name in reads)
        for output, explicit_inputs in writes.items():
            run.writes(
                Dataset("custom", output),
                reads=None if explicit_inputs is None else [Dataset("custom", n) for n in explicit_inputs],
            )
    reported = ReportedEvents(events_path)
    assert {source + output for source, output in reported.edges} == edges
    assert {item["name"] for event in reported.final_events for item in event["inputs"] + event["outputs"]} >= {
        *reads,
        *writes,
    }
    assert ("reads=[" in caplog.text) == (not edges)


def test_exception_is_reraised_and_reported_with_values_masked(events_path):
    with pytest.raises(ValueError, match="4111"), track(to=events_path):
        int("card 4111111111111111 of ann@example.com")
    (final_event,) = ReportedEvents(events_path).final_events
    assert final_event["eventType"] == "FAIL"
    assert get_error_message(final_event).startswith("ValueError: invalid literal")
    assert "4111111111111111" not in events_path.read_text()
    assert "ann@" not in events_path.read_text()


@pytest.mark.parametrize(
    ("exception", "status"),
    [
        (SystemExit(0), "COMPLETE"),
        (SystemExit(3), "FAIL"),
        (KeyboardInterrupt(), "ABORT"),
        (asyncio.CancelledError(), "ABORT"),
    ],
)
def test_exception_type_determines_run_status(events_path, exception, status):
    with pytest.raises(type(exception)), track(to=events_path):
        raise exception
    assert [event["eventType"] for event in ReportedEvents(events_path).final_events] == [status]


def test_decorator_opens_one_run_per_call_until_body_finishes(events_path):
    def declare_output(name):
        track.current().writes(Dataset("custom", name))
        return name

    @track(job="plain", to=events_path)
    def run_function(name):
        """Kept."""
        return declare_output(name)

    @track(job="generator", to=events_path)
    def run_generator():
        yield declare_output("generator")

    @track(job="coroutine", to=events_path)
    async def run_coroutine(name):
        await asyncio.sleep(0)
        return declare_output(name)

    @track(job="stream", to=events_path)
    async def run_async_generator():
        yield declare_output("stream")

    async def run_async_functions():
        return [
            *await asyncio.gather(run_coroutine("coroutine 1"), run_coroutine("coroutine 2")),
            *[x async for x in run_async_generator()],
        ]

    results = [run_function("plain 1"), run_function("plain 2"), *run_generator(), *asyncio.run(run_async_functions())]
    final_events = ReportedEvents(events_path).final_events
    assert sorted(event["outputs"][0]["name"] for event in final_events) == sorted(results)
    assert all(event["outputs"][0]["name"].startswith(event["job"]["name"]) for event in final_events)
    assert not any("parent" in event["run"]["facets"] for event in final_events)
    assert run_function.__doc__ == "Kept."


def test_nested_runs_inherit_name_destination_and_root(events_path, monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", f"airflow/dag.task/{SCHEDULER_RUN_ID}")

    @track
    def step():
        with track(job="innermost", tags={"own": "yes"}):
            pass

    with track(job="nightly", to=events_path):
        thread = threading.Thread(target=step)
        thread.start()
        thread.join()
    reported = ReportedEvents(events_path)
    assert [reported.get_parent_name(reported.get_final_event(name)) for name in ("innermost", "nightly.step")] == [
        "nightly.step",
        "nightly",
    ]
    assert reported.get_final_event("nightly")["run"]["facets"]["parent"]["run"]["runId"] == SCHEDULER_RUN_ID
    assert {event["run"]["facets"]["parent"]["root"]["run"]["runId"] for event in reported.events} == {SCHEDULER_RUN_ID}


def test_cloud_run_supplies_job_name_and_each_attempt_is_a_new_run(events_path, monkeypatch):
    for name, value in {"JOB": "nightly", "EXECUTION": "nightly-x7k2p", "TASK_INDEX": "0"}.items():
        monkeypatch.setenv(f"CLOUD_RUN_{name}", value)
    monkeypatch.setenv("BQ_LINEAGE_TO", str(events_path))
    for attempt in "01":
        monkeypatch.setenv("CLOUD_RUN_TASK_ATTEMPT", attempt)
        with track():
            pass
    assert [event["job"]["name"] for event in ReportedEvents(events_path).final_events] == ["nightly", "nightly"]


def test_default_destination_is_stdout_except_on_cloud_run(monkeypatch, capsys, caplog):
    monkeypatch.setattr(sys, "argv", ["/opt/etl/load_orders.py"])
    monkeypatch.setattr(sys.modules["__main__"], "__spec__", None)
    with track():
        pass
    assert [event["job"]["name"] for event in parse_events(capsys.readouterr().out)] == ["load_orders"] * 2
    monkeypatch.setenv("CLOUD_RUN_JOB", "nightly")
    with track():
        pass
    assert capsys.readouterr().out == ""
    assert "BQ_LINEAGE_TO" in caplog.text


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"to": "ftp://files/events"}, "not a destination"),
        ({"to": "/dev/null/events.jsonl"}, "/dev/null/events.jsonl"),
        ({"sql": "none"}, "sql='none': must be one of"),
        ({"wait": "long"}, "wait='long': must be a number"),
        ({"destination": "gcp"}, "destination: unknown option"),
        ({"client": "acme-billing"}, "bigquery.Client"),
        ({"tags": 7}, "not tracked"),
    ],
)
def test_invalid_option_is_logged_and_tracked_code_still_runs(events_path, caplog, options, expected_message):
    with track(**{"to": events_path, **options}) as run:
        run.reads("gs://acme-in/orders")
    assert expected_message in caplog.text


def test_invalid_declaration_is_omitted_without_affecting_others(events_path, caplog):
    with track(to=events_path) as run:
        run.reads("orders", None, "gs://acme-in/orders")
        run.facet("bq_lineage", project="elsewhere")
        run.facet("huge", count=2**70)
    (final_event,) = ReportedEvents(events_path).final_events
    assert [item["name"] for item in final_event["inputs"]] == ["orders"]
    assert "elsewhere" not in json.dumps(final_event)
    assert len(caplog.records) == 4


def test_declarations_outside_a_run_are_ignored(capsys):
    track.current().writes("gs://acme-out/totals.csv")
    assert (track.current().run_id, capsys.readouterr().out) == (None, "")
