"""Query Airflow and its Google and OpenLineage providers about the task instance that a callback received."""

import os
from importlib.util import find_spec
from typing import Any

from bq_lineage.errors import LineageError
from bq_lineage.model import Parent, Tags
from bq_lineage.sources.dataform.hosted.resource_names import parse_resource_name
from bq_lineage.spec import parse_tags

_CREATE_OPERATOR_NAME = "DataformCreateWorkflowInvocationOperator"
_SENSOR_NAMES = {"DataformWorkflowInvocationStateSensor", "DataformWorkflowInvocationActionStateSensor"}
_INVOCATION_LINK_XCOM_KEY = "dataform_workflow_invocation_config"


def _get_operator_class_names(task: Any) -> set[str]:
    """Return the names of the operator class of `task` and its bases. Names avoid importing Google's provider."""
    operator_class = task.operator_class
    return {base.__name__ for base in operator_class.__mro__} if isinstance(operator_class, type) else set()


def should_report_task(task_instance: Any) -> bool:
    """Return whether `task_instance` is a Dataform operator, or a Dataform sensor that will not be retried.

    A retried operator creates a new invocation, but a retried sensor polls the same one and reports it later.
    """
    class_names = _get_operator_class_names(task_instance.task)
    is_sensor = bool(class_names & _SENSOR_NAMES)
    return _CREATE_OPERATOR_NAME in class_names or (is_sensor and task_instance.state != "up_for_retry")


def is_lineage_enabled(task_instance: Any, *, has_destination: bool) -> bool:
    """Return whether the OpenLineage provider's settings enable lineage for `task_instance`.

    The provider also considers itself disabled when it has no transport. That is an error unless `has_destination`.
    """
    if find_spec("airflow.providers.openlineage") is None:
        raise LineageError("The callback requires apache-airflow-providers-openlineage. Install it with Airflow.")
    from airflow.configuration import conf as airflow_conf
    from airflow.providers.openlineage import conf
    from airflow.providers.openlineage.utils import utils

    disabled_flags = (
        airflow_conf.get("openlineage", "disabled", fallback=""),
        os.environ.get("OPENLINEAGE_DISABLED", ""),
    )
    if any(str(flag).strip().lower() in ("true", "t", "1") for flag in disabled_flags):
        return False
    task = task_instance.task
    if find_spec("airflow.providers.openlineage.utils.emission_policy"):  # the policy includes the two settings below
        from airflow.providers.openlineage.utils.emission_policy import resolve_task_emission_policy

        is_enabled = resolve_task_emission_policy(task, task_instance.dag_id, task_instance.task_id).emit
    else:
        is_enabled = utils.is_selective_lineage_enabled(task) and not utils.is_operator_disabled(task)
    if is_enabled and conf.is_disabled() and not has_destination:
        raise LineageError("No destination is set. Pass to= to report_dataform, or set [openlineage] transport.")
    return bool(is_enabled)


def get_openlineage_config() -> dict[str, Any] | None:
    """Return the config that the provider passes to its client. With None, both clients read the environment."""
    from airflow.providers.openlineage.plugins.adapter import OpenLineageAdapter

    config: dict[str, Any] | None = OpenLineageAdapter().get_openlineage_config()
    return config


def get_invocation_name(task_instance: Any) -> str | None:
    """Return the resource name of the invocation of `task_instance`, or None if it failed before creating one."""
    task = task_instance.task
    if _CREATE_OPERATOR_NAME not in _get_operator_class_names(task):
        invocation_id = task.workflow_invocation_id
    else:
        # A failed task has no return value, but it has this link. Airflow 3 stores the link as a console URL.
        link = task_instance.xcom_pull(
            task_ids=task_instance.task_id, key=_INVOCATION_LINK_XCOM_KEY, map_indexes=task_instance.map_index
        )
        if not link:
            return None
        invocation_id = link["workflow_invocation_id"] if isinstance(link, dict) else link.split("?")[0].split("/")[-1]
    project = task.project_id or _create_hook(task).project_id
    repository = f"projects/{project}/locations/{task.region}/repositories/{task.repository_id}"
    invocation_name = parse_resource_name(f"{repository}/workflowInvocations/{invocation_id or '?'}")
    if invocation_name is None:
        raise LineageError(
            f"Task {task.task_id} does not specify a valid invocation. Check its templates and arguments."
        )
    return invocation_name


def _create_hook(task: Any) -> Any:
    from airflow.providers.google.cloud.hooks.dataform import DataformHook

    return DataformHook(gcp_conn_id=task.gcp_conn_id, impersonation_chain=task.impersonation_chain)


def get_credentials(task_instance: Any) -> Any:
    """Return the credentials from the connection and impersonation chain of `task_instance`."""
    return _create_hook(task_instance.task).get_credentials()


def _get_reported_xcom_key(invocation_name: str) -> str:
    return f"bq_lineage_reported_{invocation_name.rpartition('/')[2]}"


def mark_reported(task_instance: Any, invocation_name: str) -> None:
    """Record in XCom that `task_instance` has reported `invocation_name`."""
    task_instance.xcom_push(key=_get_reported_xcom_key(invocation_name), value=True)


def is_reported(task_instance: Any, invocation_name: str) -> bool:
    """Return whether a task of this DAG run has reported `invocation_name`, which an operator and its sensors share."""
    for task in task_instance.task.dag.tasks:
        if _get_operator_class_names(task) & {_CREATE_OPERATOR_NAME, *_SENSOR_NAMES}:
            xcom_value = task_instance.xcom_pull(task_ids=task.task_id, key=_get_reported_xcom_key(invocation_name))
            if xcom_value is True or any(xcom_value or ()):  # a mapped task has one value for each instance
                return True
    return False


class _FinishedTaskInstance:
    """A proxy with the try number of the finished attempt, from which the run id is derived.

    Before Airflow 2.10, a finished task instance has the number of its next attempt.
    """

    def __init__(self, task_instance: Any) -> None:
        self._task_instance = task_instance
        self.try_number = task_instance.prev_attempted_tries

    def __getattr__(self, name: str) -> Any:
        return getattr(self._task_instance, name)


def get_task_run(task_instance: Any) -> Parent:
    """Return the run that the provider reports for `task_instance`, with its root run if the provider has one."""
    import airflow
    from airflow.providers.openlineage.plugins import macros

    if airflow.__version__.startswith("2.9."):
        task_instance = _FinishedTaskInstance(task_instance)
    namespace = macros.lineage_job_namespace()
    root = None
    if hasattr(macros, "lineage_root_run_id"):
        has_root_namespace = hasattr(macros, "lineage_root_job_namespace")
        root = Parent(
            macros.lineage_root_run_id(task_instance),
            macros.lineage_root_job_namespace(task_instance) if has_root_namespace else namespace,
            macros.lineage_root_job_name(task_instance),
        )
    return Parent(macros.lineage_run_id(task_instance), namespace, macros.lineage_job_name(task_instance), root)


def get_dag_tags(task_instance: Any) -> Tags:
    """Return the sorted tags of the DAG of `task_instance`."""
    return parse_tags(sorted(task_instance.task.dag.tags or ()))


def get_callback_timeout(task_instance: Any) -> float | None:
    """Return the seconds after which Airflow kills a callback, or None for `post_execute`, which has no limit."""
    from airflow.configuration import conf

    if task_instance.state in (None, "running"):
        return None
    return float(conf.get("core", "task_success_overtime", fallback=20))
