"""Configured transports other than HTTP."""

import json
import sys
from pathlib import Path

import pytest
from openlineage.client.facet_v2 import sql_job
from openlineage.client.transport.transform.transform import EventTransformer

from bq_lineage import LineageEmitter
from bq_lineage.errors import LineageError
from tests.delivery.backends import (
    assert_received_once_in_order,
    dump_state_directory,
    fail_first_requests,
    flush_outbox,
    make_http_transport,
    send_events,
)
from tests.delivery.sample import make_event, make_facet, make_run_events
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse
from tests.fakes.kafka import FakeKafka
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events

NAMESPACE_TRANSFORMER_MODULE = "openlineage.client.transport.transform.transformers.job_namespace_replace_transformer"
SQL_FACET = make_facet(
    query="SELECT 1", _schemaURL="https://openlineage.io/spec/facets/1-1-0/SQLJobFacet.json#/$defs/SQLJobFacet"
)


@pytest.fixture(autouse=True)
def _temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def kafka(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", cluster := FakeKafka())
    return cluster


def make_kafka_config(topic="lineage", password="hunter2"):
    producer_config = {"bootstrap.servers": "localhost:9092", "sasl.password": password}
    return {"transport": {"type": "kafka", "topic": topic, "config": producer_config}}


def make_composite_config(*members, **settings):
    return {"transport": {"type": "composite", "transports": list(members), **settings}}


class Redactor(EventTransformer):
    def transform(self, event):
        if event.job.name == "job-3":
            raise ValueError("unsupported job")
        for value in (event.job.facets or {}).values():
            if isinstance(value, sql_job.SQLJobFacet):
                value.query = self.properties["text"]
        return None if event.job.name == "job-2" else event


def make_redacting_transport(transport):
    settings = {"transformer_class": f"{__name__}.Redactor", "transformer_properties": {"text": "redacted"}}
    return {"type": "transform", "transport": transport, **settings}


def test_console_writes_to_stdout_and_noop_discards_events(capsys):
    for transport_type in ("console", "noop"):
        with LineageEmitter(config={"transport": {"type": transport_type}}) as emitter:
            emitter.emit(make_event(1))
        assert not (emitter.uses_default_destination or emitter.has_remote_destination)
    assert parse_events(capsys.readouterr().out) == [make_event(1)]


def test_file_transport_writes_one_file_per_event_without_append():
    config = {"transport": {"type": "file", "log_file_path": "out"}}
    send_events(make_run_events(1), config=config, dry_run=True)
    for _ in range(2):
        send_events(make_run_events(1), config=config)
    assert [json.loads(path.read_text()) for path in sorted(Path().glob("out-*.json"))] == make_run_events(1) * 2
    with pytest.raises(LineageError, match="the file transport failed"):
        send_events(make_event(1), config={"transport": {"type": "file", "log_file_path": "no/such/out"}})


def test_gcplineage_uses_google_destination():
    config = {"transport": {"type": "gcplineage", "project_id": "acme-gov", "location": "europe-west2"}}
    with FakeLineage() as google:
        send_events(make_run_events(1), config=config, endpoints=[google.endpoint])
        assert (
            send_events(make_run_events(1), "gcp://acme-gov/europe-west2", endpoints=[google.endpoint]).already_sent
            == 2
        )
    assert [call.parent for call in google.calls] == ["projects/acme-gov/locations/europe-west2"] * 2


def test_kafka_receipts_are_per_topic_and_survive_password_change(kafka):
    assert send_events(make_run_events(3), config=make_kafka_config()).sent == 6
    assert send_events(make_run_events(3), config=make_kafka_config(password="rotated")).already_sent == 6
    assert_received_once_in_order(kafka, make_run_events(3))
    assert send_events(make_run_events(3), config=make_kafka_config("staging")).sent == 6


@pytest.mark.parametrize("failure", [{"is_down": True}, {"error": "hunter2 may not write to the topic"}])
def test_undelivered_kafka_events_stay_in_outbox_until_flush(kafka, failure, tmp_path):
    vars(kafka).update(failure)
    report = send_events(make_run_events(2), config=make_kafka_config(), timeout=0.3, state=tmp_path)
    assert (report.sent, report.waiting) == (0, 4)
    assert "hunter2" not in f"{report} {dump_state_directory(tmp_path)}"
    kafka.is_down = False
    kafka.error = None
    assert "OpenLineage config" in flush_outbox(state=tmp_path).remedies[0]
    assert flush_outbox(config=make_kafka_config(), state=tmp_path).sent == 4
    assert_received_once_in_order(kafka, make_run_events(2))


def test_missing_kafka_module_is_named_in_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "confluent_kafka", None)
    with pytest.raises(LineageError, match="confluent_kafka is not installed"):
        LineageEmitter(config=make_kafka_config())


