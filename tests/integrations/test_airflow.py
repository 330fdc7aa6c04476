"""The real Airflow, in the environment that AIRFLOW_ENV names, against loopback servers."""

import json
import os
import re
import shutil
import sqlite3
import subprocess
import sys
from collections import defaultdict
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

from bq_lineage.integrations.airflow import report_dataform
from tests.fakes.bigquery import FakeBigQuery
from tests.fakes.dataform_api import FakeDataform, load_shop_graph
from tests.fakes.lineage import FakeLineage
from tests.spec import parse_events, validate_events

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "airflow.md").read_text()
EXAMPLE = re.search(r"```python\n(.*?)```", PAGE, re.DOTALL)[1]
TRANSPORT = re.search(r"```ini\n\[openlineage\]\ntransport = (.*?)\n```", PAGE)[1]
VIRTUAL_ENVIRONMENT = os.environ.get("AIRFLOW_ENV")
needs_airflow = pytest.mark.skipif(not VIRTUAL_ENVIRONMENT, reason="AIRFLOW_ENV is not set")


class AirflowInstallation:
    def __init__(self, home):
        self.home = home
        self.settings = {
            "PATH": os.defpath,
            "HOME": str(home),
            "PYTHONPATH": str(home / "path"),
            "NO_GCE_CHECK": "true",
            "GOOGLE_APPLICATION_CREDENTIALS": str(home / "no-credentials.json"),
            "SCARF_ANALYTICS": "false",
            "OTEL_SDK_DISABLED": "true",
            "AIRFLOW_HOME": str(home),
            "AIRFLOW__CORE__LOAD_EXAMPLES": "False",
            "AIRFLOW__CORE__HOSTNAME_CALLABLE": "socket.gethostname",
            "AIRFLOW__CORE__TASK_SUCCESS_OVERTIME": "300",
            "AIRFLOW__OPENLINEAGE__EXECUTION_TIMEOUT": "120",
            "AIRFLOW__USAGE_DATA_COLLECTION__ENABLED": "False",
            "AIRFLOW_CONN_GOOGLE_CLOUD_DEFAULT": json.dumps(
                {"conn_type": "google_cloud_platform", "extra": {"is_anonymous": True}}
            ),
        }
        for directory in ("path", "dags"):
            (home / directory).mkdir()
        shutil.copy(ROOT / "tests" / "fakes" / "airflow_loopback.py", home / "path")
        assert self.run_command("db", "migrate").returncode == 0

    def run_command(self, *args, **settings):
        program = Path(VIRTUAL_ENVIRONMENT).absolute() / "bin" / "airflow"
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 300}
        return subprocess.run([program, *args], env=self.settings | settings, cwd=self.home, **options)

    def run_dag(self, dag, code, dataform, **settings):
        """Run `airflow dags test` on `code`. Return its log and the final state of each task."""
        (self.home / "dags" / "dag.py").write_text(f"import airflow_loopback\n{code}")
        with FakeBigQuery() as bigquery:
            log = self.run_command("dags", "test", dag, **dataform.env, **bigquery.env, **settings).stdout
        latest_run_sql = "SELECT run_id FROM dag_run ORDER BY id DESC LIMIT 1"
        with closing(sqlite3.connect(self.home / "airflow.db")) as database:
            task_states_sql = (
                f"SELECT task_id, state FROM task_instance WHERE run_id = ({latest_run_sql}) ORDER BY try_number"
            )
            states = dict(database.execute(task_states_sql))
        print(log)
        return log, states


@pytest.fixture(scope="module")
def airflow(tmp_path_factory):
    return AirflowInstallation(tmp_path_factory.mktemp("airflow"))


@pytest.fixture
def dataform():
    with FakeDataform() as server:
        yield server


def make_file_transport_settings(path):
    return {"AIRFLOW__OPENLINEAGE__TRANSPORT": json.dumps({"type": "file", "log_file_path": str(path), "append": True})}


def filter_dataform_events(events):
    return validate_events(event for event in events if event["job"]["namespace"] == "dataform")


def get_parent_facet(event):
    return event["run"]["facets"]["parent"]


def get_job_tags(event):
    return {tag["key"]: tag["value"] for tag in event["job"]["facets"]["tags"]["tags"]}


@pytest.fixture(scope="module")
def cases(airflow):
    graph = load_shop_graph()
    graph |= {
        "tables": graph["tables"][:1],
        "operations": [],
        "assertions": [],
        "notebooks": [],
        "dataPreparations": [],
    }
    invocations, events, override_path = (
        defaultdict(list),
        airflow.home / "cases.jsonl",
        airflow.home / "override.jsonl",
    )
    with FakeDataform() as dataform:
        compilation = dataform.add_compilation(graph)

        def create_invocation(task):
            fails = task in ("fails", "starts_failure") or (task == "retries" and not invocations[task])
            states = {"monthly_revenue": "FAILED"} if fails else {}
            invocations[task].append(dataform.add_invocation(compilation, states=states, polls=3))
            return invocations[task][-1]

        dataform.on_create = create_invocation
        code = Path(__file__).with_name("airflow_cases.py").read_text()
        settings = {
            "AIRFLOW__OPENLINEAGE__SELECTIVE_ENABLE": "True",
            "OVERRIDE_PATH": str(override_path),
            **make_file_transport_settings(events),
        }
        log, states = airflow.run_dag("cases", code, dataform, **settings)
    all_events = [json.loads(line) for line in events.read_text().splitlines()]
    reported = defaultdict(list)
    for event in filter_dataform_events(all_events):
        if event["job"]["name"] == "acme-pipelines.shop" and event["eventType"] != "START":
            reported[get_parent_facet(event)["job"]["name"].removeprefix("cases.")].append(event)
    return SimpleNamespace(
        log=log, states=states, all_events=all_events, reported=reported, override_path=override_path
    )


