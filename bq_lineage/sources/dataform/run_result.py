"""Read a RunResult, whose statuses are numbers in the CLI's JSON and names in protobuf's JSON."""

from bq_lineage.sources.dataform import proto
from bq_lineage.sources.dataform.document import DataformDocument, validate_document
from bq_lineage.sources.dataform.results import ActionOutcome, OutcomeState, RunOutcome, format_unknown_status


def _index_statuses(*names: str) -> dict[str, str]:
    """Map the number and the name of each enum value to its name. Every enum starts with the same four values."""
    names = ("UNKNOWN", "RUNNING", "SUCCESSFUL", "FAILED", *names)
    return {key: name for number, name in enumerate(names) for key in (str(number), name)}


_RUN_STATUSES = _index_statuses("CANCELLED", "TIMED_OUT")
_ACTION_STATUSES = _index_statuses("SKIPPED", "DISABLED", "CANCELLED")
_TASK_STATUSES = _index_statuses("SKIPPED", "CANCELLED")
_STATES: dict[str | None, OutcomeState] = {
    "RUNNING": "unfinished",
    "SUCCESSFUL": "COMPLETE",
    "FAILED": "FAIL",
    "TIMED_OUT": "FAIL",
    "CANCELLED": "ABORT",
    "SKIPPED": "skipped",
    "DISABLED": "disabled",
}


def parse_run_result(document: DataformDocument, source_name: str, *, is_real_run: bool = False) -> RunOutcome:
    """Return the outcome in `document`. Pass `is_real_run` if the run is known not to be a dry run."""
    message = validate_document(proto.RunResultMessage, document, source_name)
    status = _RUN_STATUSES.get(message.status)
    sql_tasks = [task for action in message.actions for task in action.tasks if task.compiled_sql]
    # Before 3.5, only a dry run has `compiledSql`. A dry run creates no jobs.
    may_be_dry_run = bool(sql_tasks) and not any(task.job_id for task in sql_tasks) and not is_real_run
    outcome = RunOutcome(
        format="RunResult",
        state=_STATES.get(status),
        error="Run timed out." if status == "TIMED_OUT" else None,
        started=message.timing.start_time_millis,
        ended=message.timing.end_time_millis,
        is_dry_run=may_be_dry_run,
        lists_all_selected=status != "RUNNING",
        is_cli_3_5=bool(sql_tasks),
    )
    if may_be_dry_run:
        if not any(_TASK_STATUSES.get(task.status) == "SUCCESSFUL" for task in sql_tasks):
            outcome.unreadable.append(
                "every statement failed before BigQuery created a job, so the RunResult does not show whether this "
                "was a dry run. To report such a run, use `bq-lineage run` or save the log of `dataform run`."
            )
        return outcome
    if status is None:
        outcome.unreadable.append(format_unknown_status("the run", message.status))
    for action in message.actions:
        name = f"{action.target.dataset}.{action.target.name}"
        unknown_statuses = [task.status for task in action.tasks if task.status not in _TASK_STATUSES]
        if _ACTION_STATUSES.get(action.status) not in _STATES:
            unknown_statuses.insert(0, action.status)
        if unknown_statuses:
            outcome.unreadable.append(format_unknown_status(f"action {name}", unknown_statuses[0]))
        else:
            outcome.actions.append(_build_action_outcome(action, name))
    return outcome


def _build_action_outcome(action: proto.ActionResultMessage, name: str) -> ActionOutcome:
    state = _STATES[_ACTION_STATUSES[action.status]]
    # CLI 3.0 reports an action as successful when it is cancelled between two of its tasks.
    if state == "COMPLETE" and any(_TASK_STATUSES[task.status] == "SKIPPED" for task in action.tasks):
        state = "ABORT"
    return ActionOutcome(
        name=name,
        project=action.target.database or None,
        state=state,
        job_ids=tuple(task.job_id for task in action.tasks if task.job_id),
        error="; ".join(task.error_message for task in action.tasks if task.error_message) or None,
        statements=tuple(task.compiled_sql for task in action.tasks if task.compiled_sql),
        started=action.timing.start_time_millis,
        ended=action.timing.end_time_millis,
    )
