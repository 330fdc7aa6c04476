import inspect
import itertools
import json
import logging
import socket
import threading

import grpc
import pytest
from google.auth.credentials import AnonymousCredentials

from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.errors import LineageError, MissingLocationError
from tests.delivery.sample import (
    assert_delivered_once_in_order,
    deliver_events,
    make_emitter,
    make_event,
    make_facet,
    make_run_events,
    make_table,
    wait_until,
)
from tests.fakes.dns import NO_DATA, NXDOMAIN, SERVFAIL, FakeDns
from tests.fakes.lineage import FakeLineage, FakeRedirect, GrpcFault
from tests.spec import validate_events


def fail_every_nth_call(interval, *faults):
    call_counter = itertools.count(1)
    fault_cycle = itertools.cycle(faults)
    return lambda call: next(fault_cycle) if next(call_counter) % interval == 0 else None


def serialize_events(events):
    return sorted(json.dumps(event, sort_keys=True) for event in events)


def deliver_until_first_error(events, **options):
    with make_emitter(**options) as emitter:
        emitter.emit(events)
        wait_until(lambda: emitter.report.remedies)
        return emitter.close(0)


def test_facets_arrive_unchanged_with_deterministic_request_ids(tmp_path):
    facets = {
        "json_types": make_facet(
            text="zoë 🙂", nothing=None, empty={}, none=[], yes=True, no=False, n=[0, 1, 1.5, -7, ""]
        )
    }
    events = make_run_events(3, job={"namespace": "tests", "name": "load", "facets": facets})
    with FakeLineage() as first_server, FakeLineage() as second_server:
        report = deliver_events(events, first_server)
        deliver_events(events, second_server, state=tmp_path)
    assert (report.built, report.sent, report.waiting, report.remedies) == (6, 6, 0, ())
    expected_events = [event | {"inputs": [], "outputs": []} for event in events[::2]] + events[1::2]
    assert serialize_events(validate_events(first_server.events)) == serialize_events(expected_events)
    assert {call.parent for call in first_server.calls} == {"projects/acme-dw/locations/us"}
    assert len({call.request_id for call in first_server.calls}) == 6
    assert {call.request_id for call in first_server.calls} == {call.request_id for call in second_server.calls}
    assert not any("authorization" in call.metadata for call in first_server.calls)


def test_redirect_falls_back_once_and_flaky_fallback_receives_all_events(caplog):
    codes = ("UNAVAILABLE", "INTERNAL", "ABORTED", "DEADLINE_EXCEEDED", "RESOURCE_EXHAUSTED")
    events = make_run_events(15)
    with FakeRedirect() as regional, FakeLineage(fail_every_nth_call(3, *map(GrpcFault, codes))) as server:
        report = deliver_events(events, regional, server)
        redirect_count = regional.request_count
        deliver_events(make_run_events(1, start=100, project="acme-other"), regional, server)
    assert (report.sent, report.waiting) == (30, 0)
    assert_delivered_once_in_order(server, events + make_run_events(1, start=100, project="acme-other"))
    assert {call.code for call in server.calls} == {"OK", *codes}
    assert regional.request_count == redirect_count > 0
    assert caplog.text.count("responds with a redirect") == 1


def test_unknown_host_name_falls_back_to_next_endpoint():
    with FakeDns(NXDOMAIN) as dns, FakeLineage() as server:
        endpoints = [dns.get_endpoint("lineage.{location}.test"), server.endpoint]
        deliver_events(make_run_events(3), endpoints=endpoints, credentials=AnonymousCredentials())
    assert dns.query_count
    assert_delivered_once_in_order(server, make_run_events(3))


@pytest.mark.parametrize("code", [SERVFAIL, NO_DATA])
def test_dns_server_failure_does_not_fall_back(code):
    with FakeDns(code) as dns, FakeLineage() as server:
        endpoints = [dns.get_endpoint("lineage.{location}.test"), server.endpoint]
        report = deliver_until_first_error(make_run_events(3), endpoints=endpoints, credentials=AnonymousCredentials())
    assert (server.calls, report.waiting, report.saved) == ([], 6, True)
    assert "DNS server returned" in report.remedies[0]


@pytest.mark.parametrize("status", [500, 503])
def test_http_server_error_is_retried_at_same_endpoint(status):
    with FakeRedirect(status) as regional, FakeLineage() as server, make_emitter(regional, server) as emitter:
        emitter.emit(make_run_events(1))
        wait_until(lambda: regional.request_count > 1)
        report = emitter.close(0)
    assert (server.calls, report.waiting, report.rejected) == ([], 2, 0)


