"""`bq-lineage run` and `dataform --results` on each supported version of the real CLI, against a loopback BigQuery."""

import json
import os
import shlex
import signal
import subprocess
import sys
import time
import uuid
from datetime import UTC, datetime

import pytest

from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.cli.command import DataformCommand
from bq_lineage.tally import Tally
from tests.command import run_cli
from tests.fakes.backend import FakeBackend
from tests.fakes.dataform_cli import CLI_VERSIONS, CURRENT_VERSION, DataformWarehouse, get_job_sql, needs_dataform
from tests.fakes.dataform_files import FIXTURES, write_file
from tests.fakes.http import FakeResponse
from tests.spec import parse_events

DEFINITIONS = """
const word = dataform.projectConfig.vars.word;
publish("first", { type: "incremental", tags: ["early"] })
  .query((ctx) => `SELECT '${word}' AS word, id FROM p.raw.${ctx.when(ctx.incremental(), "recent", "history")}`);
publish("kept", { type: "incremental", protected: true, tags: ["early"] })
  .query((ctx) => `SELECT id FROM p.raw.${ctx.when(ctx.incremental(), "recent", "history")}`);
publish("second", { type: "table" }).query((ctx) => `SELECT word AS risky FROM ${ctx.ref("first")}`);
publish("third", { type: "view" }).query((ctx) => `SELECT * FROM ${ctx.ref("second")}`);
assert("check").query((ctx) => `SELECT id FROM ${ctx.ref("kept")} WHERE id IS NULL`);
"""
ALL_COMPLETE = dict.fromkeys(["p.d", "p.d.first", "p.d.kept", "p.d.second", "p.d.third", "p.d.check"], "COMPLETE")
HISTORY = ["p.raw.history"]
RECENT = ["p.raw.recent"]

on_each_version = pytest.mark.parametrize("version", CLI_VERSIONS)


@pytest.fixture
def version():
    return CURRENT_VERSION


@pytest.fixture
def warehouse(monkeypatch, version):
    with DataformWarehouse(version, location="EU") as server:
        for name, value in server.env.items():
            monkeypatch.setenv(name, value)
        yield server


@pytest.fixture
def project(tmp_path, warehouse):
    directory = tmp_path / "my project"
    (directory / "definitions").mkdir(parents=True)
    settings = "defaultProject: p\ndefaultDataset: d\ndefaultAssertionDataset: d\ndefaultLocation: US\n"
    write_file(directory / "workflow_settings.yaml", settings)
    write_file(directory / "package.json", "{}")
    write_file(directory / "definitions/all.js", DEFINITIONS)
    return warehouse.prepare_project(directory)


def add_incremental_tables(warehouse):
    warehouse.add_table("p.d.first", {"word": "STRING", "id": "INTEGER"})
    warehouse.add_table("p.d.kept", {"id": "INTEGER"})


def start_wrapper(project, *args, options=None):
    """Start `bq-lineage run`, which by default writes events.jsonl beside the project."""
    options = options or ["--to", project.parent / "events.jsonl"]
    command = [sys.executable, "-m", "bq_lineage", "run", project, *options, "--", *args]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, start_new_session=True)


def index_final_events(events):
    """Check that each run has one START and then one final event, and return the final events by job name."""
    types_by_run = {}
    for event in events:
        types_by_run.setdefault(event["run"]["runId"], []).append(event["eventType"] == "START")
    assert all(types == [True, False] for types in types_by_run.values())
    return {event["job"]["name"]: event for event in events if event["eventType"] != "START"}


def read_final_events(project):
    return index_final_events(parse_events((project.parent / "events.jsonl").read_text()))


def get_statuses(events):
    return {name: event["eventType"] for name, event in events.items()}


def get_inputs(event):
    return [dataset["name"] for dataset in event["inputs"]]


def get_external_query_id(event):
    return event["run"]["facets"]["externalQuery"]["externalQueryId"]


