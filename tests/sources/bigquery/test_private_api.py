"""These tests fail if a release of google-cloud-bigquery changes a private member that the package uses."""

import pytest
from google.auth.credentials import AnonymousCredentials

from bq_lineage.sources.bigquery import private_api
from tests.fakes.warehouse import FakeWarehouse


@pytest.fixture
def client():
    with FakeWarehouse() as server:
        yield server.create_client()


def test_client_exposes_its_credentials(client):
    assert isinstance(private_api.get_client_credentials(client), AnonymousCredentials)


def test_job_resource_includes_status_and_statistics(client):
    assert private_api.get_resource(client.query("SELECT 1")).keys() >= {"jobReference", "status", "statistics"}


def test_requests_pass_through_the_connection_as_keyword_arguments(client, monkeypatch):
    connection = private_api.get_connection(client)
    send_request = getattr(connection, private_api.REQUEST_METHOD_NAME)
    requests = []

    def record_request(**request):
        requests.append(request)
        return send_request(**request)

    monkeypatch.setattr(connection, private_api.REQUEST_METHOD_NAME, record_request)
    client.query("SELECT 1")
    assert (requests[0]["method"], requests[0]["path"]) == ("POST", f"/projects/{client.project}/jobs")
    assert requests[0]["data"]["configuration"]["query"]["query"] == "SELECT 1"
