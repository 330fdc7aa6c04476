"""A rejection reports the server's own reason, masked."""

import pytest

from tests.command import run_cli
from tests.fakes.backend import FakeBackend
from tests.fakes.http import FakeResponse
from tests.work import FIXTURES


def get_rejection_output(body):
    with FakeBackend(fault=lambda request: FakeResponse(422, body)) as backend:
        result = run_cli("replay", FIXTURES / "jobs", "--to", backend.url)
    assert result.exit_code == 1
    return " ".join(result.stderr.split())


@pytest.mark.parametrize(
    ("body", "expected_reason"),
    [
        ({"detail": [{"loc": ["body", "job", "name"], "msg": "Too long", "input": "HUSH"}]}, "job.name: Too long"),
        ({"errors": ["run.runId must not be null", "job must not be null"]}, "be null; job must not be null"),
        ({"title": "Bad Request", "detail": "eventTime is in the future"}, "eventTime is in the future"),
        (
            {"message": "Invalid", "errors": [{"field": "job", "defaultMessage": "is blank", "rejectedValue": "HUSH"}]},
            "Invalid; job: is blank",
        ),
        ({"error": {"message": "Invalid", "details": [{"message": "Bad value: HUSH"}]}}, "Invalid; Bad value: ?"),
    ],
)
def test_nested_reason_is_reported_without_values(body, expected_reason):
    output = get_rejection_output(body)
    assert expected_reason in output
    assert "HUSH" not in output
    assert "--run-id-version" not in output


@pytest.mark.parametrize(
    ("location", "expected_hint"),
    [(["run", "runId"], "--run-id-version 7"), (["run", "facets", "parent", "run", "runId"], "OPENLINEAGE_PARENT_ID")],
)
def test_uuid7_rejection_names_its_fix(location, expected_hint):
    details = [{"location": ["body", *location], "message": "UUID version 7 expected"}]
    assert expected_hint in get_rejection_output({"error": {"message": "Invalid request", "details": details}})
