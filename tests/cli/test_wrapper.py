"""`bq-lineage run` closes its emitter and logs one summary, whichever step fails."""

from unittest.mock import Mock

import pytest

from bq_lineage import LineageEmitter, LineageError, LineagePayloadBuilder, read_dataform
from bq_lineage.cli import wrapper
from bq_lineage.cli.delivery_command import DeliveryCommand
from bq_lineage.pipeline import InvocationAnalyzer
from tests.command import run_cli
from tests.spec import parse_events
from tests.work import FIXTURES

DATAFORM_EXIT_CODE = 7


@pytest.fixture
def command(monkeypatch):
    """A mock `DataformCommand` that returns the runs of the fixture log."""
    mock = Mock(credentials=None)
    mock.execute.return_value = DATAFORM_EXIT_CODE
    mock.transcript.was_interrupted = False
    runs = read_dataform(FIXTURES / "graph.json", results=FIXTURES / "run.log")
    mock.build_final_runs.return_value = sorted(runs, key=lambda run: run.kind != "invocation")
    monkeypatch.setattr(wrapper, "DataformCommand", Mock(return_value=mock))
    return mock


@pytest.fixture
def run_wrapper(command, tmp_path, monkeypatch):
    """A function that runs the wrapper, and checks that it closed the emitter and logged one summary."""
    emitter = LineageEmitter(tmp_path / "events.jsonl")
    monkeypatch.setattr(DeliveryCommand, "create_emitter", Mock(return_value=emitter))

    def run_and_check():
        result = run_cli("run", tmp_path, "--no-fetch", "--to", tmp_path / "events.jsonl")
        assert result.stderr.count("Events: ") == 1
        with pytest.raises(LineageError, match="is closed"):
            emitter.emit([])
        return result

    return run_and_check


def test_successful_delivery_logs_no_error(run_wrapper):
    result = run_wrapper()
    assert result.exit_code == DATAFORM_EXIT_CODE
    assert "incomplete" not in result.stderr


@pytest.mark.parametrize("error_type", [LineageError, RuntimeError])
@pytest.mark.parametrize(
    ("owner", "method_name"),
    [(DeliveryCommand, "emit_start"), (DeliveryCommand, "emit_run"), (InvocationAnalyzer, "analyze_new_runs")],
)
def test_lineage_error_keeps_dataform_exit_code(run_wrapper, monkeypatch, owner, method_name, error_type):
    monkeypatch.setattr(owner, method_name, Mock(side_effect=error_type("Injected error.")))
    result = run_wrapper()
    assert result.exit_code == DATAFORM_EXIT_CODE
    assert "The lineage of this run is incomplete" in result.stderr


def test_failed_start_event_does_not_prevent_delivery(run_wrapper, command, tmp_path, monkeypatch):
    monkeypatch.setattr(DeliveryCommand, "emit_start", Mock(side_effect=RuntimeError))
    run_wrapper()
    events = parse_events((tmp_path / "events.jsonl").read_text())
    builder = LineagePayloadBuilder()
    assert len(events) == sum(len(builder.build(run)) for run in command.build_final_runs.return_value)


def test_unparseable_dataform_output_keeps_dataform_exit_code(run_wrapper, command):
    command.build_final_runs.side_effect = LineageError("Injected error.")
    result = run_wrapper()
    assert result.exit_code == DATAFORM_EXIT_CODE
    assert "is incomplete: Injected error." in result.stderr


def test_failure_to_start_dataform_exits_with_2(run_wrapper, command):
    command.execute.side_effect = LineageError("Injected error.")
    result = run_wrapper()
    assert result.exit_code == 2
    assert "Error: Injected error." in result.stderr