def get_identity(event):
    facets = event["run"]["facets"]
    return event["eventType"], event["run"]["runId"], facets.get("parent"), facets.get("externalQuery")


def run_and_replay(project, *args, exit_code=0):
    """Wrap a run, and check that its saved output gives the same runs. Return the final events and stderr."""
    process = start_wrapper(project, *args)
    stdout, stderr = process.communicate()
    assert process.returncode == exit_code, stderr
    events = read_final_events(project)
    replay = run_cli("dataform", project, "--results", write_file(project.parent / "run.log", stdout + stderr))
    assert replay.exit_code == 0, replay.stderr
    replayed_events = index_final_events(parse_events(replay.stdout))
    assert {name: get_identity(event) for name, event in replayed_events.items()} == {
        name: get_identity(event) for name, event in events.items()
    }
    return events, stderr


def wait_until(condition):
    deadline = time.monotonic() + 90
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@on_each_version
def test_first_run_reports_every_action_in_the_location_of_its_job(project, warehouse, version):
    events, stderr = run_and_replay(project)
    assert get_statuses(events) == ALL_COMPLETE
    assert "Events: 12 sent. Actions: 5 reported." in stderr
    jobs = {
        "{projectId}.{location}.{jobId}".format(**job["jobReference"]).lower(): job for job in warehouse.jobs.values()
    }
    assert "create or replace view `p.d.check`" in get_job_sql(jobs[get_external_query_id(events["p.d.check"])])
    assert "`p.d.second` as" in get_job_sql(jobs[get_external_query_id(events["p.d.second"])])
    locations = {event["run"]["facets"]["bq_lineage"]["location"] for event in events.values()}
    assert locations == {"us" if version == CURRENT_VERSION else "eu"}
    assert get_inputs(events["p.d.first"]) == HISTORY


@on_each_version
def test_incremental_run_reports_the_incremental_query(project, warehouse):
    add_incremental_tables(warehouse)
    events, _ = run_and_replay(project)
    assert get_statuses(events) == ALL_COMPLETE
    assert get_inputs(events["p.d.first"]) == RECENT


@on_each_version
def test_full_refresh_rebuilds_only_unprotected_tables(project, warehouse):
    add_incremental_tables(warehouse)
    events, _ = run_and_replay(project, "--full-refresh")
    assert (get_inputs(events["p.d.first"]), get_inputs(events["p.d.kept"])) == (HISTORY, RECENT)


@needs_dataform
def test_override_protected_rebuilds_protected_tables(project, warehouse):
    add_incremental_tables(warehouse)
    events, _ = run_and_replay(project, "--full-refresh", "--override-protected")
    assert get_inputs(events["p.d.kept"]) == HISTORY


@on_each_version
def test_failed_table_fails_the_parent_run_and_keeps_stream_and_exit_code(project, warehouse):
    warehouse.errors = {"risky": "Division by zero"}
    events, stderr = run_and_replay(project, exit_code=1)
    expected = {**ALL_COMPLETE, "p.d": "FAIL", "p.d.second": "FAIL"}
    del expected["p.d.third"]
    assert get_statuses(events) == expected
    assert events["p.d.second"]["run"]["facets"]["errorMessage"]["message"] == "bigquery error: Division by zero"
    assert ("creation failed" in stderr, "Table created" in stderr) == (True, False)
    assert "Actions: 4 reported, 1 skipped (1 not run)." in stderr


@on_each_version
def test_failed_assertion_fails_the_parent_run(project, warehouse):
    warehouse.violations = {"check": 2}
    events, _ = run_and_replay(project, exit_code=1)
    assert get_statuses(events) == {**ALL_COMPLETE, "p.d": "FAIL", "p.d.check": "FAIL"}


@on_each_version
def test_retried_action_has_one_run_with_its_successful_job(project, warehouse):
    warehouse.transient_errors = {"risky": "Backend error"}
    events, _ = run_and_replay(project, "--action-retry-limit", "1")
    assert get_statuses(events) == ALL_COMPLETE
    _, retry = (job for job in warehouse.submitted_jobs if "risky" in get_job_sql(job))
    assert get_external_query_id(events["p.d.second"]).endswith(retry["jobReference"]["jobId"])


