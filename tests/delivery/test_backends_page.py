"""Run the examples in docs/backends.md, with their hosts replaced by loopback servers."""

import json
import re
import shlex
import sys
from pathlib import Path

import pytest

from tests.command import run_cli
from tests.delivery.backends import assert_received_once_in_order, fail_first_requests, get_tags
from tests.fakes.backend import FakeBackend, FakeIam, FakeWatsonx
from tests.fakes.http import FakeResponse
from tests.fakes.kafka import FakeKafka
from tests.integrations.examples import ROOT, read_doc_examples
from tests.spec import parse_events

URL_COMMAND, BATCH_COMMAND, VARIABLES_COMMAND, WATSONX_COMMAND = read_doc_examples("backends.md", "bash")
COMPOSITE_CONFIG, KAFKA_CONFIG, TYPESCRIPT_CONFIG, WATSONX_CONFIG = read_doc_examples("backends.md", "yaml")
(PYTHON_EXAMPLE,) = read_doc_examples("backends.md", "python")
DATAFORM_COMMAND = URL_COMMAND.partition(" --to ")[0]
REPLAY_COMMAND = BATCH_COMMAND.partition(" --to ")[0]
TARGET_KEYS = ("database", "schema", "name")


@pytest.fixture(autouse=True)
def _working_directory_with_fixtures(tmp_path, monkeypatch):
    (tmp_path / "fixtures").symlink_to(ROOT / "fixtures")
    monkeypatch.chdir(tmp_path)


def replace_hosts(example, backend, iam=None):
    return re.sub(r"https://[\w.]+", lambda host: (iam if "iam" in host[0] else backend).url, example)


def run_command(command):
    arguments = shlex.split(command.replace("\\\n", ""))
    program_index = arguments.index("bq-lineage")
    result = run_cli(
        *arguments[program_index + 1 :], env=dict(word.split("=", 1) for word in arguments[:program_index])
    )
    assert result.exit_code == 0, result.stderr
    return parse_events(result.stdout)


def test_dataform_run_is_sent_to_url():
    with FakeBackend() as backend:
        assert run_command(replace_hosts(URL_COMMAND, backend)) == []
    assert sorted(map(json.dumps, backend.events)) == sorted(map(json.dumps, run_command(DATAFORM_COMMAND)))
    assert len(backend.events) > 20


def test_jobs_are_sent_in_batches():
    with FakeBackend() as backend:
        run_command(replace_hosts(BATCH_COMMAND, backend))
    assert {event["run"]["runId"] for event in backend.events} == {
        event["run"]["runId"] for event in run_command(REPLAY_COMMAND)
    }
    assert len(backend.requests) < len(backend.events)


def test_environment_variables_configure_backend():
    with FakeBackend(authorization="Bearer my-key") as backend:
        assert run_command(replace_hosts(VARIABLES_COMMAND, backend)) == []
    assert backend.events


def test_composite_sends_filtered_and_tagged_events_to_each_member():
    all_events = run_command(DATAFORM_COMMAND)
    with FakeBackend(authorization="Bearer my-key") as backend:
        Path("openlineage.yml").write_text(replace_hosts(COMPOSITE_CONFIG, backend))
        run_command(DATAFORM_COMMAND)
    expected = [event for event in all_events if "_assertions" not in event["job"]["name"]]
    assert 0 < len(expected) < len(all_events)
    assert_received_once_in_order(backend, expected)
    assert_received_once_in_order(backend, parse_events(Path("events.jsonl").read_text()))
    assert {get_tags(event, "run")["environment"] for event in backend.events} == {"production"}
    assert {request.headers["Content-Encoding"] for request in backend.requests} == {"gzip"}


def test_kafka_receives_unchanged_events_keyed_by_root_job(monkeypatch):
    expected = run_command(DATAFORM_COMMAND)
    monkeypatch.setitem(sys.modules, "confluent_kafka", kafka := FakeKafka())
    Path("openlineage.yml").write_text(KAFKA_CONFIG)
    run_command(DATAFORM_COMMAND)
    assert len(kafka.events) == len(expected)
    assert all(event in expected for event in kafka.events)
    root_job = expected[0]["job"]
    assert {record[:2] for record in kafka.records} == {("lineage", f"run:{root_job['namespace']}/{root_job['name']}")}


def test_typescript_config_file_is_read():
    expected = run_command(DATAFORM_COMMAND)
    with FakeBackend(authorization="Bearer my-key", fault=fail_first_requests(1, FakeResponse(503))) as backend:
        Path("openlineage.yaml").write_text(replace_hosts(TYPESCRIPT_CONFIG, backend))
        run_command(DATAFORM_COMMAND)
    assert_received_once_in_order(backend, expected)
    assert {request.headers["X-Team"] for request in backend.requests} == {"data"}


@pytest.mark.parametrize("batched", [True, False])
def test_watsonx_events_have_routing_tags_of_command_or_action(batched):
    graph = json.loads(Path("fixtures/graph.json").read_text())
    table = next(table for table in graph["tables"] if table["target"]["name"] == "customers")
    table["tags"] += ["ibm_project_id:other-project", "ibm_space_id:s1"]
    Path("graph.json").write_text(json.dumps(graph))
    command = WATSONX_COMMAND.replace("fixtures/graph.json", "graph.json")
    with FakeIam("my-key") as iam, FakeWatsonx(iam) as watsonx:
        Path("openlineage.yml").write_text(replace_hosts(WATSONX_CONFIG, watsonx, iam))
        run_command(command if batched else command.replace("--batch 50", ""))
    assert (bool(watsonx.batches), len(iam.requests)) == (batched, 1)
    action_events = [
        event for event in watsonx.events if event["job"]["name"] == ".".join(map(table["target"].get, TARGET_KEYS))
    ]
    assert len(action_events) == 2 < len(watsonx.events)
    for event in watsonx.events:
        for owner in ("run", "job"):
            assert get_tags(event, owner)["ibm_project_id"] == (
                "other-project" if event in action_events else "my-project"
            )
            assert get_tags(event, owner).get("ibm_space_id") == ("s1" if event in action_events else None)


def test_manually_built_event_is_sent():
    with FakeBackend() as backend:
        exec(replace_hosts(PYTHON_EXAMPLE, backend), {})
    (event,) = backend.events
    assert (event["eventType"], event["outputs"][0]["namespace"]) == ("COMPLETE", "gs://acme-out")
