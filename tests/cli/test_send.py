"""The commands that deliver events: their output, exit codes and recovery."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import pytest

from tests.cli.output import get_stdout_lines, get_usage_error
from tests.command import run_cli
from tests.fakes.lineage import FakeLineage, GrpcFault
from tests.spec import parse_events
from tests.work import FIXTURES, SHOP_ARGUMENTS, get_column_sources, get_final_events, get_table_edges

GRAPH = FIXTURES / "graph.json"
JOBS = FIXTURES / "jobs"
EVENT_TIME_ARGUMENTS = ("--event-time", "2027-01-02 03:00")


def get_google_arguments(server):
    return "--to", "gcp", "--endpoint", server.endpoint


def test_output_is_independent_of_hash_seed():
    def run_with_hash_seed(seed):
        command = [sys.executable, "-m", "bq_lineage", "dataform", *SHOP_ARGUMENTS, *EVENT_TIME_ARGUMENTS]
        return subprocess.run(
            command, env={**os.environ, "PYTHONHASHSEED": seed}, capture_output=True, check=True
        ).stdout

    first = run_with_hash_seed("1")
    assert first == run_with_hash_seed("2")
    assert {event["eventTime"] for event in parse_events(first.decode())} == {"2027-01-02T03:00:00.000Z"}


def test_utf16_graph_on_stdin_gives_same_events_as_file():
    assert get_stdout_lines(
        "dataform", "-", *EVENT_TIME_ARGUMENTS, input=GRAPH.read_text().encode("utf-16")
    ) == get_stdout_lines("dataform", GRAPH, *EVENT_TIME_ARGUMENTS)


def test_run_reported_twice_is_sent_once():
    with FakeLineage() as server:
        first, second = (run_cli("dataform", *SHOP_ARGUMENTS, *get_google_arguments(server)) for _ in range(2))
    event_count = len(get_stdout_lines("dataform", *SHOP_ARGUMENTS))
    assert (first.exit_code, first.stdout, len(server.calls)) == (0, "", event_count)
    assert f"{event_count} sent" in first.stderr
    assert f"0 sent, {event_count} already sent" in second.stderr


def test_added_schemas_resend_only_final_events(tmp_path):
    (tmp_path / "copy.sql").write_text("INSERT `acme.d.copy` (id) SELECT * FROM `acme.d.source`")
    (tmp_path / "acme.d.source.json").write_text('[{"name": "source_id", "type": "INTEGER"}]')
    with FakeLineage() as server:
        arguments = ("sql", tmp_path / "copy.sql", "--declared", "--location", "US", *get_google_arguments(server))
        run_cli(*arguments)
        result = run_cli(*arguments, "--schemas", tmp_path / "acme.d.source.json")
    assert "1 updated" in result.stderr
    assert [event["eventType"] for event in server.events] == ["START", "COMPLETE", "COMPLETE"]


def test_sending_runs_without_results_to_a_server_requires_declared():
    with FakeLineage() as server:
        result = run_cli("dataform", GRAPH, *get_google_arguments(server))
        assert (result.exit_code, server.calls) == (2, [])
        assert "--declared" in result.stderr
        assert run_cli("dataform", GRAPH, "--declared", *get_google_arguments(server)).exit_code == 0
    assert server.events


def test_outage_leaves_events_in_outbox_and_flush_sends_them():
    with FakeLineage(lambda call: GrpcFault()) as server:
        result = run_cli("dataform", *SHOP_ARGUMENTS, "--timeout", "0.3", *get_google_arguments(server))
        assert result.exit_code == 75
        server.fault = None
        command = result.stderr.rpartition("bq-lineage ")[2].split()
        assert (command[0], run_cli(*command).exit_code) == ("flush", 0)
    assert len(server.events) == len(get_stdout_lines("dataform", *SHOP_ARGUMENTS))


def test_rejected_event_exits_with_1_and_other_events_are_delivered():
    def reject_one_action(call):
        return GrpcFault("INVALID_ARGUMENT") if call.event["job"]["name"].endswith(".stg_orders") else None

    with FakeLineage(reject_one_action) as server:
        result = run_cli("dataform", *SHOP_ARGUMENTS, *get_google_arguments(server))
    assert result.exit_code == 1
    assert len(server.events) == len(get_stdout_lines("dataform", *SHOP_ARGUMENTS)) - 2


def test_missing_credentials_give_a_short_error():
    result = run_cli("dataform", *SHOP_ARGUMENTS, "--to", "gcp", "--endpoint", "localhost:1")
    assert result.exit_code == 2
    assert "credentials" in result.stderr
    assert len(result.stderr.splitlines()) <= 2


def test_dry_run_counts_events_and_writes_no_files(tmp_path):
    result = run_cli("dataform", *SHOP_ARGUMENTS, "--dry-run", "--to", tmp_path / "out", "--state", tmp_path / "state")
    assert f"{len(get_stdout_lines('dataform', *SHOP_ARGUMENTS))} built" in result.stderr
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    "command", [("dataform", *SHOP_ARGUMENTS), ("replay", JOBS), ("replay", JOBS, "--graph", GRAPH)]
)
def test_four_shards_partition_the_unsharded_output(command):
    task_envs = [{"CLOUD_RUN_TASK_INDEX": str(index), "CLOUD_RUN_TASK_COUNT": "4"} for index in range(4)]
    lines_by_shard = [get_stdout_lines(*command, "--shard", "auto", env=env) for env in task_envs]
    assert sorted(line for shard_lines in lines_by_shard for line in shard_lines) == sorted(
        get_stdout_lines(*command, env=task_envs[1])
    )
    assert sum(map(bool, lines_by_shard)) > 1


def test_select_and_exclude_filter_actions_without_changing_events():
    selected_lines = get_stdout_lines("dataform", *SHOP_ARGUMENTS, "--select", "stg_*", "--exclude", "*.stg_orders")
    names = [name.rpartition(".")[2] for name in get_final_events(map(json.loads, selected_lines[2:]))]
    assert names
    assert all(name.startswith("stg_") and name != "stg_orders" for name in names)
    assert set(selected_lines) < set(get_stdout_lines("dataform", *SHOP_ARGUMENTS))
    assert "No action has the tag or name nightlyy" in run_cli("dataform", GRAPH, "--select", "nightlyy").stderr


def test_options_are_read_from_environment_variables():
    env = {"BQ_LINEAGE_FINAL_ONLY": "1", "BQ_LINEAGE_TAG": "team:data", "BQ_LINEAGE_SQL": "omit"}
    for event in parse_events("\n".join(get_stdout_lines("replay", JOBS, env=env))):
        assert event["eventType"] != "START"
        assert event["run"]["facets"]["tags"]["tags"][0]["value"] == "data"
        assert "sql" not in event["job"]["facets"]


def test_cloud_run_requires_a_destination_and_logs_json():
    result = run_cli("replay", JOBS, env={"CLOUD_RUN_JOB": "lineage"})
    assert (result.exit_code, result.stdout, json.loads(result.stderr)["severity"]) == (2, "", "ERROR")


def test_cloud_run_reports_local_outbox_as_not_saved():
    with FakeLineage(lambda call: GrpcFault()) as server:
        result = run_cli(
            "dataform", *SHOP_ARGUMENTS, "--timeout", "0.2", *get_google_arguments(server), env={"CLOUD_RUN_JOB": "j"}
        )
    assert result.exit_code == 75
    assert "not saved" in json.loads(result.stderr.splitlines()[-1])["message"]


def test_sigterm_saves_pending_events():
    with FakeLineage(lambda call: GrpcFault()) as server:
        command = [sys.executable, "-m", "bq_lineage", "dataform", *SHOP_ARGUMENTS, *get_google_arguments(server)]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            while len({call.request_id for call in server.calls}) < 2 or len(server.calls) < 40:
                assert process.poll() is None
                time.sleep(0.05)
            process.send_signal(signal.SIGTERM)
            assert process.wait() == 75
        server.fault = None
        assert run_cli("flush").exit_code == 0
    assert len(server.events) == len(get_stdout_lines("dataform", *SHOP_ARGUMENTS))


def test_replay_passes_stored_events_through_unchanged(tmp_path):
    stored_events = get_stdout_lines("dataform", *SHOP_ARGUMENTS) + get_stdout_lines("replay", JOBS)
    assert sorted(get_stdout_lines("replay", "-", input="\n".join(stored_events))) == sorted(stored_events)


def test_replay_rejects_destination_inside_input_directory(tmp_path):
    get_stdout_lines("replay", JOBS, "--to", tmp_path / "events.jsonl")
    original_content = (tmp_path / "events.jsonl").read_text()
    assert run_cli("replay", tmp_path, "--to", tmp_path / "events.jsonl").exit_code == 2
    assert (tmp_path / "events.jsonl").read_text() == original_content


def test_tag_is_added_to_stored_events_without_replacing_existing_tags():
    stored_events = "\n".join(get_stdout_lines("replay", JOBS, "--tag", "team:data"))
    for event in parse_events(
        "\n".join(get_stdout_lines("replay", "-", "--tag", "team:other", "--tag", "space:7", input=stored_events))
    ):
        assert [tag["value"] for tag in event["job"]["facets"]["tags"]["tags"]] == ["data", "7"]


def test_check_reads_graph_from_stdin():
    assert get_stdout_lines("check", "-", input=GRAPH.read_text()) == get_stdout_lines("check", GRAPH)


def test_sql_files_resolve_tables_of_earlier_files_and_are_named_by_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "etl").mkdir()
    (tmp_path / "etl/1.sql").write_text("CREATE TABLE a AS SELECT x FROM raw.t;\r\n", encoding="utf-8-sig")
    (tmp_path / "etl/2.sql").write_text("SELECT FROM FROM;\nCREATE TABLE b AS SELECT * FROM a")
    events = get_final_events(parse_events("\n".join(get_stdout_lines("sql", "etl", "--dataset", "p.d"))))
    assert get_table_edges(events.values()) == {("p.raw.t", "p.d.a"), ("p.d.a", "p.d.b")}
    assert get_column_sources(events["etl/2.sql"]) == {"x": {"p.d.a.x"}}
    assert events["etl/2.sql"]["run"]["facets"]["extractionError"]["errors"][0]["line"] == 1


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (("dataform", GRAPH, "--event-time", "02/01/2027"), "not a time such as"),
        (("dataform", GRAPH, "--shard", "4/4"), "0 to N-1"),
        (("dataform", GRAPH, "--since", "24h"), "hosted"),
        (("dataform", GRAPH, "--tag", "team"), "KEY:VALUE"),
        (("dataform", "absent.json"), "no such file"),
        (("jobs", "--since", "24"), "such as 24h"),
        (("dataform", GRAPH, "--to", "gpc"), "Use gcp for Google"),
        (("sql", GRAPH), "not plain SQL"),
        (("run", FIXTURES / "shop"), "No destination"),
    ],
)
def test_usage_error_names_the_cause(args, expected_message):
    assert expected_message in get_usage_error(*args)


@pytest.mark.parametrize(
    ("args", "expected_pattern"),
    [
        (("replay", JOBS, "--select", "daily"), r"--select daily: .* requires --graph\."),
        (("sql", "-", "--dataset", "d"), r"--dataset d: .* if --project is set\."),
        (("dataform", GRAPH, "--since", "24h"), "--since: requires a hosted repository"),
        (("dataform", GRAPH, "--rate", "-1"), r"--rate -1\.0: must be"),
    ],
)
def test_invalid_argument_is_reported_as_an_option(args, expected_pattern):
    assert re.search(expected_pattern, get_usage_error(*args))


def test_doctor_reports_invalid_argument_as_an_option(tmp_path):
    result = run_cli("doctor", "--to", "gpc", "--state", tmp_path)
    assert result.exit_code == 1
    assert "--to gpc: " in result.stderr


def test_importing_cli_loads_no_slow_dependency():
    program = "import sys, bq_lineage.cli; print(*{name.partition('.')[0] for name in sys.modules})"
    imported_packages = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"sqlglot", "pydantic", "fsspec", "rich", "grpc", "openlineage", "orjson"} & set(imported_packages)
