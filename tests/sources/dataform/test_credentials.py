import json
from types import SimpleNamespace

import pytest

from bq_lineage import LineageEmitter
from bq_lineage.credentials import load_credentials
from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.credentials import DataformCredentials, read_credentials
from tests.fakes.dataform_files import write_file

KEY = {"type": "service_account", "private_key": "hunter2"}


def test_credentials_are_found_in_project_directory_or_beside_graph(tmp_path):
    assert read_credentials(tmp_path) is None
    content = {"projectId": "billing", "location": "EU", "credentials": json.dumps(KEY)}
    write_file(tmp_path / ".df-credentials.json", json.dumps(content), "utf-16")
    expected = DataformCredentials(project="billing", location="EU", key=KEY)
    assert read_credentials(tmp_path) == read_credentials(tmp_path / "graph.json") == expected
    assert "hunter2" not in f"{read_credentials(tmp_path)} {read_credentials(tmp_path)!r}"


def test_file_without_key_selects_default_credentials(tmp_path):
    write_file(tmp_path / ".df-credentials.json", '{"projectId": "billing"}')
    assert read_credentials(tmp_path) == DataformCredentials(project="billing")


def write_user_credentials(directory, **settings):
    key = {"type": "authorized_user", "client_id": "id", "client_secret": "secret", "refresh_token": "token"}
    content = {"projectId": "billing", "credentials": json.dumps(key), **settings}
    write_file(directory / ".df-credentials.json", json.dumps(content))
    return read_credentials(directory)


def test_impersonated_account_supplies_the_access_token(tmp_path):
    account = "etl@billing.iam.gserviceaccount.com"
    credentials, _ = load_credentials(write_user_credentials(tmp_path, impersonateServiceAccount=account))
    urls = []

    def handle_request(url, **_):
        urls.append(url)
        body = {"access_token": "user", "accessToken": "impersonated", "expireTime": "2099-01-01T00:00:00Z"}
        return SimpleNamespace(status=200, data=json.dumps(body).encode(), headers={})

    credentials.refresh(handle_request)
    assert (credentials.token, credentials.service_account_email) == ("impersonated", account)
    assert any(url.endswith(f"/serviceAccounts/{account}:generateAccessToken") for url in urls)


def test_other_universe_is_not_sent_to_googleapis_com(tmp_path):
    credentials = write_user_credentials(tmp_path, universeDomain="Example.test")
    with pytest.raises(LineageError, match=r"universe domain 'example\.test'"):
        LineageEmitter("gcp", credentials=credentials, dry_run=True)


def test_standard_input_has_no_credentials_file(tmp_path, monkeypatch):
    write_file(tmp_path / ".df-credentials.json", '{"projectId": "billing"}')
    monkeypatch.chdir(tmp_path)
    assert read_credentials("-") is None


@pytest.mark.parametrize(
    "text",
    [
        '{"projectId": "billing", "credentials": "hunter2',
        json.dumps(KEY),
        json.dumps({"projectId": "billing", "credentials": "hunter2"}),
        json.dumps({"projectId": "billing", "credentials": KEY}),
    ],
)
def test_invalid_credentials_error_does_not_quote_file_content(tmp_path, text):
    write_file(tmp_path / ".df-credentials.json", text)
    with pytest.raises(LineageError, match="init-creds") as raised:
        read_credentials(tmp_path)
    assert "hunter2" not in str(raised.value)
