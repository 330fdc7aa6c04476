"""TLS settings and proxies."""

import os
import ssl

import pytest

from bq_lineage import LineageEmitter
from bq_lineage.errors import LineageError
from tests.delivery.backends import make_http_transport, send_events
from tests.delivery.sample import make_event, make_run_events
from tests.fakes.backend import FakeBackend, FakeProxy
from tests.fakes.certificates import make_self_signed_pem


@pytest.fixture(autouse=True)
def _no_proxy_or_ca_variables(monkeypatch):
    for name in list(os.environ):
        if name.lower().endswith(("_proxy", "_ca_bundle")):
            monkeypatch.delenv(name)


@pytest.fixture
def pem_path(tmp_path):
    """The path of a PEM file with a self-signed certificate for 127.0.0.1 and its key."""
    (tmp_path / "tls.pem").write_bytes(make_self_signed_pem("127.0.0.1"))
    return str(tmp_path / "tls.pem")


@pytest.fixture
def https_backend(pem_path):
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(pem_path)
    with FakeBackend(tls_context=context) as backend:
        yield backend


def test_untrusted_certificate_stops_delivery(https_backend):
    report = send_events(make_run_events(1), https_backend.url)
    assert (report.waiting, https_backend.requests) == (2, [])
    assert "REQUESTS_CA_BUNDLE" in report.remedies[0]


def test_hostname_mismatch_stops_delivery(https_backend, pem_path, monkeypatch):
    monkeypatch.setenv("REQUESTS_CA_BUNDLE", pem_path)
    report = send_events(make_run_events(1), https_backend.url.replace("127.0.0.1", "localhost"))
    assert (report.waiting, https_backend.requests) == (2, [])
    assert "TLS failed" in report.remedies[0]


@pytest.mark.parametrize("variable", ["REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "SSL_CERT_FILE"])
def test_private_ca_is_read_from_environment(https_backend, pem_path, variable, monkeypatch):
    monkeypatch.setenv(variable, pem_path)
    assert send_events(make_run_events(1), https_backend.url).sent == 2


def test_verify_sets_ca_bundle_or_disables_verification(https_backend, pem_path, recwarn):
    for number, verify in enumerate([pem_path, False, "False"]):
        assert (
            send_events(
                make_event(number), config={"transport": make_http_transport(https_backend, verify=verify)}
            ).sent
            == 1
        )
    assert not [warning for warning in recwarn if "Unverified" in str(warning.message)]


def test_client_certificate_is_presented(https_backend, pem_path):
    https_backend.tls_context.verify_mode = ssl.CERT_REQUIRED
    https_backend.tls_context.load_verify_locations(pem_path)
    assert (
        send_events(
            make_event(1), config={"transport": make_http_transport(https_backend, verify=pem_path, retry={"total": 0})}
        ).waiting
        == 1
    )
    settings = {"caCertPath": pem_path, "clientCertPath": pem_path, "clientKeyPath": pem_path}
    assert (
        send_events(make_event(1), config={"transport": make_http_transport(https_backend, sslContext=settings)}).sent
        == 1
    )


def test_missing_ca_file_raises_at_construction(https_backend):
    with pytest.raises(LineageError, match=r"Cannot load CA bundle 'no-such\.pem'"):
        LineageEmitter(config={"transport": make_http_transport(https_backend, verify="no-such.pem")})


def test_proxy_is_used_unless_host_is_in_no_proxy(monkeypatch):
    with FakeBackend() as backend, FakeProxy(backend, "ann:hunter2") as proxy:
        monkeypatch.setenv("HTTP_PROXY", proxy.url.replace("://", "://ann:hunter2@"))
        assert send_events(make_event(1), backend.url).sent == 1
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        assert send_events(make_event(2), backend.url).sent == 1
    assert [request.parse_json() for request in proxy.requests] == [make_event(1)]


def test_https_is_tunnelled_through_proxy_and_verified(https_backend, pem_path, monkeypatch):
    with FakeProxy(https_backend, "ann:hunter2") as proxy:
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("://", "://ann:hunter3@"))
        report = send_events(make_event(1), https_backend.url)
        assert "the proxy returned HTTP 407" in report.remedies[0]
        assert "hunter" not in str(report)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url.replace("://", "://ann:hunter2@"))
        assert "TLS failed" in send_events(make_event(1), https_backend.url).remedies[0]
        monkeypatch.setenv("REQUESTS_CA_BUNDLE", pem_path)
        assert send_events(make_event(1), https_backend.url).sent == 1
    assert proxy.tunnels == [https_backend.url.removeprefix("https://")] * 2
