"""Send events to the real Data.Rentgen in DATA_RENTGEN_ENV, and read what it stored from its API."""

import os

import pytest

from bq_lineage import track
from tests import history
from tests.catalogs.data_rentgen import FIRST_PARTITION_TIME, run_data_rentgen
from tests.command import run_cli
from tests.fakes.warehouse import FakeWarehouse
from tests.spec import parse_events
from tests.work import FIXTURES, NOON, SHOP_ARGUMENTS

INSTALLATION_DIRECTORY = os.environ.get("DATA_RENTGEN_ENV")
pytestmark = pytest.mark.skipif(
    not INSTALLATION_DIRECTORY, reason="DATA_RENTGEN_ENV is not set. Create it with .ci/data-rentgen"
)

EVENT_TIME_ARGUMENTS = ("--event-time", NOON.isoformat())
DATAFORM_COMMAND = ("dataform", *SHOP_ARGUMENTS, "--schemas", FIXTURES / "schemas.json", *EVENT_TIME_ARGUMENTS)
DIRECT_TYPES = ("IDENTITY", "TRANSFORMATION", "AGGREGATION")
STATUS_BY_EVENT_TYPE = {"COMPLETE": "SUCCEEDED", "FAIL": "FAILED", "ABORT": "KILLED"}


@pytest.fixture(scope="module")
def catalog():
    with run_data_rentgen(INSTALLATION_DIRECTORY) as catalog:
        yield catalog


@pytest.fixture(autouse=True)
def _openlineage_variables(_isolated_environment, catalog, monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_URL", catalog.ingest_url)
    monkeypatch.setenv("OPENLINEAGE_ENDPOINT", "v1/openlineage")
    monkeypatch.setenv("OPENLINEAGE_API_KEY", catalog.personal_token)


def send_and_read_events(*command):
    """Send the events of `command` to the catalog, and return its final events."""
    result = run_cli(*command, "--run-id-version", 7)
    assert result.exit_code == 0, result.stderr
    return parse_events(run_cli(*command, "--run-id-version", 7, "--final-only", "--to", "-").stdout)


def fetch_finished_runs(catalog, run_ids):
    """Return the runs with `run_ids` by id, once the consumer has stored their final events."""
    runs = {}

    def have_all_finished():
        runs.update((run["id"], run) for run in catalog.list_items("runs", since=FIRST_PARTITION_TIME))
        return all(runs.get(run_id, {}).get("ended_at") for run_id in run_ids)

    catalog.wait_until(have_all_finished)
    return runs


def fetch_lineage(catalog, run_id):
    """Return the input names, the output names and the direct column edges that the catalog has for `run_id`."""
    lineage = catalog.fetch_run_lineage(run_id)
    names = {dataset_id: dataset["name"] for dataset_id, dataset in lineage["nodes"]["datasets"].items()}
    relations = lineage["relations"]
    return (
        {names[edge["from"]["id"]] for edge in relations["inputs"] if edge["to"]["id"] == run_id},
        {names[edge["to"]["id"]] for edge in relations["outputs"] if edge["from"]["id"] == run_id},
        {
            (names[edge["from"]["id"]], source["field"], names[edge["to"]["id"]], column)
            for edge in relations["direct_column_lineage"]
            for column, sources in edge["fields"].items()
            for source in sources
            if source["types"][0].startswith(DIRECT_TYPES)
        },
    )


def get_direct_column_edges(event):
    return {
        (source["name"], source["field"], output["name"], column)
        for output in event["outputs"]
        for column, field in output.get("facets", {}).get("columnLineage", {}).get("fields", {}).items()
        for source in field["inputFields"]
        if any(transformation["type"] == "DIRECT" for transformation in source["transformations"])
    }


def assert_stored_as_sent(catalog, events):
    """Assert that the catalog has the runs of `events`, and return all table edges and column edges that it has."""
    runs = fetch_finished_runs(catalog, [event["run"]["runId"] for event in events])
    job_names = {job["id"]: job["name"] for job in catalog.list_items("jobs")}
    table_edges, column_edges = set(), set()
    for event in events:
        run = runs[event["run"]["runId"]]
        assert job_names[run["job_id"]] == event["job"]["name"]
        assert run["status"] == STATUS_BY_EVENT_TYPE[event["eventType"]]
        assert run["parent_run_id"] == event["run"]["facets"].get("parent", {}).get("run", {}).get("runId")
        inputs, outputs, run_column_edges = fetch_lineage(catalog, run["id"])
        assert inputs == {dataset["name"] for dataset in event["inputs"]}
        assert outputs == {dataset["name"] for dataset in event["outputs"]}
        assert run_column_edges >= get_direct_column_edges(event)
        table_edges |= {(source, output) for source in inputs for output in outputs}
        column_edges |= run_column_edges
    assert column_edges == set().union(*map(get_direct_column_edges, events))
    return table_edges, column_edges


def test_uuid5_run_ids_are_rejected_with_server_reason_and_option():
    result = run_cli(*DATAFORM_COMMAND)
    assert result.exit_code == 1
    assert "run.runId: UUID version 7 expected" in result.stderr
    assert "--run-id-version 7" in result.stderr


def test_dataform_run_is_stored(catalog):
    events = send_and_read_events(*DATAFORM_COMMAND)
    table_edges, column_edges = assert_stored_as_sent(catalog, events)
    staged_orders = "acme-analytics.shop_staging.stg_orders"
    assert (history.ORDERS, staged_orders) in table_edges
    assert (history.ORDERS, "customer_id", staged_orders, "customer_id") in column_edges
    assert {event["eventType"] for event in events} == {"COMPLETE", "FAIL"}


def test_job_history_is_stored(catalog):
    events = send_and_read_events("replay", FIXTURES / "jobs")
    table_edges, column_edges = assert_stored_as_sent(catalog, events)
    assert table_edges >= history.EDGES - history.FILE_EDGES
    assert (history.LEDGER, "amount", history.BALANCES, "total") in column_edges


def test_tracked_run_is_parent_of_its_job(catalog):
    with FakeWarehouse() as warehouse:
        client = warehouse.create_client()
        with track(client, job="nightly", run_id_version=7) as run:
            client.query("INSERT `acme-data.mart.totals` (id) SELECT id FROM `acme-data.raw.orders`").result()
    assert fetch_finished_runs(catalog, [run.run_id])[run.run_id]["status"] == "SUCCEEDED"
    parameters = {"since": FIRST_PARTITION_TIME, "parent_run_id": run.run_id}
    catalog.wait_until(lambda: any(child["ended_at"] for child in catalog.list_items("runs", **parameters)))
    [child_run] = catalog.list_items("runs", **parameters)
    assert fetch_lineage(catalog, child_run["id"])[2] == {("acme-data.raw.orders", "id", "acme-data.mart.totals", "id")}
