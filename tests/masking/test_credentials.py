import pytest

from bq_lineage.masking.credentials import contains_secret, is_secret_name


@pytest.mark.parametrize("name", ["apiKey", "db_password", "HASH_SALT", "stripe_key", "slackWebhookUrl", "smtp_pass"])
def test_is_secret_name_accepts_credential_names(name):
    assert is_secret_name(name)


@pytest.mark.parametrize("name", ["partitionKey", "unique_key", "max_tokens", "tokenizer", "secretary", "first_pass"])
def test_is_secret_name_rejects_column_and_count_names(name):
    assert not is_secret_name(name)


@pytest.mark.parametrize("name", ["Authorization", "X-Api-Key", "sig", "Signature", "code", "JWT", "Cookie"])
def test_contains_secret_accepts_credential_headers_and_parameters(name):
    assert contains_secret(name)


@pytest.mark.parametrize("name", ["Content-Type", "tenant", "country_code"])
def test_contains_secret_rejects_other_headers_and_parameters(name):
    assert not contains_secret(name)