def test_connection_refused_is_retried_at_same_endpoint():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    with FakeLineage() as fallback, make_emitter(endpoints=[f"http://127.0.0.1:{port}", fallback.endpoint]) as emitter:
        emitter.emit(make_run_events(3))
        wait_until(lambda: "Connection refused" in str(emitter.report.remedies))
        with FakeLineage(port=port) as regional:
            assert emitter.close().waiting == 0
    assert fallback.calls == []
    assert_delivered_once_in_order(regional, make_run_events(3))


def test_redirect_from_last_endpoint_keeps_events_in_outbox():
    with FakeRedirect(301) as redirect_server:
        report = deliver_events(make_run_events(2), redirect_server)
    assert (report.waiting, report.rejected) == (4, 0)
    assert "Check --location, --endpoint" in report.remedies[0]


@pytest.mark.parametrize(
    ("fault", "expected_fix"),
    [
        (
            GrpcFault("PERMISSION_DENIED", reasons=("OTHER", "SERVICE_DISABLED")),
            "gcloud services enable datalineage.googleapis.com --project=acme-off",
        ),
        (GrpcFault("FAILED_PRECONDITION", reasons=("SERVICE_DISABLED",)), "gcloud services enable"),
        (GrpcFault("PERMISSION_DENIED", reasons=("LINEAGE_INGESTION_DISABLED",)), "ingestion is disabled"),
        (GrpcFault("PERMISSION_DENIED"), "add-iam-policy-binding acme-off --member=user:YOUR_EMAIL --role=roles/datal"),
        (GrpcFault("UNAUTHENTICATED"), "gcloud auth application-default login"),
    ],
)
def test_setup_error_stops_only_that_project_and_keeps_events_in_outbox(fault, expected_fix):
    with FakeLineage(lambda call: fault if "acme-off" in call.parent else None) as server:
        report = deliver_events(make_run_events(50, project="acme-off") + make_run_events(2), server)
        assert (report.sent, report.waiting, report.recover) == (4, 100, "bq-lineage flush")
        assert len(report.remedies) == 1
        assert expected_fix in report.remedies[0]
        assert len(server.calls) < 50
        server.fault = None
        with LineageEmitter(rate=0) as flush_emitter:
            flush_emitter.resend()
        assert (flush_emitter.report.sent, flush_emitter.report.waiting) == (100, 0)
    assert_delivered_once_in_order(server, make_run_events(50, project="acme-off") + make_run_events(2))


def test_retry_waits_for_retry_info_delay():
    faults = iter([GrpcFault("RESOURCE_EXHAUSTED", retry_after_seconds=0.4)])
    with FakeLineage(lambda call: next(faults, None)) as server:
        deliver_events(make_event(1), server)
    first_call, second_call = server.calls
    assert second_call.time - first_call.time >= 0.4


def test_hanging_calls_do_not_block_other_runs():
    unblock_calls = threading.Event()

    def block_fail_events(call):
        if call.event["eventType"] == "FAIL":
            unblock_calls.wait(15)

    with FakeLineage(block_fail_events) as server, make_emitter(server) as emitter:
        for number in range(20):
            emitter.emit(make_event(number, "FAIL", validate=not number))
            emitter.flush(0)
            wait_until(lambda number=number: len(server.calls) > number)
        emitter.emit(make_run_events(2, start=20))
        wait_until(lambda: len(server.stored_calls) >= 4)
        assert sorted(event["eventType"] for event in server.events) == ["COMPLETE"] * 2 + ["START"] * 2
        unblock_calls.set()
    assert emitter.report.sent == 24


def inject_error_for_fail_event(call):
    return GrpcFault("INTERNAL") if call.event["eventType"] == "FAIL" else None


def test_persistently_failing_events_do_not_block_later_events():
    job = {"namespace": "n", "name": "j", "facets": {"note": make_facet(text="x" * 8000)}}
    failing_events = [make_event(number, "FAIL", job=job, validate=not number) for number in range(500)]
    with FakeLineage(inject_error_for_fail_event) as server, make_emitter(server, rate=None) as emitter:
        emitter.emit(failing_events + make_run_events(2, start=500))
        wait_until(lambda: emitter.report.sent == 4)
        assert emitter.close(0).waiting == 500


