"""Output of a future Dataform release is an error that does not affect the other actions."""

import json

import pytest

from tests.command import run_cli
from tests.fakes.dataform_files import (
    LOG_HEADER,
    format_block,
    format_success,
    make_action,
    make_table,
    make_target,
    write_file,
    write_graph,
)
from tests.spec import parse_events


def report_run(tmp_path, results, **lists):
    """Return the command's result, and each job's final event type and external query id."""
    graph = write_graph(tmp_path, **{"tables": [make_table("d.a"), make_table("d.b"), make_table("d.c")], **lists})
    options = ["--results", write_file(tmp_path / "results", results)] if results else []
    result = run_cli("dataform", graph, *options, "--project", "billing")
    return result, {
        event["job"]["name"]: (
            event["eventType"],
            event["run"]["facets"].get("externalQuery", {}).get("externalQueryId"),
        )
        for event in parse_events(result.stdout)
    }


EXPECTED_WITHOUT_B = {
    "p.d": ("FAIL", None),
    "p.d.a": ("COMPLETE", "billing.eu.dataform-1"),
    "p.d.c": ("COMPLETE", "billing.eu.dataform-3"),
}


@pytest.mark.parametrize("prefix", ["", 'Step #1 - "Run dataform": ', "2027-01-01T03:04:05Z "])
@pytest.mark.parametrize("position", range(3))
@pytest.mark.parametrize(
    ("lines", "quoted_text"),
    [
        (format_block("Table refreshed:  d.b [table]", 2), "Table refreshed:  d.b [table]"),
        (format_block("Table refreshed: d.b [table]", 2), "Table refreshed: d.b [table]"),
        (format_block("Table postponed:  d.b [table]"), "Table postponed"),
        (format_block("Model trained:  d.b"), "Model trained"),
        (format_block("Table created:  d.b [snapshot]", 2), "snapshot"),
        (format_block("OK d.b (1.2s)", 2), "OK d.b (1.2s)"),
        (
            format_block("Table swap failed:  d.b [table]", 2) + "  > SELECT 1\n  bigquery error: hunter2\n",
            "Table swap failed",
        ),
        ("x d.b\n  > SELECT 1\n  bigquery error: hunter2\n", "heading is missing or in an unknown form"),
    ],
    ids=lambda value: value[:20],
)
def test_unknown_heading_is_quoted_and_other_actions_keep_their_jobs(tmp_path, lines, quoted_text, position, prefix):
    blocks = [format_success("d.a", 1), format_success("d.c", 3)]
    blocks.insert(position, lines)
    log = "".join(prefix + line for line in "".join([LOG_HEADER, *blocks]).splitlines(keepends=True))
    result, runs = report_run(tmp_path, log)
    assert (result.exit_code, runs) == (1, EXPECTED_WITHOUT_B)
    assert (quoted_text in result.stderr, "hunter2" in result.stderr) == (True, False)
    assert "Events: 6 sent. Actions: 2 reported, 1 could not be read." in result.stderr


def test_other_programs_lines_are_not_headings(tmp_path):
    noise = "Config file:  settings.yaml\nNot found: d.b\n"
    result, runs = report_run(
        tmp_path, LOG_HEADER + format_success("d.a", 1) + noise + format_success("d.b", 2) + format_success("d.c", 3)
    )
    assert (result.exit_code, {status for status, _ in runs.values()}) == (0, {"COMPLETE"})


def build_result(name, job_number, status=2, task_status=2):
    task = {"status": task_status, "metadata": {"bigquery": {"jobId": f"dataform-{job_number}"}}}
    return {"target": make_target(name), "status": status, "tasks": [task]}


@pytest.mark.parametrize(
    ("run_status", "others", "quoted_text"),
    [
        (2, [build_result("d.b", 2, status="CACHED")], "'CACHED'"),
        (2, [build_result("d.b", 2, status=7)], "'7'"),
        (2, [build_result("d.b", 2, status=0)], "'0'"),
        (2, [build_result("d.b", 2, task_status=9)], "'9'"),
        ("PARTIAL", [], "'PARTIAL'"),
    ],
)
def test_unknown_status_is_quoted(tmp_path, run_status, others, quoted_text):
    actions = [build_result("d.a", 1), *others, build_result("d.c", 3)]
    result, runs = report_run(tmp_path, json.dumps({"status": run_status, "actions": actions}))
    assert (result.exit_code, runs) == (1, EXPECTED_WITHOUT_B)
    assert f"unknown status {quoted_text}" in result.stderr


@pytest.mark.parametrize(
    ("lists", "kind"),
    [
        ({"tables": [make_table("d.a"), make_table("d.c")], "models": [make_action("d.b")]}, "models"),
        ({"tables": [make_table("d.a"), make_table("d.b", type="snapshot"), make_table("d.c")]}, "snapshot"),
        ({"tables": [make_table("d.a"), make_table("d.c")], "actions": [make_action("d.b", type="model")]}, "model"),
    ],
)
def test_unknown_action_kind_is_quoted(tmp_path, lists, kind):
    actions = [build_result("d.a", 1), build_result("d.b", 2), build_result("d.c", 3)]
    result, runs = report_run(tmp_path, json.dumps({"status": 2, "actions": actions}), **lists)
    assert (result.exit_code, runs) == (1, EXPECTED_WITHOUT_B)
    assert f"action p.d.b is of the unknown kind '{kind}'" in result.stderr

    result, runs = report_run(tmp_path, None, **lists)
    assert (result.exit_code, runs.keys(), runs["p.d"][0]) == (1, EXPECTED_WITHOUT_B.keys(), "FAIL")


def test_unit_tests_and_aliases_are_not_unknown_kinds(tmp_path):
    result, runs = report_run(
        tmp_path, None, tests=[make_action("d.test")], targetAliases=[make_action("d.a", alias="first")]
    )
    assert (result.exit_code, len(runs)) == (0, 4)
