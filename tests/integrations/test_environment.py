import json

import pytest

from bq_lineage.environment import get_task_shard, is_cloud_run, read_parent_from_environment
from bq_lineage.errors import LineageError
from bq_lineage.model import Parent

TASK = Parent("0190a1b2-0000-7000-8000-000000000001", "airflow", "nightly.load")
DAG = Parent("0190a1b2-0000-7000-8000-000000000002", "airflow", "nightly")


def make_facet(run):
    return {"run": {"runId": run.run_id}, "job": {"namespace": run.namespace, "name": run.name}}


def format_parent_id(run):
    return f"{run.namespace}/{run.name}/{run.run_id}"


def test_defaults_are_no_parent_and_single_shard(caplog):
    assert (read_parent_from_environment(), is_cloud_run(), get_task_shard()) == (None, False, (0, 1))
    assert not caplog.records


@pytest.mark.parametrize("variable", ["CLOUD_RUN_JOB", "K_SERVICE", "CLOUD_RUN_WORKER_POOL"])
def test_jobs_services_and_worker_pools_are_cloud_run(monkeypatch, variable):
    monkeypatch.setenv(variable, "nightly")
    assert is_cloud_run()


def test_task_shard_comes_from_cloud_run_variables(monkeypatch):
    monkeypatch.setenv("CLOUD_RUN_TASK_INDEX", "3")
    monkeypatch.setenv("CLOUD_RUN_TASK_COUNT", "4")
    assert get_task_shard() == (3, 4)


@pytest.mark.parametrize(("index", "count"), [("4", "4"), ("-1", "4"), ("0", "0"), ("first", "4")])
def test_invalid_task_shard_raises_error(monkeypatch, index, count):
    monkeypatch.setenv("CLOUD_RUN_TASK_INDEX", index)
    monkeypatch.setenv("CLOUD_RUN_TASK_COUNT", count)
    with pytest.raises(LineageError, match="CLOUD_RUN_TASK_INDEX"):
        get_task_shard()


def test_id_variables_supply_parent_and_root(monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", format_parent_id(TASK) + "\n")
    monkeypatch.setenv("OPENLINEAGE_ROOT_PARENT_ID", format_parent_id(DAG))
    assert read_parent_from_environment() == TASK._replace(root=DAG)


def test_parent_namespace_may_be_a_url(monkeypatch):
    parent = TASK._replace(namespace="airflow://prod")
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", format_parent_id(parent))
    assert read_parent_from_environment() == parent


def test_context_takes_precedence_over_id_variables(monkeypatch):
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", format_parent_id(DAG))
    monkeypatch.setenv("OPENLINEAGE_CONTEXT", json.dumps({"parent": {**make_facet(TASK), "root": make_facet(DAG)}}))
    assert read_parent_from_environment() == TASK._replace(root=DAG)


@pytest.mark.parametrize(
    "context",
    ["{", "[]", '{"parent": 1}', '{"parent": {"run": {}}}', json.dumps({"parent": make_facet(Parent(1, 2, 3))})],
)
def test_invalid_context_is_logged_and_parent_id_is_used(monkeypatch, caplog, context):
    monkeypatch.setenv("OPENLINEAGE_CONTEXT", context)
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", format_parent_id(TASK))
    assert read_parent_from_environment() == TASK
    assert "OPENLINEAGE_CONTEXT is ignored" in caplog.text


@pytest.mark.parametrize("text", ["airflow/nightly", "airflow/nightly/42", f"a/b/c/{TASK.run_id}", f"//{TASK.run_id}"])
def test_invalid_parent_id_is_logged_and_ignored(monkeypatch, caplog, text):
    monkeypatch.setenv("OPENLINEAGE_PARENT_ID", text)
    assert read_parent_from_environment() is None
    assert "NAMESPACE/JOB/RUN_UUID" in caplog.text
