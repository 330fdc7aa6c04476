"""Writing events to standard output and to files."""

import json
import subprocess
import sys

import pytest

from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.errors import LineageError
from tests.delivery.sample import NOW, PRODUCER, deliver_events, make_event, make_run_events
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events


def test_stdout_is_default_and_receives_every_event_without_state(capsys, tmp_path):
    with LineageEmitter(state=tmp_path / "state") as emitter:
        emitter.emit(make_run_events(2))
        emitter.emit(iter(make_run_events(2)))
    assert parse_events(capsys.readouterr().out) == make_run_events(2) * 2
    assert (emitter.uses_default_destination, emitter.has_remote_destination, emitter.report.sent) == (True, False, 8)
    assert not (tmp_path / "state").exists()


def test_truncated_last_line_is_terminated_before_appending(tmp_path):
    output_path = tmp_path / "events.jsonl"
    output_path.write_text('{"eventType": "COMP')
    deliver_events(make_run_events(1), to=output_path)
    deliver_events(make_run_events(1), to=f"file://{output_path}", final_only=True)
    truncated_line, remaining_lines = output_path.read_text().split("\n", 1)
    assert (truncated_line, parse_events(remaining_lines)) == (
        '{"eventType": "COMP',
        [*make_run_events(1), make_event(0)],
    )


def test_unencodable_values_are_replaced(capsys):
    deliver_events({"text": "a\ud800b", 1: {2**70}}, to="-")
    assert json.loads(capsys.readouterr().out) == {"text": "a?b", "1": [str(2**70)]}


def test_openlineage_event_classes_are_accepted(capsys):
    from openlineage.client.event_v2 import Job, Run, RunEvent, RunState

    run = Run(make_event(1)["run"]["runId"])
    deliver_events(
        RunEvent(eventType=RunState.RUNNING, eventTime=NOW, run=run, job=Job("n", "j"), producer=PRODUCER), to="-"
    )
    assert [event["eventType"] for event in parse_events(capsys.readouterr().out)] == ["RUNNING"]


def test_dry_run_counts_events_and_writes_nothing(tmp_path, capsys):
    report = deliver_events(
        make_run_events(2), to=["-", tmp_path / "out", "gcp"], state=tmp_path / "state", dry_run=True
    )
    assert (report.built, report.sent, report.waiting) == (4, 0, 0)
    assert (list(tmp_path.iterdir()), capsys.readouterr().out) == ([], "")


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full")
def test_full_disk_does_not_block_other_destinations():
    with FakeLineage() as server:
        report = deliver_events(make_run_events(2), server, to=["/dev/full", "gcp"])
    assert (len(server.events), report.waiting, report.saved) == (4, 4, False)
    assert "No space left" in report.remedies[0]


@pytest.mark.parametrize(
    ("to", "events", "expected_message"),
    [("gs://bucket/file", [], "not a destination"), ("/no/such/file", [], "cannot be written"), ("-", "{}", "a str")],
)
def test_invalid_destination_or_event_raises_error(to, events, expected_message):
    with pytest.raises(LineageError, match=expected_message):
        deliver_events(events, to=to)


def test_closed_pipe_prints_one_error_line_and_stdout_imports_no_heavy_modules():
    program = """
import sys
from bq_lineage.delivery.emitter import LineageEmitter, LineageError
try:
    with LineageEmitter("-") as emitter:
        while True:
            emitter.emit({"text": "x" * 100})
except LineageError as error:
    sys.exit(f"{error} {[name for name in ('grpc', 'fsspec', 'openlineage', 'requests') if name in sys.modules]}")
"""
    with subprocess.Popen([sys.executable, "-c", program], stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert (
            process.stderr.read() == b"Standard output cannot be written: the reader closed the pipe. "
            b"To keep every event, use --to FILE. []\n"
        )
