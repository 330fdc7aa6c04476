"""`bq-lineage run`: run Dataform and deliver its lineage. A lineage error never changes Dataform's exit code."""

import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from bq_lineage.cli.delivery_command import DeliveryCommand
from bq_lineage.cli.options import format_cli_error, get_max_worker_count
from bq_lineage.cli.terminal import log
from bq_lineage.errors import LineageError
from bq_lineage.model import Run
from bq_lineage.pipeline import InvocationAnalyzer
from bq_lineage.pipeline.stages import load_schemas
from bq_lineage.sources.dataform.cli.arguments import DataformArguments
from bq_lineage.sources.dataform.cli.command import DataformCommand


def run_and_report(project_directory: str, arguments: Sequence[str], delivery: DeliveryCommand) -> int:
    """Return Dataform's exit code. An invalid option raises LineageError before Dataform starts."""
    delivery.require_destination()
    delivery.check_state_directory()
    options = {"fetch": True, **delivery.reader_arguments}
    options["schemas"] = load_schemas(options.get("schemas"), options.get("project"))
    command = DataformCommand(
        project_directory,
        arguments,
        project=options.pop("project", None),
        location=options.pop("location", None),
        tally=delivery.tally,
    )
    analyzer = InvocationAnalyzer(credentials=command.credentials, workers=get_max_worker_count(), **options)
    emitter = delivery.create_emitter(command.credentials, project_directory)
    errors: list[Exception] = []

    def emit_finished_actions() -> None:
        if errors:
            return
        with _collect_error(errors):
            if partial_runs := command.poll_partial_runs():
                parent_run, *action_runs = partial_runs
                delivery.emit_start(emitter, parent_run)
                for run in analyzer.analyze_new_runs(action_runs, is_in_progress=True) if action_runs else ():
                    delivery.emit_run(emitter, run)

    runs: list[Run] = []
    recovery_hint = _format_recovery_hint(project_directory, arguments, runs, delivery)
    try:
        exit_code = command.execute(emit_finished_actions)
        with _collect_error(errors):
            runs = command.build_final_runs()
            recovery_hint = _format_recovery_hint(project_directory, arguments, runs, delivery)
        is_shutting_down = command.transcript.was_interrupted or any(run.status == "ABORT" for run in runs[:1])
        if is_shutting_down:  # only seconds may be left, and they are needed for sending
            analyzer.stop_fetching()
        with _collect_error(errors):
            if runs and runs[0].kind == "invocation":
                delivery.emit_start(emitter, runs[0])
        with _collect_error(errors):
            # The parent run comes last, so that its final event follows those of its actions.
            analyzed_runs = analyzer.analyze_invocations(sorted(runs, key=lambda run: run.kind == "invocation"))
            delivery.deliver_runs(emitter, analyzed_runs, recovery_hint, is_shutting_down=is_shutting_down)
    finally:
        with _collect_error(errors):
            delivery.finish_delivery(emitter, recovery_hint)
    if errors:
        _log_incomplete_lineage(errors[0], recovery_hint)
    return exit_code


@contextmanager
def _collect_error(errors: list[Exception]) -> Iterator[None]:
    """Suppress an exception in the block and append it to `errors`."""
    try:
        yield
    except Exception as error:
        errors.append(error)


def _log_incomplete_lineage(error: Exception, recovery_hint: str) -> None:
    message = "The lineage of this run is incomplete: %s %s"
    if isinstance(error, LineageError):
        log.error(message, format_cli_error(error), recovery_hint)
    else:
        log.error(message, f"{type(error).__name__} in bq-lineage.", recovery_hint, exc_info=error)


def _format_recovery_hint(
    project_directory: str, arguments: Sequence[str], runs: Sequence[Run], delivery: DeliveryCommand
) -> str:
    # Dataform's arguments are not repeated, because --vars can contain secrets.
    needs_graph_file = bool(DataformArguments(arguments).get_compile_arguments())
    command = [
        "bq-lineage",
        "dataform",
        "graph.json" if needs_graph_file else project_directory,
        "--results",
        "run.log",
    ]
    if runs:
        command += ["--event-time", runs[0].end_time.isoformat(timespec="seconds")]
        command += ["--project", runs[0].project] if runs[0].project else []
        command += ["--location", runs[0].location] if runs[0].location else []
    options = delivery.reader_arguments
    for option, patterns in (("--select", options["select"]), ("--exclude", options["exclude"])):
        for pattern in patterns:
            command += [option, pattern]
    command += ["--schemas", options["schemas"]] if "schemas" in options else []
    graph_hint = ", and `dataform compile --json` with this run's variables and suffixes as graph.json"
    return (
        f"Save Dataform's output above as run.log{graph_hint if needs_graph_file else ''}. "
        f"Then run: {shlex.join([*command, *delivery.format_delivery_options()])}"
    )
