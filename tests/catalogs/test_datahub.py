"""Send events to a loopback server that follows the rules in DataHub's source code."""

import json

import pytest

from bq_lineage import track
from bq_lineage.explore.graph.lineage import LineageGraph
from bq_lineage.model import Dataset
from tests.command import run_cli
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse
from tests.spec import parse_events
from tests.work import FIXTURES, SHOP_ARGUMENTS, build_declared_events, build_events, make_table

PARTLY_KNOWN_TABLES = [make_table("a", "SELECT *, 1 AS x FROM p.d.unknown"), make_table("b", "FROM p.d.a", ["a"])]


class FakeDataHub(FakeBackend):
    """Returns HTTP 500 with `error_body` for an unknown producer, an untyped field, and `outage_count` requests."""

    def __init__(self, orchestrator=None, error_body=b"", outage_count=0):
        super().__init__("/openapi/openlineage/api/v1/lineage", fault=self._check_event)
        self.orchestrator = orchestrator
        self._error_body = error_body
        self._outage_count = outage_count

    def _check_event(self, request):
        event = request.parse_json()
        facets = event["run"]["facets"]
        schemas = [dataset.get("facets", {}).get("schema", {}) for dataset in event["inputs"] + event["outputs"]]
        has_platform = self.orchestrator or ("processing_engine" in facets and "parent" not in facets)
        has_types = all("type" in field for schema in schemas for field in schema.get("fields", ()))
        is_available = len(self.requests) > self._outage_count
        return None if has_platform and has_types and is_available else FakeResponse(500, self._error_body)


@pytest.mark.parametrize("error_body", [b"", {"error": "java.lang.RuntimeException: Unable to determine orchestrator"}])
def test_unknown_producer_error_stops_delivery_and_names_setting(error_body):
    with FakeDataHub(error_body=error_body) as datahub:
        url = datahub.url + datahub.path
        result = run_cli("dataform", *SHOP_ARGUMENTS, "--to", url)
        assert result.exit_code == 75
        assert "datahub.openlineage.orchestrator" in result.stderr
        assert len(datahub.requests) <= 2 * 26
        datahub.orchestrator = "dataform"
        assert run_cli("flush", "--to", url).exit_code == 0
    assert len(datahub.events) == 52
    assert all(event["producer"].startswith("urn:bq-lineage:") for event in datahub.events)


def test_outage_is_retried():
    with FakeDataHub("dataform", outage_count=6) as datahub:
        assert run_cli("dataform", *SHOP_ARGUMENTS, "--to", datahub.url + datahub.path).exit_code == 0
    assert len(datahub.events) == 52


@pytest.mark.parametrize(
    ("command", "engine_name"),
    [
        (("dataform", *SHOP_ARGUMENTS), "Dataform"),
        (("dataform", FIXTURES / "execution.json"), "Dataform"),
        (("replay", FIXTURES / "jobs"), "BigQuery"),
        (("datapipelab", FIXTURES / "datapipelab/signups.json"), "datapipelab"),
    ],
)
def test_every_event_has_processing_engine(command, engine_name):
    events = parse_events(run_cli(*command, "--to", "-").stdout)
    assert {event["run"]["facets"]["processing_engine"]["name"] for event in events} == {engine_name}


def test_tracked_run_has_processing_engine(tmp_path):
    with track(to=tmp_path / "events.jsonl"):
        pass
    events = parse_events((tmp_path / "events.jsonl").read_text())
    assert [event["run"]["facets"]["processing_engine"]["name"] for event in events] == ["Python", "Python"]


def test_incomplete_column_list_is_in_no_schema_facet(tmp_path):
    events = build_declared_events(tmp_path, tables=PARTLY_KNOWN_TABLES)
    datasets = [dataset for event in events.values() for dataset in event["inputs"] + event["outputs"]]
    assert ["schema" in dataset.get("facets", {}) for dataset in datasets] == [False] * 4
    assert events["p.d.a"]["run"]["facets"]["bq_lineage"]["partialSchema"]["fields"] == [{"name": "x", "type": "INT64"}]


def test_lineage_graph_reads_incomplete_column_list(tmp_path):
    graph = LineageGraph(build_declared_events(tmp_path, tables=PARTLY_KNOWN_TABLES).values())
    schema = graph.tables[Dataset("bigquery", "p.d.a")].schema
    assert (schema.columns["x"].type, schema.is_complete) == ("INT64", False)


def test_event_of_earlier_release_is_upgraded_on_replay(tmp_path):
    expected_event = build_declared_events(tmp_path, tables=PARTLY_KNOWN_TABLES)["p.d.a"]
    stored_event = json.loads(json.dumps(expected_event))
    del stored_event["run"]["facets"]["processing_engine"]
    stored_event["outputs"][0].setdefault("facets", {})["schema"] = stored_event["run"]["facets"]["bq_lineage"].pop(
        "partialSchema"
    )
    [event] = build_events([stored_event])
    assert event["outputs"] == expected_event["outputs"]
    assert event["run"]["facets"]["bq_lineage"] == expected_event["run"]["facets"]["bq_lineage"]
    assert event["run"]["facets"]["processing_engine"]["name"] == "Dataform"
