"""Exchanging an API key for a short-lived token, as watsonx.data requires."""

import logging

import pytest

from bq_lineage import LineageEmitter
from tests.delivery.backends import (
    assert_received_once_in_order,
    dump_state_directory,
    flush_outbox,
    make_http_transport,
    send_events,
)
from tests.delivery.sample import make_run_events
from tests.fakes.backend import FakeIam, FakeWatsonx


@pytest.fixture
def watsonx():
    with FakeIam() as iam, FakeWatsonx(iam) as backend:
        yield backend


def make_config(watsonx, api_key=None):
    auth = {
        "type": "jwt",
        "apiKey": api_key or f"{watsonx.iam.api_key}\n",
        "tokenEndpoint": f"{watsonx.iam.url}/identity/token",
        "grantType": "urn:ibm:params:oauth:grant-type:apikey",
        "responseType": "cloud_iam",
    }
    return {"transport": make_http_transport(watsonx, endpoint="data-obs/v1/lineage", auth=auth)}


def test_token_is_renewed_before_expiry(watsonx):
    watsonx.iam.token_lifetime_seconds = 100
    assert send_events(make_run_events(1), config=make_config(watsonx)).sent == 2
    assert len({request.headers["Authorization"] for request in watsonx.requests}) == 2
    assert watsonx.unauthorized_count == 0


def test_revoked_token_is_replaced_once_for_all_threads(watsonx):
    with LineageEmitter(config=make_config(watsonx)) as emitter:
        emitter.emit(make_run_events(1))
        emitter.flush()
        watsonx.iam.tokens.clear()
        emitter.emit(make_run_events(10, start=1))
        assert emitter.close().sent == 22
    assert len(watsonx.iam.requests) == 2
    assert_received_once_in_order(watsonx, make_run_events(11))


def test_backend_that_rejects_new_tokens_stops_delivery(watsonx):
    watsonx.is_authorized = lambda authorization: False
    report = send_events(make_run_events(3), config=make_config(watsonx))
    assert report.waiting == 6
    assert "HTTP 401" in report.remedies[0]
    assert not any(token in str(report) for token in watsonx.iam.tokens)


def test_token_service_outage_is_retried(watsonx):
    watsonx.iam.outage_count = 1
    assert send_events(make_run_events(1), config=make_config(watsonx)).sent == 2


def test_invalid_api_key_is_tried_once_and_events_stay_in_outbox(watsonx, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    report = send_events(make_run_events(10), config=make_config(watsonx, "hunter2"), state=tmp_path)
    assert (report.waiting, len(watsonx.iam.requests), watsonx.requests) == (20, 1, [])
    assert "rejected the credentials with HTTP 400" in report.remedies[0]
    assert "hunter2" not in f"{report} {caplog.text} {dump_state_directory(tmp_path)}"
    assert flush_outbox(config=make_config(watsonx), state=tmp_path, batch_size=5).sent == 20
    assert_received_once_in_order(watsonx, make_run_events(10))
