import itertools
from pathlib import Path

from tests.command import run_cli
from tests.delivery.sample import assert_delivered_once_in_order
from tests.fakes.lineage import FakeLineage, FakeRedirect, GrpcFault
from tests.spec import parse_events, validate_events

FIXTURES = Path(__file__).parents[2] / "fixtures"
DATAFORM_ARGUMENTS = (
    "dataform",
    FIXTURES / "graph.json",
    "--results",
    FIXTURES / "run.log",
    "--project",
    "acme-billing",
)


def test_fixture_run_is_delivered_once_despite_redirect_and_transient_errors():
    call_counter = itertools.count()
    with (
        FakeRedirect() as regional,
        FakeLineage(lambda call: None if next(call_counter) % 3 else GrpcFault()) as server,
    ):
        destination_options = (
            "--to",
            "gcp",
            "--to",
            "-",
            "--endpoint",
            regional.endpoint,
            "--endpoint",
            server.endpoint,
        )
        first_result = run_cli(*DATAFORM_ARGUMENTS, *destination_options)
        call_count = len(server.calls)
        second_result = run_cli(*DATAFORM_ARGUMENTS, *destination_options)
    assert (first_result.exit_code, second_result.exit_code, len(server.calls)) == (0, 0, call_count)
    assert len(validate_events(server.events)) > 20
    assert_delivered_once_in_order(server, parse_events(first_result.stdout))


def test_flush_command_sends_events_left_in_outbox():
    with FakeLineage(lambda call: GrpcFault("PERMISSION_DENIED", reasons=("SERVICE_DISABLED",))) as server:
        failed_result = run_cli(*DATAFORM_ARGUMENTS, "--to", "gcp", "--to", "-", "--endpoint", server.endpoint)
        server.fault = None
        flush_result = run_cli("flush")
    assert (failed_result.exit_code, flush_result.exit_code) == (75, 0)
    assert "gcloud services enable" in failed_result.stderr
    assert "bq-lineage flush" in failed_result.stderr
    assert_delivered_once_in_order(server, parse_events(failed_result.stdout))
