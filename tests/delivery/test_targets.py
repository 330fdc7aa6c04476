"""Which `--to` values are files."""

from pathlib import Path

import pytest

from bq_lineage import LineageEmitter
from bq_lineage.errors import InvalidArgumentError
from tests.command import run_cli
from tests.delivery.backends import send_events
from tests.delivery.sample import make_event


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "work" / "out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "work")


def list_files():
    return [path for path in Path().rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    "target",
    [
        "gcp,events.jsonl",
        "events.jsonl,gcp",
        "./events.jsonl,gcp",
        "out/events.jsonl, gcp",
        "gcp events.jsonl",
        "gcp;events.jsonl",
        "-,events.jsonl",
        "a.jsonl,b.jsonl",
        "marquez.example.com,events.jsonl",
        "events.jsonl,https://ann:hunter2@marquez.example.com",
        "http://127.0.0.1:1/,gcp",
        "http://127.0.0.1:1/api/v1/lineage,events.jsonl",
        "marquez.example.com",
        "marquez.example.com/hunter2",
        "marquez.example.com/hunter2.json",
        "10.0.0.7",
        "localhost",
        "marquez",
        "gcp:",
        "gcp:acme/us",
        "gcp:/acme/us",
        "gcp/acme/us",
        "gcp=acme",
        " gcp",
        "'gcp'",
        "gpc",
        "stdout",
        "file:events.jsonl",
        "out",
    ],
)
def test_value_that_is_not_clearly_a_file_is_rejected(target):
    with pytest.raises(InvalidArgumentError) as caught:
        LineageEmitter(target, dry_run=True)
    assert (caught.value.parameter, list_files()) == ("to", [])
    assert "hunter2" not in str(caught.value)


def test_usage_error_does_not_depend_on_file_left_by_earlier_release():
    Path("marquez.example.com").touch()
    result = run_cli("flush", "--to", "marquez.example.com")
    assert result.exit_code == 2
    assert "--to" in result.stderr


@pytest.mark.parametrize(
    ("target", "expected_path"),
    [
        ("events.jsonl", "events.jsonl"),
        ("My Events.NDJSON", "My Events.NDJSON"),
        ("gcp.json", "gcp.json"),
        ("events-2027-01-07T10:30:00.jsonl", "events-2027-01-07T10:30:00.jsonl"),
        ("./events", "events"),
        ("./a,b", "a,b"),
        ("out/events", "out/events"),
        ("file://gcp,events", "gcp,events"),
        (Path("events"), "events"),
        (Path("gcp"), "gcp"),
    ],
)
def test_value_that_is_clearly_a_file_is_written(target, expected_path):
    assert send_events(make_event(1), target).sent == 1
    assert list_files() == [Path(expected_path)]
