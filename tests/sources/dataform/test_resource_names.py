import base64
import json

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.hosted.resource_names import (
    MAX_LOG_ENTRY_BYTES,
    parse_resource_name,
    read_invocation_name,
)
from tests.fakes.dataform_api import REPOSITORY, SHOP_GRAPH_PATH, make_completion_entry

INVOCATION_NAME = f"{REPOSITORY}/workflowInvocations/1772330400-0b2446e1-f2ad-4c45-a401-608a44357943"
ENTRY = make_completion_entry(INVOCATION_NAME)


def encode_base64_json(value):
    return base64.b64encode(json.dumps(value).encode()).decode()


PUSH_MESSAGE = {
    "message": {"data": encode_base64_json(ENTRY), "messageId": "1"},
    "subscription": "projects/p/subscriptions/s",
}
ENVELOPES = {
    "bare": ENTRY,
    "logging read": [ENTRY],
    "message": PUSH_MESSAGE["message"],
    "push": PUSH_MESSAGE,
    "pull, delivered twice": [{"ackId": "a", **PUSH_MESSAGE}, {"ackId": "b", **PUSH_MESSAGE}],
    "cloud event": {"specversion": "1.0", "data": PUSH_MESSAGE},
    "binary cloud event": {"specversion": "1.0", "data_base64": encode_base64_json(PUSH_MESSAGE)},
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("envelope", ENVELOPES)
def test_invocation_name_is_read_from_every_envelope(tmp_path, envelope, encoding):
    path = tmp_path / "entry.json"
    path.write_text(json.dumps(ENVELOPES[envelope], indent=2), encoding=encoding, newline="\r\n")
    assert read_invocation_name(path) == INVOCATION_NAME


@pytest.fixture
def read_name_from_text(tmp_path):
    def read_name(text):
        (tmp_path / "entry.json").write_text(text)
        return read_invocation_name(tmp_path / "entry.json")

    return read_name


def test_other_files_have_no_invocation_name(read_name_from_text):
    assert read_invocation_name(SHOP_GRAPH_PATH) is None
    for text in ("", "{", "[" * 100_000, '{"data": "é"}', '{"message": 4}'):
        assert read_name_from_text(text) is None


@pytest.mark.parametrize(
    "payload", [{}, None, *({"workflowInvocationId": invalid_id} for invalid_id in ("", None, "../x", "a?b"))]
)
def test_entry_without_valid_invocation_id_raises(payload, read_name_from_text):
    with pytest.raises(LineageError, match="missing or invalid"):
        read_name_from_text(json.dumps({**ENTRY, "jsonPayload": payload}))


def test_entries_of_several_invocations_raise(read_name_from_text):
    with pytest.raises(LineageError, match="refers to 2 invocations"):
        read_name_from_text(json.dumps([ENTRY, make_completion_entry(INVOCATION_NAME + "0")]))


def test_truncated_or_oversized_entry_raises_instead_of_being_read_as_graph(read_name_from_text):
    for text in (json.dumps(ENTRY)[:-20], json.dumps(ENTRY) + " " * MAX_LOG_ENTRY_BYTES):
        with pytest.raises(LineageError, match="not one JSON value of up to 256 KiB"):
            read_name_from_text(text)


@pytest.mark.parametrize(
    "text",
    [
        f" {INVOCATION_NAME}/\n",
        f"//dataform.googleapis.com/{INVOCATION_NAME}",
        INVOCATION_NAME.replace("us-central1", "US-Central1"),
        "https://console.cloud.google.com/bigquery/dataform/locations/us-central1/repositories/shop/workflows/"
        f"{INVOCATION_NAME.rpartition('/')[2]}?hl=en&project=acme-pipelines",
    ],
)
def test_resource_name_variants_and_console_url_are_normalized(text):
    assert parse_resource_name(text) == INVOCATION_NAME
