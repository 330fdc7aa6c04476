"""Imported first by the tests' DAG files: points Google's Dataform operators at the loopback server."""

import os

import airflow
from airflow.providers.google.cloud.hooks.dataform import DataformClient, DataformHook


def _create_loopback_client(hook):
    options = {"api_endpoint": os.environ["DATAFORM_EMULATOR_HOST"]}
    return DataformClient(credentials=hook.get_credentials(), transport="rest", client_options=options)


DataformHook.get_dataform_client = _create_loopback_client

if airflow.__version__.startswith("2.9."):
    # In Airflow 2.9, `dags test` does not increment the try number as a worker does. The run id is derived from it.
    from airflow.models import dag

    _original_run_task = dag._run_task

    def _run_task_with_try_number(*, ti, session, **options):
        ti.state, ti._try_number = "running", ti._try_number + 1
        session.merge(ti)
        session.commit()
        _original_run_task(ti=ti, session=session, **options)

    dag._run_task = _run_task_with_try_number