@needs_airflow
def test_each_invocation_is_reported_once_by_first_task_to_see_it_end(cases):
    assert {task: [event["eventType"] for event in events] for task, events in cases.reported.items()} == {
        "succeeds": ["COMPLETE"],
        "watch": ["COMPLETE"],
        "watch_failure": ["FAIL"],
        "fails": ["FAIL"],
        "retries": ["FAIL", "COMPLETE"],
        "inside": ["COMPLETE"],
        "mapped": ["COMPLETE", "COMPLETE"],
    }
    identities = [(event["run"]["runId"], event["eventType"]) for event in filter_dataform_events(cases.all_events)]
    assert len(set(identities)) == len(identities) == 9 * 4


@needs_airflow
def test_parent_is_provider_run_of_same_attempt(cases):
    starts = {event["run"]["runId"]: event["job"] for event in cases.all_events if event["eventType"] == "START"}
    parents = [get_parent_facet(event) for events in cases.reported.values() for event in events]
    assert len({parent_facet["run"]["runId"] for parent_facet in parents}) == 9
    for parent_facet in parents:
        assert parent_facet["job"].items() <= starts[parent_facet["run"]["runId"]].items()


@needs_airflow
def test_lineage_error_is_logged_and_fails_no_task(cases):
    assert {task for task, state in cases.states.items() if state != "success"} == {"fails", "watch_failure"}
    assert cases.log.count("Dataform lineage was not reported") == 1
    assert "not a destination" in cases.log
    assert "bq-lineage dataform projects/acme-pipelines/" in cases.log


@needs_airflow
def test_explicit_destination_overrides_provider_transport(cases):
    events = parse_events(cases.override_path.read_text())
    assert get_parent_facet(events[0])["job"]["name"] == "cases.own_destination"
    assert [get_job_tags(event)["cost"] for event in events] == ["7"] * 4


@needs_airflow
def test_docs_examples_send_task_and_actions_to_google(airflow, dataform):
    with FakeLineage() as google:
        settings = {
            "AIRFLOW_VAR_SHOP_COMPILATION": dataform.add_compilation(),
            "AIRFLOW__OPENLINEAGE__TRANSPORT": TRANSPORT,
            "BQ_LINEAGE_ENDPOINT": google.endpoint,
        }
        assert airflow.run_dag("shop", EXAMPLE, dataform, **settings)[1] == {"build": "success"}
    task = [event for event in google.events if event["job"]["name"] == "shop.build"]
    assert [event["eventType"] for event in task] == ["START", "COMPLETE"]
    final_events = {
        event["job"]["name"]: event
        for event in filter_dataform_events(google.events)
        if event["eventType"] == "COMPLETE"
    }
    orders, invocation = final_events["acme-analytics.shop.orders"], final_events["acme-pipelines.shop"]
    assert get_parent_facet(orders)["run"]["runId"] == invocation["run"]["runId"]
    assert get_parent_facet(invocation)["run"]["runId"] == task[0]["run"]["runId"]
    assert (
        get_parent_facet(orders)["root"]["run"]["runId"]
        == get_parent_facet(task[0]).get("root", get_parent_facet(invocation))["run"]["runId"]
    )
    assert {"nightly": "true", "team": "finance"}.items() <= get_job_tags(orders).items()
    assert "revenue" in orders["outputs"][0]["facets"]["columnLineage"]["fields"]
    assert orders["run"]["facets"]["externalQuery"]["externalQueryId"].startswith("acme-pipelines.us.")


@needs_airflow
@pytest.mark.parametrize("disabled", [True, False])
def test_explicit_destination_is_used_unless_provider_is_disabled(airflow, dataform, tmp_path, disabled):
    settings = {
        "AIRFLOW_VAR_SHOP_COMPILATION": dataform.add_compilation(),
        "AIRFLOW__OPENLINEAGE__DISABLED": str(disabled),
        "BQ_LINEAGE_TO": str(tmp_path / "events.jsonl"),
    }
    assert airflow.run_dag("shop", EXAMPLE, dataform, **settings)[1] == {"build": "success"}
    assert (tmp_path / "events.jsonl").exists() != disabled


@needs_airflow
def test_blocked_callback_times_out_before_task_final_event(airflow, dataform, tmp_path):
    dataform.inject_fault(":query", 60, times=100)
    settings = {"AIRFLOW_VAR_SHOP_COMPILATION": dataform.add_compilation(), "AIRFLOW__CORE__TASK_SUCCESS_OVERTIME": "8"}
    log, states = airflow.run_dag(
        "shop", EXAMPLE, dataform, **settings, **make_file_transport_settings(tmp_path / "events.jsonl")
    )
    assert states == {"build": "success"}
    assert re.search("timed out.*bq-lineage dataform projects/", log)
    events = [json.loads(line) for line in (tmp_path / "events.jsonl").read_text().splitlines()]
    assert [event["eventType"] for event in events if event["job"]["name"] == "shop.build"] == ["START", "COMPLETE"]


def test_invalid_context_is_logged_and_not_raised(caplog):
    report_dataform()({})
    assert "Dataform lineage was not reported" in caplog.text


def test_creating_callback_imports_no_slow_dependency():
    code = "import sys, bq_lineage.integrations.airflow as a; a.report_dataform(to='gcp'); print(*sys.modules)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.split()
    assert not {"sqlglot", "pydantic", "grpc", "openlineage"} & set(loaded)
