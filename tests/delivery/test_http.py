"""Delivery with `--to URL`: endpoint selection, response handling, credentials and batches."""

import base64
import json
import logging
import shlex
import subprocess
import sys
import time
from email.utils import formatdate

import pytest

from bq_lineage import LineageEmitter
from bq_lineage.errors import LineageError
from tests.command import run_cli
from tests.delivery.backends import (
    assert_received_once_in_order,
    dump_state_directory,
    fail_first_requests,
    flush_outbox,
    make_http_transport,
    send_events,
)
from tests.delivery.sample import get_event_key, make_event, make_run_events
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse


@pytest.mark.parametrize(
    ("url_path", "endpoint_path"),
    [
        ("", "/api/v1/lineage"),
        ("/ \n", "/api/v1/lineage"),
        ("/api/v1", "/api/v1/lineage"),
        ("/api/v1/lineage", "/api/v1/lineage"),
        ("/api/v1/lineage/", "/api/v1/lineage"),
        ("/openapi/openlineage", "/openapi/openlineage/api/v1/lineage"),
        ("/data-obs/v1/lineage", "/data-obs/v1/lineage"),
        ("/lineage", "/lineage"),
        ("/lineage", "/lineage/api/v1/lineage"),
        ("/hooks/our events", "/hooks/our events"),
    ],
)
def test_base_url_and_full_endpoint_url_are_accepted(url_path, endpoint_path):
    with FakeBackend(endpoint_path) as backend:
        assert send_events(make_run_events(1), backend.url + url_path).sent == 2
    assert backend.events == make_run_events(1)
    assert len(backend.requests) <= 3


def test_receipts_are_shared_by_equivalent_urls_but_not_by_other_backends():
    with FakeBackend() as backend, FakeBackend() as other_backend:
        send_events(make_run_events(3), backend.url)
        rerun_report = send_events(make_run_events(3), [f"{backend.url.upper()}/api/v1/lineage", other_backend.url])
    assert (rerun_report.sent, rerun_report.already_sent) == (6, 6)
    assert_received_once_in_order(backend, make_run_events(3))
    assert_received_once_in_order(other_backend, make_run_events(3))


def test_accounts_at_one_endpoint_have_separate_receipts():
    with FakeBackend() as backend:
        backend.is_authorized = lambda authorization: True
        assert send_events(make_run_events(1), f"{backend.url}?tenant=staging&api_key=one").sent == 2
        assert send_events(make_run_events(1), f"{backend.url}?tenant=prod&api_key=one").sent == 2
        assert send_events(make_run_events(1), f"{backend.url}?tenant=prod&api_key=two").already_sent == 2
        assert (
            send_events(make_run_events(1), [backend.url.replace("://", f"://{user}:pw@") for user in "ab"]).sent == 4
        )


def test_requests_are_concurrent_and_reuse_connections():
    with FakeBackend(latency_seconds=0.05) as backend:
        send_events(events := make_run_events(120), backend.url)
    assert_received_once_in_order(backend, events)
    assert 10 < backend.max_concurrent_requests <= backend.connection_count <= 100


def test_config_limits_concurrent_requests():
    with FakeBackend(latency_seconds=0.02) as backend:
        send_events(
            make_run_events(6),
            config={"transport": make_http_transport(backend, type="async_http", max_concurrent_requests=2)},
        )
    assert (len(backend.events), backend.max_concurrent_requests, backend.connection_count) == (12, 2, 2)


@pytest.mark.parametrize("response", [*map(FakeResponse, (408, 429, 500, 502, 503, 504, 529)), "drop"], ids=str)
def test_transient_errors_are_retried(response):
    with FakeBackend(fault=fail_first_requests(2, response)) as backend:
        assert send_events(make_run_events(2), backend.url).sent == 4
    assert_received_once_in_order(backend, make_run_events(2))


@pytest.mark.parametrize("get_retry_after", [lambda: "1", lambda: formatdate(time.time() + 2, usegmt=True)])
def test_retry_after_is_honoured(get_retry_after):
    request_times = []

    def fail_first_request(request):
        request_times.append(time.monotonic())
        return len(request_times) == 1 and FakeResponse(503, headers={"Retry-After": get_retry_after()})

    with FakeBackend(fault=fail_first_request) as backend:
        assert send_events(make_event(1), backend.url).sent == 1
    assert request_times[1] - request_times[0] >= 1


