"""Check cloudbuild.yaml, the Dockerfile and docs/cloud-run.md without Google Cloud or Docker."""

import json
import re
import shlex
import subprocess
from base64 import b64decode, b64encode
from collections import defaultdict
from importlib.resources import files
from string import Template
from types import SimpleNamespace

import jsonschema
import pytest
import yaml

from bq_lineage.sources.dataform.hosted.resource_names import read_invocation_name
from tests.command import run_cli
from tests.fakes.lineage import FakeLineage
from tests.fakes.storage import FakeStorage
from tests.fakes.warehouse import FakeWarehouse
from tests.integrations.examples import ROOT, read_doc_examples
from tests.integrations.reported import ReportedEvents
from tests.spec import validate_events

BUILD_CONFIG = yaml.safe_load((ROOT / "cloudbuild.yaml").read_text())
GCLOUD_STUB = """#!/bin/sh
{ printf "'%s' " "$@"; echo; } >> "$COMMAND_LOG"
case "$*" in
  "builds get-default-service-account"*) echo projects/123/serviceAccounts/123-compute@developer.gserviceaccount.com;;
  "logging sinks describe"*) echo serviceAccount:log-sink@example.com;;
  "storage buckets describe"*) exit 1;;
esac
"""


def load_api_schema(api_name, schema_name):
    """Convert an API's discovery document to a JSON Schema that rejects unknown fields, as the service does."""

    def convert_schema(definition):
        if "$ref" in definition:
            return {"$ref": f"#/$defs/{definition['$ref']}"}
        schema = {key: definition[key] for key in ("type", "enum") if definition.get(key, "any") != "any"}
        if definition.get("format") == "google-duration":
            schema["pattern"] = r"^\d+(\.\d+)?s$"
        if "items" in definition:
            schema["items"] = convert_schema(definition["items"])
        if definition["type"] == "object":
            schema["properties"] = {
                name: convert_schema(field) for name, field in definition.get("properties", {}).items()
            }
            schema["additionalProperties"] = "additionalProperties" in definition and convert_schema(
                definition["additionalProperties"]
            )
        return schema

    document = json.loads((files("googleapiclient") / f"discovery_cache/documents/{api_name}.json").read_text())
    return {
        "$ref": f"#/$defs/{schema_name}",
        "$defs": {name: convert_schema(definition) for name, definition in document["schemas"].items()},
    }


def get_step_arguments(step_id):
    """Return the arguments of `step_id` after substitution. An unknown substitution raises, as it fails a build."""
    values = {"PROJECT_ID": "acme-billing", "BUILD_ID": "build-1"}
    for name, value in BUILD_CONFIG["substitutions"].items():
        values[name] = Template(value).substitute(values)
    (step,) = [step for step in BUILD_CONFIG["steps"] if step["id"] == step_id]
    return [Template(argument).substitute(values) for argument in step["args"]]


DEPLOY_OPTIONS = dict(argument.split("=", 1) for argument in get_step_arguments("deploy") if argument.startswith("--"))


def test_build_config_matches_cloud_build_schema():
    schema = load_api_schema("cloudbuild.v1", "Build")
    jsonschema.validate(BUILD_CONFIG, schema)
    for invalid_fields in ({"steps": [{"wait_for": []}]}, {"timeout": "30m"}, {"options": {"logging": "CLOUD"}}):
        with pytest.raises(jsonschema.ValidationError):
            jsonschema.validate(BUILD_CONFIG | invalid_fields, schema)


def test_image_is_tested_built_and_pushed_before_deployment():
    assert [step["id"] for step in BUILD_CONFIG["steps"] if "waitFor" not in step] == [
        "test",
        "build",
        "push",
        "deploy",
    ]
    assert f"--tag={DEPLOY_OPTIONS['--image']}" in get_step_arguments("build")
    assert DEPLOY_OPTIONS["--image"] in get_step_arguments("push")