def test_all_event_types_and_unknown_members_are_preserved_and_malformed_event_is_rejected(kafka):
    extended_event = make_event(1, extra={"a": 1})
    extended_event["job"]["facets"] = {
        "own": make_facet(**{"odd-name": [{"x": 1}]}),
        "sql": {**SQL_FACET, "more": 2, "_deleted": False},
    }
    common_members = {name: extended_event[name] for name in ("eventTime", "producer", "schemaURL")}
    events = [
        extended_event,
        {**common_members, "job": extended_event["job"]},
        {**common_members, "dataset": extended_event["inputs"][0]},
    ]
    report = send_events([*events, make_event(2, "DONE", validate=False)], config=make_kafka_config())
    assert (report.sent, report.rejected) == (3, 1)
    assert [record[2] for record in kafka.records] == events
    assert [record[1].partition(":")[0] for record in kafka.records] == ["run", "job", "dataset"]


def test_datadog_is_delegated_to_openlineage_python():
    with FakeBackend(authorization="Bearer abc") as backend:
        assert (
            send_events(
                make_run_events(2), config={"transport": {"type": "datadog", "apiKey": "abc", "site": backend.url}}
            ).sent
            == 4
        )
    assert_received_once_in_order(backend, make_run_events(2))


def test_flush_sends_only_to_composite_member_that_failed():
    with (
        FakeBackend(fault=fail_first_requests(1, FakeResponse(403))) as failing_backend,
        FakeBackend() as healthy_backend,
    ):
        config = make_composite_config(
            make_http_transport(failing_backend), make_http_transport(healthy_backend, type="async_http")
        )
        assert send_events(make_run_events(1), config=config).waiting == 2
        assert flush_outbox(config=config).sent == 2
    assert failing_backend.events == healthy_backend.events == make_run_events(1)


def test_two_accounts_at_one_backend_each_receive_every_event():
    with FakeBackend() as backend:
        backend.is_authorized = lambda authorization: True
        assert (
            send_events(
                make_run_events(1),
                config=make_composite_config(
                    make_http_transport(backend, token="a"), make_http_transport(backend, token="b")
                ),
            ).sent
            == 4
        )
    assert sorted(request.headers["Authorization"][-1] for request in backend.requests) == list("aabb")


def test_failover_sends_event_to_first_member_that_accepts_it():
    with FakeBackend(fault=fail_first_requests(1, FakeResponse(302))) as primary, FakeBackend() as fallback:
        config = make_composite_config(
            make_http_transport(fallback),
            make_http_transport(primary, priority=5),
            continue_on_success=False,
            sort_transports=True,
        )
        assert send_events(make_run_events(1), config=config).sent == 2
        assert fallback.events + primary.events == make_run_events(1)
        assert len(fallback.events) == 1
        primary.fault = fallback.fault = lambda request: FakeResponse(401)
        assert send_events(make_event(7), config=config).waiting == 1
        fallback.fault = None
        assert flush_outbox(config=config).sent == 1


def test_builtin_transformer_replaces_namespace_of_job_and_parent():
    child_event = make_event(1)
    parent = {"run": make_event(2)["run"], "job": make_event(2)["job"]}
    child_event["run"]["facets"] = {"parent": make_facet(**parent, root=parent)}
    settings = {
        "transformer_class": f"{NAMESPACE_TRANSFORMER_MODULE}.JobNamespaceReplaceTransformer",
        "transformer_properties": {"new_job_namespace": "prod"},
    }
    with FakeBackend() as backend:
        send_events(
            child_event,
            config={"transport": {"type": "transform", "transport": make_http_transport(backend), **settings}},
        )
    assert backend.events == [
        json.loads(json.dumps(child_event).replace('"namespace": "tests"', '"namespace": "prod"'))
    ]


def test_transformer_applies_to_events_for_google():
    sql_event = make_event(1)
    sql_event["job"]["facets"] = {"sql": SQL_FACET}
    with FakeLineage() as server:
        config = {"transport": make_redacting_transport({"type": "gcplineage", "location": "us"})}
        report = send_events([sql_event, make_event(2)], config=config, endpoints=[server.endpoint])
    assert (report.sent, [event["job"]["facets"]["sql"]["query"] for event in server.events]) == (2, ["redacted"])


def test_transformer_applies_only_to_its_member_and_is_never_bypassed(capsys):
    sql_event = make_event(1)
    sql_event["job"]["facets"] = {"sql": SQL_FACET}
    with FakeBackend() as direct_backend, FakeBackend() as redacted_backend:
        config = make_composite_config(
            make_http_transport(direct_backend),
            make_redacting_transport(make_http_transport(redacted_backend)),
            make_redacting_transport({"type": "console"}),
        )
        send_events([sql_event, make_event(2)], config=config)
        report = send_events(
            make_event(3),
            config={"transport": make_redacting_transport(make_http_transport(redacted_backend))},
            timeout=0.3,
        )
        assert "unsupported job" in report.remedies[0]
        assert flush_outbox().waiting == 1
    assert sql_event in direct_backend.events
    assert [event["job"]["facets"]["sql"] for event in redacted_backend.events] == [{**SQL_FACET, "query": "redacted"}]
    assert parse_events(capsys.readouterr().out) == redacted_backend.events