@on_each_version
def test_selection_counts_the_other_actions_as_not_selected(project):
    events, stderr = run_and_replay(project, "--tags", "early")
    assert events.keys() == {"p.d", "p.d.first", "p.d.kept"}
    assert "Actions: 2 reported, 3 skipped (3 not selected)." in stderr


@on_each_version
@pytest.mark.parametrize("args", [["--dry-run"], ["--dry-run", "--json"]], ids=" ".join)
def test_dry_run_has_no_events(project, args):
    write_file(project / "definitions/jit.js", 'publish("jit", { type: "table" }).jitCode(async () => "SELECT 1");')
    events, stderr = run_and_replay(project, *args)
    assert events == {}
    assert "1 dry run" in stderr


@on_each_version
def test_json_option_gives_exact_times_and_executed_sql_where_supported(project, warehouse, version):
    add_incremental_tables(warehouse)
    for index in range(40):  # the result is then larger than a pipe's buffer
        write_file(project / f"definitions/padding_{index}.sqlx", f"SELECT '{'x' * 2000}'")
    process = start_wrapper(project, "--json")
    stdout, stderr = process.communicate()
    assert process.returncode == 0
    events = read_final_events(project)
    if version != CURRENT_VERSION:
        assert (events, warehouse.submitted_jobs, "ran no action" in stderr) == ({}, [], True)
        return
    assert get_statuses(events).items() >= ALL_COMPLETE.items()
    [result] = (action for action in json.loads(stdout)["actions"] if action["target"]["name"] == "first")
    first = events["p.d.first"]
    assert first["job"]["facets"]["sql"]["query"] == result["tasks"][0]["compiledSql"]
    assert get_inputs(first) == RECENT
    end_time = round(datetime.fromisoformat(first["eventTime"]).timestamp() * 1000)
    assert end_time % 2**32 == result["timing"]["endTimeMillis"]["low"] % 2**32
    replay = run_cli("dataform", project, "--results", write_file(project.parent / "result.json", stdout), "--fetch")
    assert index_final_events(parse_events(replay.stdout)) == events


@on_each_version
def test_jit_action_gets_its_edges_from_its_job(project):
    write_file(
        project / "definitions/all.js",
        'publish("jit", { type: "table" }).jitCode(async () => "SELECT id FROM p.raw.t");',
    )
    events, _ = run_and_replay(project)
    assert get_inputs(events["p.d.jit"]) == ["p.raw.t"]


@needs_dataform
@pytest.mark.parametrize("graph_args", [["compile"], ["run", "--build-only"]], ids=" ".join)
def test_actions_that_are_new_in_3_5_have_their_edges(project, warehouse, graph_args):
    write_file(
        project / "definitions/all.js",
        """
        const SOURCE = "SELECT id, price * 2 AS total FROM p.raw.t";
        publish("extended", { type: "incremental", onSchemaChange: "EXTEND", uniqueKey: ["id"] })
          .query(SOURCE).preOps("DECLARE n INT64").postOps("INSERT p.d.log (id) SELECT id FROM p.raw.audit");
        publish("lake", { type: "table", lakehouse: { catalog: "my-cat", namespace: "ns" } }).query(SOURCE);
        publish("jit", { type: "incremental", onSchemaChange: "SYNCHRONIZE" }).jitCode(`async () => "${SOURCE}"`);
        operate("tidy (daily) [v2]@1").queries(["DELETE p.raw.a WHERE true -- first", "SELECT 1"]);
        """,
    )
    entities = [{"name": "Lake", "source": "p.d.extended", "primary_key": ["id"]}]
    model = {"version": "0.2.0.dev0/google", "semantic_model": [{"name": "social", "entities": entities}]}
    write_file(project / "definitions/graph.yaml", json.dumps(model))
    for name in ("p.d.extended", "p.d.jit"):
        warehouse.add_table(name, {"id": "INTEGER"})
    command, *options = graph_args
    graph = write_file(project / "graph.json", warehouse.run_dataform(command, project, *options, "--json").stdout)
    for args, jit_inputs in ((["--json"], ["p.raw.t"]), ([], [])):
        results = write_file(project / "results", warehouse.run_dataform("run", project, *args).stdout)
        output = run_cli("dataform", graph, "--results", results)
        assert output.exit_code == 0, output.stderr
        events = index_final_events(parse_events(output.stdout))
        assert {name: get_inputs(event) for name, event in events.items()} == {
            "p.d": [],
            "p.d.extended": ["p.raw.t"],
            "p.d.extended.p.d.log": ["p.raw.audit"],
            "p.my-cat.ns.lake": ["p.raw.t"],
            "p.d.jit": jit_inputs,
            "p.d.social": ["p.d.extended"],
            "p.d.tidy (daily) [v2]@1": [],
        }
        for name in ("p.d.extended", "p.my-cat.ns.lake", *(["p.d.jit"] if jit_inputs else [])):
            columns = events[name]["outputs"][0]["facets"]["columnLineage"]["fields"]
            assert [source["field"] for source in columns["total"]["inputFields"]] == ["price"]


