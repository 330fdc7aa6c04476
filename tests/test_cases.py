"""Run each command in tests/cases and compare its events with the expected values in case.json."""

import json
from pathlib import Path

import pytest

from tests.command import run_cli
from tests.spec import parse_events

CASE_FILES = sorted(Path(__file__).with_name("cases").glob("*/case.json"))


def get_final_events(stdout):
    return [event for event in parse_events(stdout) if event.get("eventType") != "START"]


def format_dataset(dataset):
    return dataset["name"] if dataset["namespace"] == "bigquery" else f"{dataset['namespace']}/{dataset['name']}"


def collect_edges(stdout):
    edges = {
        (format_dataset(source), format_dataset(output))
        for event in get_final_events(stdout)
        for source in event["inputs"]
        for output in event["outputs"]
    }
    return sorted(map(list, edges))


def collect_column_edges(stdout):
    edges = {
        (format_dataset(output), column, f"{format_dataset(source)}.{source['field']}")
        for event in get_final_events(stdout)
        for output in event["outputs"]
        for column, lineage in output.get("facets", {}).get("columnLineage", {}).get("fields", {}).items()
        for source in lineage["inputFields"]
        if any(transformation["type"] == "DIRECT" for transformation in source["transformations"])
    }
    return sorted(map(list, edges))


@pytest.mark.parametrize("case_file", CASE_FILES, ids=lambda path: path.parent.name)
def test_case_gives_expected_result(case_file, monkeypatch):
    case = json.loads(case_file.read_text())
    monkeypatch.chdir(case_file.parent)
    result = run_cli(*case["args"])
    assert result.exit_code == case.get("expected_exit", 0), result.stderr
    if "expected_edges" in case:
        assert collect_edges(result.stdout) == sorted(case["expected_edges"])
    if "expected_columns" in case:
        assert collect_column_edges(result.stdout) == sorted(case["expected_columns"])
    if "expected_statuses" in case:
        statuses = {event["job"]["name"]: event["eventType"] for event in get_final_events(result.stdout)}
        assert statuses == case["expected_statuses"]
    if "expected_text" in case:
        expected_text = case["expected_text"]
        for text in [expected_text] if isinstance(expected_text, str) else expected_text:
            assert text in result.stdout
