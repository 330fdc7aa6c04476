"""The errors of a first call to the Data Lineage API, and the fix that each one suggests."""

import socket
from functools import partial

import grpc
import pytest
from google.api_core.exceptions import DeadlineExceeded
from google.auth.credentials import AnonymousCredentials
from google.cloud.datacatalog_lineage_v1.services.lineage.transports import LineageGrpcTransport

from bq_lineage.delivery.destinations.google import endpoints, errors
from bq_lineage.delivery.protocol import Route
from tests.command import run_cli
from tests.delivery.sample import assert_delivered_once_in_order, deliver_events, make_event, make_run_events
from tests.delivery.test_google import deliver_until_first_error
from tests.fakes.certificates import make_self_signed_pem
from tests.fakes.lineage import FakeLineage, GrpcFault

QUOTA_PROJECT = {"consumer": "projects/acme-quota"}


@pytest.mark.parametrize(
    ("fault", "expected_fix"),
    [
        (
            GrpcFault("PERMISSION_DENIED", reasons=("USER_PROJECT_DENIED",), metadata=QUOTA_PROJECT),
            "acme-quota --member=user:YOUR_EMAIL --role=roles/serviceusage.serviceUsageConsumer",
        ),
        (
            GrpcFault(
                "PERMISSION_DENIED", "The API requires a quota project, which is not set.", ("SERVICE_DISABLED",)
            ),
            "gcloud auth application-default set-quota-project acme-dw",
        ),
        (
            GrpcFault("PERMISSION_DENIED", reasons=("SECURITY_POLICY_VIOLATED",), metadata={"uid": "a-B_1"}),
            "VPC Service Controls denied the call (id a-B_1)",
        ),
        (GrpcFault("PERMISSION_DENIED", "Prohibited. vpcServiceControlsUniqueIdentifier: x"), "ingress rule"),
        (GrpcFault("PERMISSION_DENIED", reasons=("ACCESS_TOKEN_SCOPE_INSUFFICIENT",)), "--scopes=cloud-platform"),
        (GrpcFault("PERMISSION_DENIED", "Request had insufficient authentication scopes."), "--scopes=cloud-platform"),
        (GrpcFault("PERMISSION_DENIED", reasons=("BILLING_DISABLED",)), "gcloud billing projects link acme-dw"),
        (GrpcFault("FAILED_PRECONDITION", reasons=("BILLING_DISABLED",)), "gcloud billing projects link acme-dw"),
        (GrpcFault("PERMISSION_DENIED", reasons=("CONSUMER_INVALID",)), "acme-dw does not exist"),
        (GrpcFault("INVALID_ARGUMENT", reasons=("RESOURCE_PROJECT_INVALID",)), "Check --project"),
        (GrpcFault("FAILED_PRECONDITION", reasons=("LOCATION_POLICY_VIOLATED",)), "--to gcp://acme-dw/LOCATION"),
        (
            GrpcFault("PERMISSION_DENIED", reasons=("ENDPOINT_USAGE_RESTRICTION_VIOLATED",)),
            "--endpoint datalineage.us.rep.googleapis.com",
        ),
    ],
)
def test_denial_has_its_own_fix_and_keeps_events_in_outbox(fault, expected_fix):
    with FakeLineage(lambda call: fault) as server:
        report = deliver_events(make_run_events(1), server)
    assert (report.waiting, report.rejected) == (2, 0)
    assert expected_fix in report.remedies[0]
    assert "roles/datalineage" not in report.remedies[0]


def test_rejection_that_quotes_denial_text_does_not_suspend_project():
    fault = GrpcFault("INVALID_ARGUMENT", "Unrecognized input: p.d.SERVICE_DISABLED")
    with FakeLineage(lambda call: fault) as server:
        report = deliver_events(make_event(1), server)
    assert (report.waiting, report.rejected) == (0, 1)


def test_certificate_for_another_host_falls_back_to_next_endpoint(monkeypatch, caplog):
    pem = make_self_signed_pem("127.0.0.2")
    create_channel = partial(LineageGrpcTransport.create_channel, ssl_credentials=grpc.ssl_channel_credentials(pem))
    monkeypatch.setattr(LineageGrpcTransport, "create_channel", create_channel)
    with FakeLineage(tls_pem=pem) as regional, FakeLineage() as fallback:
        deliver_events(make_run_events(2), regional, fallback, credentials=AnonymousCredentials())
    assert regional.calls == []
    assert_delivered_once_in_order(fallback, make_run_events(2))
    assert caplog.text.count("has a certificate for another host name") == 1


def test_untrusted_certificate_is_reported_and_does_not_fall_back():
    with FakeLineage(tls_pem=make_self_signed_pem("127.0.0.1")) as regional, FakeLineage() as fallback:
        urls = [regional.endpoint, fallback.endpoint]
        report = deliver_until_first_error(make_run_events(1), endpoints=urls, credentials=AnonymousCredentials())
    assert (fallback.calls, report.waiting) == ([], 2)
    assert "CERTIFICATE_VERIFY_FAILED" in report.remedies[0]


def test_suggested_endpoint_delivers_events_that_connection_failure_left_in_outbox():
    with socket.socket() as unused_socket, FakeLineage() as fallback:
        unused_socket.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused_socket.getsockname()[1]}"
        urls = [f"http://{address}", fallback.endpoint]
        (error_message,) = deliver_until_first_error(make_run_events(2), endpoints=urls).remedies
        assert f"ipv4:{address}: Failed to connect to remote host" in error_message
        assert error_message.endswith(f"--endpoint {fallback.endpoint}")
        assert run_cli("flush", "--endpoint", fallback.endpoint).exit_code == 0
        assert deliver_events(make_run_events(2), endpoints=urls).already_sent == 4
    assert_delivered_once_in_order(fallback, make_run_events(2))


def test_timeout_at_regional_endpoint_suggests_global_endpoint():
    route = Route("gcp", endpoints.expand_templates(endpoints.DEFAULT_ENDPOINTS, "us"), "acme-dw", "us")
    failure = errors.classify_error(DeadlineExceeded("Deadline Exceeded"))
    message = errors.describe_failure(failure, route, route.urls[0], "user:YOUR_EMAIL")
    assert not failure.should_fall_back
    assert "Private Google Access" in message
    assert message.endswith("--endpoint datalineage.googleapis.com")