@on_each_version
@pytest.mark.parametrize(
    ("send_signal", "number", "exit_codes"),
    [(os.kill, signal.SIGINT, {1}), (os.killpg, signal.SIGINT, {1, 130}), (os.kill, signal.SIGTERM, {143})],
    ids=["SIGINT", "Ctrl-C", "SIGTERM"],
)
def test_signal_reaches_dataform_and_aborts_the_parent_run(project, warehouse, send_signal, number, exit_codes):
    warehouse.blocked_sql = "risky"
    process = start_wrapper(project, "--actions", "first", "second")
    assert any(line == "Running...\n" for line in process.stdout), "output is forwarded during the run"
    assert warehouse.is_blocked.wait(60)
    send_signal(process.pid, number)
    _, stderr = process.communicate()
    assert (process.returncode in exit_codes, "Traceback" in stderr) == (True, False), stderr
    assert get_statuses(read_final_events(project)) == {"p.d": "ABORT", "p.d.first": "COMPLETE"}


@on_each_version
def test_flush_after_sigkill_delivers_the_finished_actions(project, warehouse, tmp_path):
    warehouse.blocked_sql = "risky"
    state_directory = tmp_path / "state"
    with FakeBackend(fault=lambda request: FakeResponse(503)) as backend:
        options = ["--to", backend.url, "--state", state_directory]
        process = start_wrapper(project, "--actions", "first", "second", options=options)
        wait_until(lambda: any('"COMPLETE"' in batch.read_text() for batch in state_directory.glob("outbox/*/*.jsonl")))
        os.killpg(process.pid, signal.SIGKILL)
        process.communicate()
        backend.fault = None
        assert run_cli("flush", *options).exit_code == 0
        assert sorted((event["job"]["name"], event["eventType"]) for event in backend.events) == [
            ("p.d", "START"),
            ("p.d.first", "COMPLETE"),
            ("p.d.first", "START"),
        ]


@needs_dataform
@pytest.mark.parametrize(
    "options",
    [
        ["--to", "ftp://host"],
        ["--to", "absent/events.jsonl"],
        ["--to", "events.jsonl", "--schemas", "absent.json"],
        ["--to", "events.jsonl", "--state", "s3://bucket"],
        ["--to", "http://127.0.0.1:1", "--state", "my project/package.json"],
    ],
    ids=" ".join,
)
def test_invalid_option_exits_2_before_dataform_starts(project, warehouse, monkeypatch, options):
    monkeypatch.chdir(project.parent)
    result = run_cli("run", project, *options)
    assert (result.exit_code, result.stdout, warehouse.submitted_jobs) == (2, "", [])


