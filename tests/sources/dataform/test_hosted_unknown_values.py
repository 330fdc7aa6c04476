"""A state or action kind from a future hosted Dataform release is an error that does not affect the other actions."""

import pytest

from tests.command import run_cli
from tests.fakes.dataform_api import FakeDataform
from tests.fakes.dataform_files import make_table, make_target
from tests.spec import parse_events

GRAPH = {
    "projectConfig": {"defaultDatabase": "p", "defaultSchema": "d"},
    "dataformCoreVersion": "3.5.0",
    "tables": [make_table(f"d.{name}") for name in "abcde"],
}
ALL_COMPLETE = {f"p.d.{name}": "COMPLETE" for name in "abcde"}
LAST_INDEX = 4  # the fake serves this action after several pages, one of them empty


@pytest.fixture
def server(monkeypatch):
    with FakeDataform() as server:
        monkeypatch.setenv("DATAFORM_EMULATOR_HOST", server.url)
        yield server


@pytest.fixture
def compilation(server):
    return server.add_compilation(GRAPH)


@pytest.fixture
def invocation(server, compilation):
    return server.add_invocation(compilation)


def report_invocation(name):
    """Return the command's result, the parent run's status, and the status of each action."""
    result = run_cli("dataform", name)
    statuses = {event["job"]["name"]: event["eventType"] for event in parse_events(result.stdout)}
    parent_name = next(iter(statuses), None)
    return result, statuses.pop(parent_name, None), statuses


def assert_only_last_action_is_unreadable(invocation, expected_message):
    result, parent_status, statuses = report_invocation(invocation)
    assert (result.exit_code, parent_status) == (1, "FAIL")
    assert statuses == {name: status for name, status in ALL_COMPLETE.items() if name != "p.d.e"}
    assert f"action p.d.e {expected_message}" in result.stderr
    assert "4 reported, 1 could not be read" in result.stderr


@pytest.mark.parametrize("state", ["CACHED", 12])
def test_unknown_action_state_is_quoted(server, invocation, state):
    server.action_lists[invocation][LAST_INDEX]["state"] = state
    assert_only_last_action_is_unreadable(invocation, f"has the unknown status '{state}'")


@pytest.mark.parametrize("state", ["PENDING", 0, "QUEUED", 7, "SKIPPED"])
def test_known_state_of_action_that_did_not_run_is_not_an_error(server, invocation, state):
    server.action_lists[invocation][LAST_INDEX]["state"] = state
    result, parent_status, statuses = report_invocation(invocation)
    assert (result.exit_code, parent_status, len(statuses)) == (0, "COMPLETE", 4)


@pytest.mark.parametrize(
    ("fields", "kind"),
    [
        ({"model": {"selectQuery": "SELECT 1"}}, "model"),
        ({"model": {}}, "model"),
        ({"relation": {"relationType": "SNAPSHOT"}}, "SNAPSHOT"),
        ({"relation": {"relationType": 9}}, "9"),
        ({}, "unspecified"),
    ],
)
def test_unknown_kind_of_compiled_action_is_quoted(server, compilation, invocation, fields, kind):
    server.action_lists[compilation][LAST_INDEX] = {"target": make_target("d.e"), "filePath": "e.sqlx", **fields}
    assert_only_last_action_is_unreadable(invocation, f"is of the unknown kind '{kind}'")


def test_unknown_kind_of_invocation_action_is_quoted_without_compilation_result(server, compilation, invocation):
    entry = server.action_lists[invocation][LAST_INDEX]
    entry["modelAction"] = entry.pop("bigqueryAction")
    server.expire_compilation(compilation)
    assert_only_last_action_is_unreadable(invocation, "is of the unknown kind 'modelAction'")


@pytest.mark.parametrize("state", ["PARTIAL", 9])
def test_unknown_invocation_state_is_quoted_once_invocation_has_ended(server, invocation, state):
    server.resources[invocation]["state"] = state
    result, parent_status, statuses = report_invocation(invocation)
    assert (result.exit_code, parent_status, statuses) == (1, "FAIL", ALL_COMPLETE)
    assert f"the invocation has the unknown status '{state}'" in result.stderr


def test_new_field_of_known_action_is_not_an_error(server, compilation, invocation):
    for name in (compilation, invocation):
        server.action_lists[name][LAST_INDEX]["costEstimate"] = {"bytes": "1"}
    result, parent_status, statuses = report_invocation(invocation)
    assert (result.exit_code, parent_status, statuses) == (0, "COMPLETE", ALL_COMPLETE)
