import pytest

from tests.command import run_cli
from tests.delivery.sample import deliver_events, make_run_events
from tests.fakes.lineage import FakeLineage, FakeRedirect, GrpcFault
from tests.spec import validate_events


def run_doctor(*servers, extra_arguments=(), env=None):
    """Return the names of the checks that passed, and the message of each that failed."""
    endpoints = [argument for server in servers for argument in ("--endpoint", server.endpoint)]
    result = run_cli(
        "doctor", "--project", "acme-dw", "--location", "US", "--timeout", 0.2, *endpoints, *extra_arguments, env=env
    )
    rows = [line.split(maxsplit=2) for line in result.stderr.splitlines() if line.startswith(("ok ", "FAILED "))]
    failed = {check_name: message for status, check_name, message in rows if status == "FAILED"}
    assert result.exit_code == bool(failed)
    return [check_name for status, check_name, _ in rows if status == "ok"], failed


def test_valid_setup_passes_and_stores_no_event():
    with FakeRedirect() as regional, FakeLineage() as server:
        assert run_doctor(regional, server) == (["endpoint", "credentials", "API", "permission", "state", "outbox"], {})
    assert (len(server.calls), server.events) == (1, [])


@pytest.mark.parametrize(
    ("fault", "check_name", "expected_fix"),
    [
        (GrpcFault("UNAVAILABLE"), "endpoint", "Check the network"),
        (GrpcFault("UNAUTHENTICATED"), "credentials", "gcloud auth application-default login"),
        (GrpcFault("PERMISSION_DENIED", reasons=("SERVICE_DISABLED",)), "API", "gcloud services enable"),
        (GrpcFault("PERMISSION_DENIED"), "permission", "--role=roles/datalineage.producer"),
    ],
)
def test_failed_check_suggests_fix(fault, check_name, expected_fix):
    with FakeLineage(lambda call: fault) as server:
        passed, failed = run_doctor(server, extra_arguments=["--round-trip"])
    assert list(failed) == [check_name]
    assert expected_fix in failed[check_name]
    assert "permission" not in passed


def test_missing_credentials_and_ephemeral_disk_are_both_reported():
    _, failed = run_doctor(
        extra_arguments=["--to", "gcp", "--endpoint", "127.0.0.1:1"], env={"CLOUD_RUN_JOB": "nightly"}
    )
    assert "gcloud auth application-default login" in failed["setup"]
    assert "--state gs://" in failed["state"]


def test_outbox_check_counts_pending_events():
    with FakeLineage(lambda call: GrpcFault("PERMISSION_DENIED")) as server:
        deliver_events(make_run_events(2), server)
        server.fault = None
        assert run_doctor(server)[1] == {"outbox": "4 events are pending. Run: bq-lineage flush"}


def test_round_trip_finds_and_deletes_only_its_test_event():
    with FakeLineage() as server:
        deliver_events(make_run_events(1), server)
        passed, failed = run_doctor(server, extra_arguments=["--round-trip"])
    assert (passed[4:7], failed) == (["send", "search", "delete"], {})
    assert validate_events([server.calls[-1].event])[0]["outputs"][0]["namespace"] == "custom"
    assert [event["job"]["name"] for event in server.events] == ["job-0"] * 2
    assert len(server.table_links) == 1


@pytest.mark.parametrize(
    ("method", "check_name", "role", "remaining_event_count"),
    [("SearchLinks", "search", "viewer", 0), ("DeleteProcess", "delete", "editor", 1)],
)
def test_round_trip_names_missing_role(method, check_name, role, remaining_event_count):
    with FakeLineage() as server:
        server.method_faults[method] = GrpcFault("PERMISSION_DENIED")
        _, failed = run_doctor(server, extra_arguments=["--round-trip"])
    assert (list(failed), len(server.events)) == ([check_name], remaining_event_count)
    assert failed[check_name].endswith(f"roles/datalineage.{role}")


@pytest.mark.parametrize(
    "fault",
    [
        GrpcFault("INVALID_ARGUMENT", "Invalid resource field value in the request.", ("RESOURCE_PROJECT_INVALID",)),
        GrpcFault("INVALID_ARGUMENT", "Invalid resource field value in the request."),
        GrpcFault("INVALID_ARGUMENT", "Bad request.", ("CONSUMER_INVALID",)),
        GrpcFault("PERMISSION_DENIED", "Permission denied on resource project acme-dw.", ("CONSUMER_INVALID",)),
        GrpcFault("INVALID_ARGUMENT", "Invalid parent"),
        GrpcFault("INVALID_ARGUMENT", "Location us is not supported"),
        GrpcFault("NOT_FOUND", "Project 'acme-dw' not found or deleted."),
    ],
)
def test_invalid_project_fails(fault):
    with FakeLineage(lambda call: fault) as server:
        passed, failed = run_doctor(server)
    assert (passed, list(failed)) == (["endpoint", "credentials", "state", "outbox"], ["project"])
    assert "--project" in failed["project"]
    assert "roles/" not in failed["project"]


def test_round_trip_writes_finds_and_deletes_column_link():
    with FakeLineage() as server:
        passed, failed = run_doctor(server, extra_arguments=["--round-trip", "--column-links"])
    assert (passed[4:8], failed) == (["send", "search", "columns", "delete"], {})
    (request,) = [request for method, request in server.method_calls if method == "CreateLineageEvent"]
    assert [(link.source.field, link.target.field) for link in request.lineage_event.links] == [(["id"], ["id"])]
    assert server.table_links == set()


@pytest.mark.parametrize(
    ("create_fault", "expected_message"),
    [(None, "accepted, but not found"), (GrpcFault("INVALID_ARGUMENT"), "not accepted")],
)
def test_round_trip_reports_unsupported_column_links(create_fault, expected_message):
    with FakeLineage() as server:
        server.searches_fields = False
        server.method_faults["CreateLineageEvent"] = create_fault
        _, failed = run_doctor(server, extra_arguments=["--round-trip", "--column-links"])
    assert (list(failed), server.table_links) == (["columns"], set())
    assert expected_message in failed["columns"]
