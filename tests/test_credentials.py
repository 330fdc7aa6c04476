import pytest

from bq_lineage.credentials import load_credentials
from bq_lineage.errors import LineageError

pytestmark = pytest.mark.filterwarnings("error::DeprecationWarning:google.auth")

USER_KEY = {"type": "authorized_user", "client_id": "id", "client_secret": "hunter2", "refresh_token": "token"}
IDENTITY_POOL_KEY = {
    "type": "external_account",
    "audience": "pool",
    "subject_token_type": "urn:ietf:params:oauth:token-type:jwt",
    "token_url": "http://127.0.0.1:1/token",
    "credential_source": {"file": "token.txt"},
}


def test_service_account_key_supplies_project():
    from cryptography.hazmat.primitives import serialization
    from cryptography.hazmat.primitives.asymmetric import rsa

    key_format = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    private_key = rsa.generate_private_key(65537, 1024).private_bytes(*key_format).decode()
    key = {
        "type": "service_account",
        "project_id": "acme",
        "client_email": "etl@acme.example",
        "private_key": private_key,
    }
    credentials, project = load_credentials(key | {"token_uri": IDENTITY_POOL_KEY["token_url"]})
    assert (credentials.service_account_email, project) == ("etl@acme.example", "acme")


@pytest.mark.parametrize("key", [USER_KEY, IDENTITY_POOL_KEY])
def test_other_key_types_load_without_request_or_project(key):
    credentials, project = load_credentials(key)
    assert (credentials.scopes, project) == (["https://www.googleapis.com/auth/cloud-platform"], None)


@pytest.mark.parametrize(
    ("credentials", "expected_message"),
    [
        (None, "gcloud auth application-default login"),
        ("hunter2", "not text"),
        ({"private_key": "hunter2"}, "cannot be read"),
        ({"type": "service_account", "private_key": "hunter2"}, "cannot be read"),
        (
            IDENTITY_POOL_KEY | {"credential_source": {"executable": {"command": "hunter2"}}},
            "GOOGLE_APPLICATION_CREDENTIALS",
        ),
    ],
)
def test_error_states_cause_without_quoting_key(credentials, expected_message):
    with pytest.raises(LineageError, match=expected_message) as raised:
        load_credentials(credentials)
    assert "hunter2" not in str(raised.value)