def test_rejected_event_is_reported_with_reason_and_others_are_sent():
    invalid_event = make_event(9, validate=False, job={"namespace": "tests"})
    with FakeBackend() as backend:
        report = send_events([invalid_event, *make_run_events(2)], backend.url)
    assert (report.sent, report.rejected, report.waiting, len(backend.requests)) == (4, 1, 0, 5)
    assert "HTTP 422" in report.remedies[0]
    assert "invalid for this path" in report.remedies[0]


@pytest.mark.parametrize(
    ("response", "expected_message"),
    [
        (FakeResponse(302, headers={"Location": "/login?session=abcdef"}), "a redirect to /login. "),
        (FakeResponse(308, headers={"Location": "/api/v1/lineage"}), "Redirects are not followed"),
        (FakeResponse(200, b"\n<!DOCTYPE html><title>Sign in</title>", {"Content-Type": "text/html"}), "login page"),
        (FakeResponse(401), "credentials"),
        (FakeResponse(403), "credentials"),
        (FakeResponse(404), "Check the URL"),
        (FakeResponse(415), "HTTP 415"),
    ],
)
def test_setup_error_keeps_events_in_outbox_for_flush(response, expected_message):
    with FakeBackend(fault=lambda request: response) as backend:
        report = send_events(make_run_events(1), backend.url)
        assert (report.sent, report.rejected, report.waiting, len(backend.requests)) == (0, 0, 2, 1)
        assert expected_message in report.remedies[0]
        backend.fault = None
        assert run_cli(*shlex.split(report.recover)[1:]).exit_code == 0
    assert backend.events == make_run_events(1)


def test_plain_text_with_html_content_type_is_accepted():
    with FakeBackend(fault=lambda request: FakeResponse(200, b"OK", {"Content-Type": "text/html"})) as backend:
        assert send_events(make_event(1), backend.url).sent == 1


def test_unavailable_backend_does_not_block_others_and_is_flushed_later():
    with FakeBackend(fault=lambda request: "drop") as failing_backend, FakeBackend() as healthy_backend:
        report = send_events(make_run_events(2), [failing_backend.url, healthy_backend.url], timeout=1)
        assert (report.sent, report.waiting, report.saved) == (4, 4, True)
        failing_backend.fault = None
        assert flush_outbox().sent == 4
    assert_received_once_in_order(failing_backend, make_run_events(2))
    assert_received_once_in_order(healthy_backend, make_run_events(2))