def test_image_copies_allowed_files_and_runs_as_non_root_without_shell():
    instructions = [
        line.split(maxsplit=1) for line in (ROOT / "Dockerfile").read_text().splitlines() if line[:1].isalpha()
    ]
    copied_paths = {
        name
        for instruction, operands in instructions
        if instruction == "COPY" and "--from" not in operands
        for name in operands.split()[:-1]
    }
    allowed_paths = {line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")}
    assert copied_paths == allowed_paths
    assert all((ROOT / name).exists() for name in copied_paths)
    last_operands = dict(instructions)
    assert (int(last_operands["USER"]) > 0, json.loads(last_operands["ENTRYPOINT"])) == (True, ["bq-lineage"])
    assert last_operands["FROM"] == BUILD_CONFIG["steps"][0]["name"]


@pytest.fixture
def gcloud_commands(tmp_path):
    """The arguments of each gcloud command in the page's examples, recorded by a stub executable."""
    (gcloud := tmp_path / "gcloud").write_text(GCLOUD_STUB)
    gcloud.chmod(0o755)
    env = {"PATH": f"{tmp_path}:/usr/bin:/bin", "PROJECT": "acme-billing", "COMMAND_LOG": tmp_path / "commands"}
    script = "".join(read_doc_examples("cloud-run.md", "bash"))
    subprocess.run(["bash", "-euc", script], env=env, capture_output=True, check=True)
    return [shlex.split(line) for line in env["COMMAND_LOG"].read_text().splitlines()]


def test_each_account_is_granted_the_roles_that_it_needs(gcloud_commands):
    roles_by_member = defaultdict(set)
    for arguments in gcloud_commands:
        if "add-iam-policy-binding" in arguments:
            options = dict(argument.split("=", 1) for argument in arguments if argument.startswith("--"))
            resource = arguments[arguments.index("add-iam-policy-binding") + 1]
            roles_by_member[options["--member"].partition("@")[0]].add((options["--role"], resource))
    assert roles_by_member["serviceAccount:123-compute"] == {
        ("roles/storage.objectViewer", "gs://acme-billing_cloudbuild"),
        ("roles/artifactregistry.writer", "acme-billing"),
        ("roles/logging.logWriter", "acme-billing"),
        ("roles/run.developer", "acme-billing"),
        ("roles/iam.serviceAccountUser", DEPLOY_OPTIONS["--service-account"]),
    }
    assert ("roles/run.developer", "bq-lineage") in roles_by_member["serviceAccount:bq-lineage-trigger"]
    assert roles_by_member["serviceAccount:log-sink"] == {("roles/pubsub.publisher", "dataform-invocations")}
    role_table = (ROOT / "docs" / "cloud-run.md").read_text().partition("## Minimum IAM roles")[2]
    assert all(f"`{role}`" in role_table for roles in roles_by_member.values() for role, _ in roles)


def test_trigger_workflow_sends_valid_request_for_invocation_in_log_entry(gcloud_commands, tmp_path):
    (deploy_arguments,) = [arguments for arguments in gcloud_commands if arguments[:2] == ["workflows", "deploy"]]
    source_path = next(argument for argument in deploy_arguments if argument.startswith("--source=")).partition("=")[2]
    parse_step, execute_step = yaml.safe_load((ROOT / source_path).read_text())["main"]["steps"]
    body = execute_step["execute_job"]["args"]["body"]
    jsonschema.validate(body, load_api_schema("run.v2", "GoogleCloudRunV2RunJobRequest"))
    assert body["overrides"]["containerOverrides"] == [{"args": ["dataform", "${invocation}"]}]

    entry_text = json.dumps(
        {
            "logName": "projects/acme/logs/dataform.googleapis.com%2Fworkflow_invocation_completion",
            "resource": {"labels": {"resource_container": "123", "location": "us-east1", "repository_id": "shop"}},
            "jsonPayload": {"workflowInvocationId": "17-a"},
        }
    )
    (tmp_path / "entry.json").write_text(entry_text)

    def parse_json(text):
        return json.loads(text, object_hook=lambda members: SimpleNamespace(**members))

    # These Workflows expressions are also valid Python.
    variables = {
        "event": parse_json(json.dumps({"data": {"message": {"data": b64encode(entry_text.encode()).decode()}}})),
        "json": SimpleNamespace(decode=parse_json),
        "base64": SimpleNamespace(decode=b64decode),
        "text": SimpleNamespace(split=str.split),
    }
    for assignment in parse_step["parse_entry"]["assign"]:
        variables |= {name: eval(expression[2:-1], variables) for name, expression in assignment.items()}
    assert variables["invocation"] == read_invocation_name(tmp_path / "entry.json") is not None


def test_request_that_disables_automatic_lineage_matches_api_schema():
    (command,) = read_doc_examples("cloud-run.md", "sh")
    schema = load_api_schema("datalineage.v1", "GoogleCloudDatacatalogLineageConfigmanagementV1Config")
    jsonschema.validate(json.loads(shlex.split(command)[-1]), schema)


def test_docs_create_required_resources_and_list_all_substitutions(gcloud_commands):
    def get_resource_name(*command):
        return next(
            arguments[len(command)] for arguments in gcloud_commands if tuple(arguments[: len(command)]) == command
        )

    assert DEPLOY_OPTIONS["--service-account"].startswith(
        get_resource_name("iam", "service-accounts", "create") + "@acme-billing."
    )
    assert f"BQ_LINEAGE_STATE={get_resource_name('storage', 'buckets', 'create')}/" in DEPLOY_OPTIONS["--set-env-vars"]
    assert DEPLOY_OPTIONS["--image"].split("/")[2] == get_resource_name("artifacts", "repositories", "create")
    assert get_resource_name("run", "jobs", "execute") == get_step_arguments("deploy")[3]
    documented_substitutions = re.findall(r"`(_[A-Z_]+)`", (ROOT / "docs" / "cloud-run.md").read_text())
    assert set(documented_substitutions) == set(BUILD_CONFIG["substitutions"])


def test_two_tasks_send_each_event_once_and_backfill_sends_no_duplicates(gcloud_commands):
    backfill_arguments = next(
        argument for arguments in gcloud_commands for argument in arguments if argument.startswith("--args=jobs")
    ).removeprefix("--args=")
    with FakeWarehouse() as bigquery, FakeStorage(["acme-billing-bq-lineage"]) as storage, FakeLineage() as lineage:
        for number in range(8):
            bigquery.create_client().query_and_wait(f"INSERT `p.d.t{number}` (id) SELECT id FROM `p.d.source`")
        env = {**bigquery.env, **storage.env, "BQ_LINEAGE_ENDPOINT": lineage.endpoint}
        env |= dict(pair.split("=", 1) for pair in DEPLOY_OPTIONS["--set-env-vars"].split(","))

        def run_task(arguments, task_index, task_count):
            task_env = {
                "CLOUD_RUN_JOB": "bq-lineage",
                "CLOUD_RUN_TASK_INDEX": task_index,
                "CLOUD_RUN_TASK_COUNT": task_count,
            }
            result = run_cli(*arguments.split(","), env=env | task_env)
            assert result.exit_code == 0, result.stderr
            assert all("severity" in json.loads(line) for line in result.stderr.splitlines())
            return len(lineage.calls)

        first_task_call_count = run_task(DEPLOY_OPTIONS["--args"], "0", "2")
        total_call_count = run_task(DEPLOY_OPTIONS["--args"], "1", "2")
        assert 0 < first_task_call_count < total_call_count == 16 == run_task(backfill_arguments, "0", "1")
        assert ReportedEvents(validate_events(lineage.events)).edges == {
            ("p.d.source", f"p.d.t{number}") for number in range(8)
        }