def test_new_events_are_sent_after_earlier_event_timed_out():
    with FakeLineage(inject_error_for_fail_event, latency=0.02) as server, make_emitter(server, timeout=1) as emitter:
        emitter.emit(make_event(0, "FAIL"))
        assert emitter.flush().waiting == 1
        emitter.emit(make_run_events(2, start=1))
        report = emitter.close()
    assert (report.sent, report.waiting) == (4, 1)


def test_token_server_dns_error_does_not_fall_back():
    error_message = (
        "Getting metadata from plugin failed with error: Failed to resolve ([Errno -2] Name or service not known)"
    )
    faults = iter([GrpcFault("UNAVAILABLE", error_message)])
    with FakeLineage(lambda call: next(faults, None)) as regional, FakeLineage() as fallback:
        deliver_events(make_run_events(1), regional, fallback)
    assert fallback.calls == []
    assert_delivered_once_in_order(regional, make_run_events(1))


def make_run_with_facets(**facets):
    return {
        "runId": make_event(1)["run"]["runId"],
        "facets": {name: make_facet(**fields) for name, fields in facets.items()},
    }


@pytest.mark.parametrize(
    ("fields", "to", "expected_parent"),
    [
        ({"run": make_run_with_facets(bq_lineage={"project": "ours", "location": "EU"})}, "gcp", "ours/locations/eu"),
        (
            {"run": make_run_with_facets(bq_lineage={"project": "ours", "location": "EU"})},
            "gcp://set/Asia/",
            "set/locations/asia",
        ),
        ({"run": make_run_with_facets(bq_lineage={"location": "evil.example/#"})}, "gcp", "acme-dw/locations/us"),
        ({"run": make_run_with_facets(externalQuery={"externalQueryId": "jobs.eu.j1"})}, "gcp", "acme-dw/locations/eu"),
        (
            {"run": make_run_with_facets(externalQuery={"externalQueryId": "jobs:EU.j1"}), "outputs": []},
            "gcp",
            "jobs/locations/eu",
        ),
        (
            {"run": make_run_with_facets(externalQuery={"externalQueryId": "j1"}), "outputs": []},
            "gcp",
            "default/locations/us",
        ),
        (
            {"outputs": [{"namespace": "gs://b", "name": "a.b.c"}, make_table("a.com:p.d.t")]},
            "gcp",
            "a.com:p/locations/us",
        ),
        ({"outputs": [make_table("dataset.table")]}, "GCP", "default/locations/us"),
    ],
)
def test_event_is_routed_to_expected_project_and_location(fields, to, expected_parent):
    with FakeLineage() as server:
        deliver_events(make_event(1, **fields), server, to=to, project="default")
    assert [call.parent for call in server.stored_calls] == [f"projects/{expected_parent}"]


def test_missing_location_raises():
    with pytest.raises(MissingLocationError, match="Set --location"):
        deliver_events(make_event(1), location=None, dry_run=True)


@pytest.mark.parametrize(
    ("options", "expected_message"),
    [
        ({"endpoints": ["lineage.test"]}, "gcloud auth application-default login"),
        ({"endpoints": ["lineage.test"], "credentials": {"type": "hunter2"}}, "Download it again"),
        ({"endpoints": ["https://ann:hunter2@lineage.test"]}, "with no user, path or query"),
        ({"location": "us/../eu", "dry_run": True}, "location='us/../eu': must be a location"),
        ({"rate": -1, "dry_run": True}, "rate=-1: must be a finite number, 0 or greater"),
    ],
)
def test_invalid_arguments_raise_in_constructor_without_secrets(options, expected_message):
    with pytest.raises(LineageError, match=expected_message) as error_info:
        make_emitter(**options)
    assert "hunter2" not in str(error_info.value)


def test_events_older_than_retention_are_sent_with_one_warning(caplog):
    with FakeLineage() as server, caplog.at_level(logging.WARNING):
        deliver_events(make_run_events(1), server)
        assert not caplog.records
        deliver_events(make_run_events(2, start=1, eventTime="2020-01-01T00:00:00Z"), server)
    assert len(server.events) == 6
    assert caplog.text.count("30-day retention period") == 1


def test_grpc_channel_accepts_private_registered_method_argument():
    """`ChannelPool` passes this argument, which is not part of gRPC's public API."""
    with FakeLineage() as server, grpc.insecure_channel(server.endpoint.removeprefix("http://")) as channel:
        assert "_registered_method" in inspect.signature(channel.unary_unary).parameters
