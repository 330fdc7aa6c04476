"""A DAG with a task for each case. test_airflow.py runs it with `selective_enable` on."""

import os
from datetime import UTC, datetime, timedelta

from airflow import DAG
from airflow.models import BaseOperator
from airflow.providers.google.cloud.operators.dataform import DataformCreateWorkflowInvocationOperator
from airflow.providers.google.cloud.sensors.dataform import DataformWorkflowInvocationStateSensor
from airflow.providers.openlineage.utils.selective_enable import disable_lineage, enable_lineage
from google.cloud.dataform_v1beta1 import WorkflowInvocation

from bq_lineage.integrations.airflow import report_dataform

State = WorkflowInvocation.State
REPOSITORY = {"project_id": "acme-pipelines", "region": "us-central1", "repository_id": "shop"}
lineage = report_dataform()


class BuildOperator(DataformCreateWorkflowInvocationOperator):
    """The test identifies each task's invocation by the compilation result that it requests."""


class NoOpOperator(BaseOperator):
    def execute(self, context):
        pass


def create_build_task(task_id, **options):
    return BuildOperator(
        task_id=task_id, workflow_invocation={"compilation_result": task_id}, wait_time=0.05, **REPOSITORY, **options
    )


def create_sensor(task_id, build_task):
    invocation_id = f"{{{{ ti.xcom_pull(task_ids='{build_task.task_id}')['name'].split('/')[-1] }}}}"
    states = {"expected_statuses": {State.SUCCEEDED}, "failure_statuses": {State.FAILED}}
    build_task >> DataformWorkflowInvocationStateSensor(
        task_id=task_id, workflow_invocation_id=invocation_id, poke_interval=0.1, **states, **REPOSITORY
    )


with DAG(
    "cases",
    start_date=datetime(2026, 1, 1, tzinfo=UTC),
    schedule=None,
    default_args={"on_success_callback": lineage, "on_failure_callback": lineage, "on_retry_callback": lineage},
) as dag:
    create_sensor("watch_again", create_build_task("succeeds"))
    create_sensor("watch", create_build_task("starts", asynchronous=True))
    create_sensor("watch_failure", create_build_task("starts_failure", asynchronous=True))
    create_build_task("fails")
    create_build_task("retries", retries=1, retry_delay=timedelta(0))
    create_build_task("inside", post_execute=lineage)
    create_build_task("misconfigured", on_success_callback=report_dataform(to="ftp://nowhere"))
    create_build_task(
        "own_destination", on_success_callback=report_dataform(to=os.environ["OVERRIDE_PATH"], tags={"cost": "7"})
    )
    BuildOperator.partial(task_id="mapped", wait_time=0.05, **REPOSITORY).expand(
        workflow_invocation=[{"compilation_result": "mapped"}] * 2
    )
    NoOpOperator(task_id="other")
    excluded_task = create_build_task("excluded")

enable_lineage(dag)
disable_lineage(excluded_task)