@on_each_version
def test_graph_is_compiled_with_the_options_of_the_run(project, warehouse, capfd):
    warehouse.write_credentials(project / "other.json", project="payer")
    args = ["--vars", "word=a b", "--schemaSuffix=pr7", "--credentials=other.json", "--full-refresh"]
    before = datetime.now(UTC)
    command = DataformCommand(project, [*args, "--actions", "first"], tally=Tally())
    exit_code = command.execute()
    parent, first = command.build_final_runs()
    assert (exit_code, parent.status, command.credentials.project) == (0, "COMPLETE", "payer")
    assert first.action.target.name == "p.d_pr7.first"
    assert first.statements == ("SELECT 'a b' AS word, id FROM p.raw.history",)
    assert (first.is_incremental, first.project) == (False, "payer")
    assert "d_pr7.first" in get_job_sql(warehouse.jobs["payer", first.job_ids[0]])
    assert before < parent.start_time <= first.start_time <= first.end_time <= parent.end_time < datetime.now(UTC)
    assert "\x1b[32mTable created: " in capfd.readouterr().out


@needs_dataform
def test_delivery_failure_keeps_exit_code_and_prints_a_working_recovery_command(project, monkeypatch):
    monkeypatch.chdir(project.parent)
    events_file = project.parent / "events.jsonl"
    events_file.symlink_to("/dev/full")
    options = ["--to", "events.jsonl", "--tag", "team:data", "--tag", "password:hunter2", "--select", "first"]
    process = start_wrapper(project, options=options)
    stdout, stderr = process.communicate()
    assert (process.returncode, "hunter2" in stderr) == (0, False)
    write_file(project.parent / "run.log", stdout)
    events_file.unlink()
    assert run_cli(*shlex.split(stderr.rpartition("Then run: bq-lineage")[2])).exit_code == 0
    events = parse_events(events_file.read_text())
    assert {event["job"]["name"] for event in events} == {"p.d", "p.d.first"}
    assert all({"key": "team", "value": "data", "source": "USER"} in e["run"]["facets"]["tags"]["tags"] for e in events)


@needs_dataform
def test_uuid7_ids_of_early_events_match_final_events(project, monkeypatch):
    monkeypatch.setenv("BQ_LINEAGE_RUN_ID_VERSION", "7")
    process = start_wrapper(project)
    _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    events = read_final_events(project)
    assert {uuid.UUID(event["run"]["runId"]).version for event in events.values()} == {7}
    assert events["p.d.first"]["run"]["facets"]["parent"]["run"]["runId"] == events["p.d"]["run"]["runId"]


@needs_dataform
def test_run_that_never_starts_has_only_its_exit_code(project, caplog):
    command = DataformCommand(project, ["--no-such-option"], tally=Tally())
    assert (command.execute(), command.build_final_runs()) == (1, [])
    assert "ran no action" in caplog.text


@needs_dataform
def test_graph_mismatch_does_not_fail_the_run(project):
    write_file(project / "definitions/all.js", 'publish(`t${Date.now()}`).query("SELECT 1");')
    process = start_wrapper(project)
    _, stderr = process.communicate()
    assert (process.returncode, read_final_events(project)) == (0, {})
    assert "The lineage of this run is incomplete" in stderr


def test_missing_cli_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(LineageError, match="`dataform` command was not found"):
        DataformCommand(FIXTURES / "shop", [], tally=Tally())


@needs_dataform
def test_live_jobs_with_graph_give_same_runs_as_the_wrapper(project):
    def summarize_actions(events):
        return {name: (event["run"]["runId"], get_inputs(event)) for name, event in events.items() if name != "p.d"}

    start_wrapper(project).communicate()
    result = run_cli("jobs", "--since", "1h", "--graph", project, "--project", "acme-billing")
    assert result.exit_code == 0, result.stderr
    live_actions = summarize_actions(index_final_events(parse_events(result.stdout)))
    assert live_actions == summarize_actions(read_final_events(project))
    assert len(live_actions) == 5
