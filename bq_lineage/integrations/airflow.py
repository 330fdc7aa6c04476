"""A callback that reports a Dataform invocation's actions under the Airflow task that ran it or waited for it."""

import logging
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Unpack

if TYPE_CHECKING:  # Airflow parses DAG files repeatedly, so slow imports are deferred until a task has ended.
    from bq_lineage.model import Parent
    from bq_lineage.runtime.options import IntegrationOptions, IntegrationSettings

log = logging.getLogger("bq_lineage")

_CALLBACK_TIMEOUT_FRACTION = 0.75
"""The part of Airflow's callback timeout to use. The provider needs the rest to send the task's own final event."""
_SAVE_RESERVE_SECONDS = 1.0
"""The time that is reserved for writing undelivered events to the outbox."""


def report_dataform(**options: Unpack["IntegrationOptions"]) -> Callable[..., None]:
    """Return a callback for `on_success_callback`, `on_failure_callback`, `on_retry_callback` or `post_execute`.

    The callback ignores tasks other than Dataform's and never raises. See docs/airflow.md for `options`.
    """

    def report_dataform_lineage(context: Mapping[str, Any], result: object = None) -> None:
        _call_and_log_errors(lambda: _report_task(context["ti"], options))

    return report_dataform_lineage


def _call_and_log_errors(function: Callable[[], None], recovery_hint: str = "") -> None:
    try:
        function()
    except Exception as error:
        from bq_lineage.tracking.recovery import log_error

        log_error("Dataform lineage was not reported", error)
        if recovery_hint:
            log.error("%s", recovery_hint)


def _report_task(task_instance: Any, options: "IntegrationOptions") -> None:
    from bq_lineage.integrations import airflow_task

    start_time = time.monotonic()
    if not airflow_task.should_report_task(task_instance):
        return

    from bq_lineage.runtime.options import resolve_destinations

    has_destination = bool(resolve_destinations(options))
    if not airflow_task.is_lineage_enabled(task_instance, has_destination=has_destination):
        return
    invocation_name = airflow_task.get_invocation_name(task_instance)
    if invocation_name is None or airflow_task.is_reported(task_instance, invocation_name):
        return

    config = None if has_destination else airflow_task.get_openlineage_config()
    settings = _resolve_task_settings(task_instance, options, config)
    parent = airflow_task.get_task_run(task_instance)
    callback_timeout = airflow_task.get_callback_timeout(task_instance)
    deadline = None if callback_timeout is None else start_time + callback_timeout * _CALLBACK_TIMEOUT_FRACTION
    recovery_options = "--wait 1h --run-id-version 7" if settings.run_id_version == 7 else "--wait 1h"
    recovery_command = f"bq-lineage dataform {invocation_name} {recovery_options}"
    recovery_hint = f"To report it, run `{recovery_command}` with the same destination."
    emitted = threading.Event()

    def report_invocation() -> None:
        if _emit_invocation(invocation_name, settings, config, parent, deadline):
            emitted.set()
        else:
            log.warning(
                "The invocation has not ended: a later sensor with this callback will report it. %s", recovery_hint
            )

    # Airflow kills a callback that exceeds its timeout, and the task's own final event would be lost with it.
    worker = threading.Thread(
        target=_call_and_log_errors, args=(report_invocation, recovery_hint), name="bq-lineage", daemon=True
    )
    worker.start()
    worker.join(None if deadline is None else max(0, deadline - time.monotonic()))
    if worker.is_alive():
        log.error("Reporting Dataform lineage timed out. Increase [core] task_success_overtime. %s", recovery_hint)
    elif emitted.is_set() and not settings.dry_run:
        airflow_task.mark_reported(task_instance, invocation_name)


def _resolve_task_settings(
    task_instance: Any, options: "IntegrationOptions", config: Mapping[str, Any] | None
) -> "IntegrationSettings":
    """Combine `options` with the task's credentials, the DAG's tags and any `EmitterTransport` settings in `config`."""
    from bq_lineage.integrations import airflow_task
    from bq_lineage.integrations.airflow_transport import TRANSPORT_TYPE, parse_transport_options
    from bq_lineage.runtime.options import resolve_settings

    options = {**options, "credentials": options.get("credentials") or airflow_task.get_credentials(task_instance)}
    if config and config.get("transport", {}).get("type") == TRANSPORT_TYPE:
        # The transport's project and location are the destination of Airflow's events, not where Dataform's jobs ran.
        options = {**parse_transport_options(config["transport"]), "project": None, "location": None, **options}
    settings = resolve_settings(options)
    return replace(settings, tags=airflow_task.get_dag_tags(task_instance) + settings.tags)


def _emit_invocation(
    invocation_name: str,
    settings: "IntegrationSettings",
    config: Mapping[str, Any] | None,
    parent: "Parent",
    deadline: float | None,
) -> bool:
    """Emit the events of `invocation_name`. Return False if it has not ended, and so has no events yet."""
    from bq_lineage.integrations.airflow_transport import log_undelivered_events
    from bq_lineage.pipeline import read_dataform
    from bq_lineage.runtime.summary import log_dry_run
    from bq_lineage.tally import Tally

    tally = Tally()
    builder = settings.create_builder(parent)
    with settings.create_emitter(config=config) as emitter:
        for run in read_dataform(
            invocation_name,
            project=settings.project,
            location=settings.location,
            credentials=settings.credentials,
            tally=tally,
        ):
            emitter.emit(builder.build(run))
        timeout = None if deadline is None else max(0, deadline - time.monotonic() - _SAVE_RESERVE_SECONDS)
        report = emitter.close(timeout)
    log_undelivered_events(report)
    if settings.dry_run:
        log_dry_run(report)
    elif report.built:
        log.info(
            "Dataform lineage of %s: %d events sent, %d already sent, %d waiting, %d rejected.",
            invocation_name,
            report.sent,
            report.already_sent,
            report.waiting,
            report.rejected,
        )
    return not tally.unfinished
