"""A load from the tracked process has no input unless the code declares one."""

import io

import pytest

from bq_lineage import track
from tests.fakes.warehouse import FakeWarehouse

TABLE = "acme-data.raw.uploaded"
SOURCE = "gs://acme-in/orders.csv"


@pytest.fixture
def client():
    with FakeWarehouse() as server:
        yield server.create_client()


def upload_rows(client):
    client.load_table_from_file(io.BytesIO(b"1"), f"{TABLE}$20260101", size=1)


@pytest.mark.parametrize(
    ("declare_lineage", "expected_warning_count"),
    [
        (lambda run: None, 1),
        (lambda run: run.writes(TABLE), 1),
        (lambda run: run.writes("acme-data.raw.other", reads=SOURCE), 1),
        (lambda run: run.writes(TABLE, reads=SOURCE), 0),
        (lambda run: run.writes(TABLE, reads=[]), 0),
        (lambda run: (run.reads(SOURCE), run.writes(TABLE)), 0),
    ],
)
def test_upload_without_declared_inputs_logs_one_warning(
    client, tmp_path, caplog, declare_lineage, expected_warning_count
):
    with track(client, job="nightly", to=tmp_path / "events.jsonl") as run:
        upload_rows(client)
        with track(job="step"):
            upload_rows(client)
        client.load_table_from_uri(SOURCE, "acme-data.raw.orders").result()
        declare_lineage(run)
    assert len(caplog.records) == caplog.text.count(f'writes("{TABLE}", reads=') == expected_warning_count
