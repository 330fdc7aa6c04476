"""Logs exported from Cloud Logging or Docker give the same runs as the plain log."""

import json
import random
import re
from datetime import UTC, datetime

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.runs import read_runs
from bq_lineage.tally import Tally
from tests.fakes.dataform_files import FIXTURES, write_file

EVENT_TIME = datetime(2027, 1, 2, 12, tzinfo=UTC)
LOG = (FIXTURES / "run.log").read_text()
FAILURE = re.compile(r"^((?:Table creation|Assertion) failed:.*?^  bigquery error:.*?\n)", re.MULTILINE | re.DOTALL)
STREAM_LINES = [
    ("stderr" if index % 2 else "stdout", line)
    for index, text in enumerate(FAILURE.split(LOG))
    for line in text.splitlines()
]


def build_cloud_run_entries(stream_lines=STREAM_LINES, step_nanos=100):
    entries = [
        {
            "insertId": f"{index:024x}",
            "logName": f"projects/p/logs/run.googleapis.com%2F{stream}",
            "timestamp": f"2027-01-02T03:00:00.{index * step_nanos:09d}".rstrip("0").rstrip(".") + "Z",
            **({"textPayload": line} if line else {}),
        }
        for index, (stream, line) in enumerate(stream_lines)
    ]
    return [*entries, {**entries[-1], "insertId": "z", "textPayload": "Container called exit(1).", "logName": "system"}]


def build_cloud_build_entries():
    return [
        {
            "insertId": f"0b2446e1-f2ad-4c45-a401-608a44357943-{index}",
            "logName": "projects/p/logs/cloudbuild",
            "timestamp": f"2027-01-02T03:00:{index // 40:02d}Z",
            "textPayload": f'Step #1 - "dataform": {line}',
        }
        for index, (_, line) in enumerate(STREAM_LINES)
    ]


def build_docker_entries():
    """Docker splits a long line into entries of which only the last has the line ending."""
    return [
        {"log": part, "stream": stream, "time": "2027-01-02T03:00:00.123456789Z"}
        for stream, line in STREAM_LINES
        for part in re.findall(r"(?s).{1,50}", f"{line}\n")
    ]


def interleave_streams():
    generator = random.Random(1)
    queues = {name: [item for item in STREAM_LINES if item[0] == name] for name in ("stdout", "stderr")}
    return [queues[name].pop(0) for name, _ in generator.sample(STREAM_LINES, len(STREAM_LINES))]


def format_json_lines(entries):
    return "".join(json.dumps(entry) + "\n" for entry in entries)


def read_results(tmp_path, text, event_time=EVENT_TIME):
    results = write_file(tmp_path / "export.json", text)
    runs = read_runs(FIXTURES / "graph.json", results=results, project="billing", event_time=event_time, tally=Tally())
    return {run.action and run.action.target.name: run for run in runs}


EXPORTS = {
    "array": json.dumps(build_cloud_run_entries(), indent=2),
    "array, newest first": json.dumps(build_cloud_run_entries()[::-1], indent=2),
    "JSON Lines": format_json_lines(build_cloud_run_entries()),
    "JSON Lines, newest first": format_json_lines(build_cloud_run_entries()[::-1]),
    "equal times, newest first": json.dumps(build_cloud_run_entries(step_nanos=0)[::-1]),
    "entries.list response": json.dumps({"entries": build_cloud_run_entries(), "nextPageToken": ""}),
    "interleaved streams": json.dumps(build_cloud_run_entries(interleave_streams())),
    "Cloud Build": json.dumps(sorted(build_cloud_build_entries(), key=lambda entry: entry["insertId"], reverse=True)),
    "Docker": format_json_lines(build_docker_entries()),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_gives_the_runs_of_the_plain_log(tmp_path, name):
    assert read_results(tmp_path, EXPORTS[name]) == read_results(tmp_path, LOG)


def test_entry_timestamps_are_the_run_times(tmp_path):
    runs = read_results(tmp_path, EXPORTS["Docker"], event_time=None)
    assert {run.end_time.isoformat() for run in runs.values()} == {"2027-01-02T03:00:00.123456+00:00"}


def test_run_result_inside_an_export_is_read(tmp_path):
    run_result = (FIXTURES / "run-result.json").read_text()
    export = json.dumps(build_cloud_run_entries([("stdout", line) for line in run_result.splitlines()])[::-1])
    assert read_results(tmp_path, export) == read_results(tmp_path, run_result)


@pytest.mark.parametrize("name", ["array", "JSON Lines"])
def test_truncated_export_is_an_error(tmp_path, name):
    with pytest.raises(LineageError, match="JSON log is truncated or invalid at line"):
        read_results(tmp_path, EXPORTS[name][:5000])


def test_plain_log_after_another_programs_json_line_is_read(tmp_path):
    assert read_results(tmp_path, '{"level": "info", "log": true}\n' + LOG) == read_results(tmp_path, LOG)
