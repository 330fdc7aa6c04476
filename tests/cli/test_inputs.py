"""Files, pipes, globs and buckets give the same result, and invalid or oversized input is rejected."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import threading

import pytest

from tests.cli.output import get_stdout, get_usage_error
from tests.fakes.storage import FakeStorage
from tests.spec import parse_events
from tests.work import FIXTURES

GRAPH = FIXTURES / "graph.json"
LOG = FIXTURES / "run.log"
JOBS = FIXTURES / "jobs/resources.json"
EVENT_TIME_ARGUMENTS = ("--event-time", "2027-01-02")
COPY_SQL_TEMPLATE = "CREATE TABLE p.d.{} AS SELECT a FROM p.d.source"


def render_dot(*inputs, **options):
    return get_stdout("view", *inputs, "--format", "dot", **options)


@pytest.mark.parametrize(
    ("command", "file"),
    [
        (("dataform", *EVENT_TIME_ARGUMENTS), GRAPH),
        (("dataform", GRAPH, *EVENT_TIME_ARGUMENTS, "--results"), LOG),
        (("replay",), JOBS),
        (("view", "--format", "dot"), GRAPH),
        (("view", "--format", "dot"), JOBS),
    ],
)
def test_pipe_and_gzipped_stdin_give_same_output_as_file(command, file, tmp_path):
    expected = get_stdout(*command, file)
    pipe = tmp_path / "pipe"
    assert get_stdout(*command, "-", input=gzip.compress(file.read_bytes())) == expected
    os.mkfifo(pipe)
    padded_content = file.read_bytes() + b" " * 2**21  # longer than the prefix that input detection reads
    threading.Thread(target=pipe.write_bytes, args=(padded_content,), daemon=True).start()
    assert get_stdout(*command, pipe) == expected


def test_graphs_and_sql_are_detected_in_globs_buckets_and_stdin():
    assert render_dot(FIXTURES / "grap*.json") == render_dot(GRAPH)
    expected_dot = render_dot("-", input=COPY_SQL_TEMPLATE.format("t"))
    assert "source" in expected_dot
    with FakeStorage() as storage:
        storage.objects["acme-state/graph.json.gz"] = gzip.compress(GRAPH.read_bytes())
        storage.objects["acme-state/sql/t.sql"] = COPY_SQL_TEMPLATE.format("t").encode()
        assert render_dot("gs://acme-state/graph.json.gz", env=storage.env) == render_dot(GRAPH)
        assert render_dot("gs://acme-state/sql", env=storage.env) == expected_dot


def test_job_with_label_named_like_graph_key_is_detected_as_job():
    jobs = json.loads(JOBS.read_text())
    jobs[0] = {"configuration": None} | jobs[0]  # first, as `bq` sorts it
    jobs[0]["configuration"]["labels"] = {"tables": "many"}
    assert render_dot("-", input=json.dumps(jobs)) == render_dot(JOBS)


def test_uncompiled_sqlx_is_rejected_with_one_error():
    assert get_usage_error("check", FIXTURES / "shop/definitions").count("workflow_settings.yaml") == 1


def test_same_name_scripts_outside_working_directory_have_distinct_job_names(tmp_path):
    for name in ("eu", "us"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "load.sql").write_text(COPY_SQL_TEMPLATE.format(name))
    assert {event["job"]["name"] for event in parse_events(get_stdout("sql", tmp_path))} == {
        "eu/load.sql",
        "us/load.sql",
    }


def test_script_run_id_depends_on_default_dataset():
    run_ids = set()
    for dataset in ("p.dev", "p.prod"):
        events = parse_events(get_stdout("sql", "-", "--dataset", dataset, input="CREATE TABLE t AS SELECT a FROM s"))
        run_ids.add(events[0]["run"]["runId"])
    assert len(run_ids) == 2


def test_destination_that_is_also_an_input_is_rejected(tmp_path):
    graph = shutil.copy(GRAPH, tmp_path)
    log = shutil.copy(LOG, tmp_path)
    for target in (graph, log):
        assert "both an input and an output" in get_usage_error("dataform", graph, "--results", log, "--to", target)


def test_replay_rejects_stdout_redirected_to_an_input_file(tmp_path):
    shutil.copy(JOBS, tmp_path)
    with (tmp_path / "z.jsonl").open("w") as output_file:
        command = [sys.executable, "-m", "bq_lineage", "replay", tmp_path]
        process = subprocess.run(command, stdout=output_file, stderr=subprocess.PIPE, text=True)
    assert process.returncode == 2
    assert "both an input and an output" in process.stderr


@pytest.mark.parametrize(
    ("tables", "expected_message"),
    [
        pytest.param("{}," * 2_500_000 + "{}", "limit of 5,000,000 JSON values", id="values"),
        pytest.param('{"target": {"name": "t"}, "tags": [' + '"a",' * 100_000 + '"a"]}', "100,000 items", id="items"),
        pytest.param("{}," * 99_000 + "{}", "`tables.0.target` is missing", id="errors"),
        pytest.param("[" * 99 + "]" * 99, "limit of 100 levels", id="depth"),
    ],
)
def test_graph_exceeding_a_limit_is_rejected(tables, expected_message):
    assert expected_message in get_usage_error(
        "dataform", "-", input=f'{{"projectConfig": {{}}, "tables": [{tables}]}}'
    )


def test_results_exceeding_a_limit_are_rejected():
    assert "1,000,000 lines" in get_usage_error("dataform", GRAPH, "--results", "-", input="\n" * 1_000_001)
    bomb = gzip.compress(b" " * 2**22) * 1000
    assert "limit of 64 MiB" in get_usage_error("dataform", GRAPH, "--results", "-", input=bomb)


@pytest.mark.parametrize(
    ("args", "expected_message"),
    [
        (("replay", JOBS, "--exclude", "pii"), "--graph"),
        (("replay", ""), "A path is empty"),
        (("sql", "-", "--dataset", "p.d.t"), "must be PROJECT.DATASET"),
        (("dataform", "projects/acme/locations/us/shop"), "repositories/REPOSITORY"),
        (("run", FIXTURES, "--tags", "daily"), "after `--`"),
        (("run", FIXTURES, "--dry-run"), "`-- --dry-run`"),
        (("dataform", GRAPH, "--project", "projects/acme"), "such as acme-billing"),
        (("dataform", GRAPH, "--location", "United States"), "such as US"),
    ],
)
def test_invalid_or_misleading_option_is_rejected_with_a_fix(args, expected_message):
    assert expected_message in get_usage_error(*args)


def test_credentials_in_tags_are_masked():
    url = "https://ci:hunter2hunter2@git.example.com/shop.git"
    tags = ("--tag", f"repository:{url}", "--tag", "password:hunter2hunter2", "--tag", "owner:ada@example.com")
    env = {"OPENLINEAGE__TAGS__RUN__ORIGIN": url, "OPENLINEAGE__TAGS__JOB__SECRET": "hunter2hunter2"}
    stdout = get_stdout("replay", JOBS, *tags, env=env)
    assert "hunter2" not in stdout
    assert "ada@example.com" in stdout
    assert "git.example.com/shop.git" in stdout