def test_url_credentials_are_sent_but_never_logged_or_stored(tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    basic_credentials = base64.b64encode(b"ann:p@ss/hunter2").decode()
    echo_response = FakeResponse(403, {"message": f"hunter3 and p@ss/hunter2, or {basic_credentials}, may not"})
    with FakeBackend(authorization=f"Basic {basic_credentials}", fault=lambda request: echo_response) as backend:
        url = backend.url.replace("://", "://ann:p%40ss%2Fhunter2@") + "?api_key=hunter3"
        report = send_events(make_run_events(1), url, state=tmp_path)
        exposed_text = f"{report} {caplog.text} {dump_state_directory(tmp_path)}"
        backend.fault = None
        assert flush_outbox(state=tmp_path).waiting == 2
        assert flush_outbox(url, state=tmp_path).sent == 2
    assert backend.requests[-1].query == {"api_key": "hunter3"}
    assert "may not" in exposed_text
    assert "POST /api/v1/lineage" in exposed_text
    assert "hunter" not in exposed_text
    assert basic_credentials not in exposed_text
    assert "USER:PASSWORD@" in report.recover


def test_flush_command_works_for_custom_endpoint_path():
    with FakeBackend("/ingest", fault=lambda request: FakeResponse(401)) as backend:
        report = send_events(make_run_events(1), f"{backend.url}/ingest")
        backend.fault = None
        assert run_cli(*shlex.split(report.recover)[1:]).exit_code == 0
    assert backend.events == make_run_events(1)


@pytest.mark.parametrize(
    "url",
    [
        "http://",
        "http://ann:hunter2/x@localhost",
        "http://localhost:12/hunter2@localhost",
        "http://localhost:12#hunter2@localhost",
        "http://local host",
        "http://[::1",
        "http:/localhost",
        "localhost:5000",
        "ann:hunter2@localhost:5000/api/v1/lineage",
    ],
)
def test_malformed_url_is_rejected_without_quoting_it_or_creating_a_file(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LineageError, match="URL") as caught:
        LineageEmitter(url)
    assert "hunter2" not in str(caught.value)
    assert not list(tmp_path.iterdir())


def test_batches_preserve_event_order_within_run():
    with FakeBackend() as backend:
        assert send_events(make_run_events(60), backend.url, batch_size=25).sent == 120
    assert_received_once_in_order(backend, make_run_events(60))
    assert max(map(len, backend.batches)) == 25
    assert len(backend.requests) == len(backend.batches) < 40


def test_batch_endpoint_url_enables_batching():
    with FakeBackend() as backend:
        assert send_events(make_run_events(5), f"{backend.url}/api/v1/lineage/batch").sent == 10
    assert {request.path for request in backend.requests} == {backend.batch_path}


def test_only_retriable_events_of_partial_success_are_resent():
    events = [make_event(number) for number in range(5)]
    failure_entries = {
        "job-1": {"reason": "busy", "retriable": True},
        "job-3": {"reason": "invalid facet", "retriable": False},
    }
    with FakeBackend(reject_event=lambda event: failure_entries.pop(event["job"]["name"], None)) as backend:
        report = send_events(events, backend.url, batch_size=10)
    assert backend.batches == [events, [events[1]]]
    assert (report.sent, report.rejected) == (4, 1)
    assert "invalid facet" in report.remedies[0]


@pytest.mark.parametrize(
    "body",
    [
        {"status": "partial_success"},
        {"failed_events": [{"index": 7, "retriable": True}]},
        {"failed_events": 2},
        {"summary": {"failed": 1}},
        b'{"failed_events": [{"ind',
    ],
    ids=str,
)
def test_ambiguous_partial_success_retries_all_events(body):
    with FakeBackend(fault=fail_first_requests(1, FakeResponse(200, body))) as backend:
        send_events(events := [make_event(1), make_event(2)], backend.url, batch_size=10)
    assert_received_once_in_order(backend, events)


def test_invalid_event_or_oversized_body_does_not_reject_entire_batch():
    events = [make_event(number) for number in range(12)]
    invalid_event = make_event(99, validate=False, job={"namespace": "tests"})
    with FakeBackend(fault=lambda request: len(request.body) > 3000 and FakeResponse(413)) as backend:
        report = send_events([*events[:5], invalid_event, *events[5:]], backend.url, batch_size=20)
    assert (report.sent, report.rejected) == (12, 1)
    assert_received_once_in_order(backend, events)


@pytest.mark.parametrize("status", [400, 404])
def test_backend_without_batch_support_receives_every_event(status):
    with FakeBackend(fault=lambda request: request.body.startswith(b"[") and FakeResponse(status)) as backend:
        assert send_events(make_run_events(4), backend.url, batch_size=10).sent == 8
    assert_received_once_in_order(backend, make_run_events(4))


def test_batch_size_zero_is_rejected():
    with pytest.raises(LineageError, match="batch_size=0: must be from 1 to 10000"):
        LineageEmitter("http://localhost", batch_size=0)


def test_slow_response_times_out_and_is_retried():
    with FakeBackend(latency_seconds=0.5) as backend:
        report = send_events(
            make_event(1), config={"transport": make_http_transport(backend, timeout=0.05, retry={"total": 1})}
        )
    assert report.waiting == 1
    assert "timed out" in report.remedies[0]


def test_forked_process_uses_own_connections_and_openlineage_python_is_not_imported():
    script = """
import json, os, sys
from bq_lineage import LineageEmitter
events = json.load(sys.stdin)
with LineageEmitter(config={"transport": {"type": "http", "url": sys.argv[1]}, "tags": {"run": {"a": 1}}}) as emitter:
    emitter.emit(events[:2])
    emitter.flush()
    if os.fork() == 0:
        emitter.emit(events[2:4])
        os._exit(emitter.flush().waiting)
    emitter.emit(events[4:])
assert os.wait()[1] == 0 and "openlineage" not in sys.modules
"""
    with FakeBackend() as backend:
        subprocess.run(
            [sys.executable, "-c", script, backend.url], input=json.dumps(make_run_events(3)), text=True, check=True
        )
    assert sorted(map(get_event_key, backend.events)) == sorted(map(get_event_key, make_run_events(3)))
