"""The commands that read runs and deliver their events."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from bq_lineage.cli import options as shared_options
from bq_lineage.cli.options import combine_options, declare_option, get_max_worker_count, make_pair_parser
from bq_lineage.errors import LineageError

if TYPE_CHECKING:
    from bq_lineage.cli.delivery_command import DeliveryCommand
    from bq_lineage.credentials import CredentialsConfig
    from bq_lineage.model import Event, Run

_COMMON_OPTIONS = combine_options(shared_options.SCHEMAS, shared_options.DELIVERY, shared_options.EVENTS)
_GRAPH = declare_option(
    "--graph", metavar="GRAPH.json", help="Report the jobs that built this graph's actions as those actions."
)


def _create_delivery(options: dict[str, Any], *, count_actions: bool = False) -> DeliveryCommand:
    from bq_lineage.cli.delivery_command import DeliveryCommand

    return DeliveryCommand(count_actions=count_actions, **options)


def _filter_files(paths: Iterable[str]) -> list[str]:
    return [path for path in paths if os.path.isfile(path)]


def _check_outputs_are_not_inputs(input_paths: Iterable[str | None], to: Sequence[str]) -> None:
    """Raise UsageError if a file in `to` is also an input. Appending would corrupt it, or make reading endless."""
    from bq_lineage.sources.files import expand_paths

    output_paths = ("/dev/stdout" if target == "-" else target.removeprefix("file://") for target in to or ["-"])
    output_files = [path for path in output_paths if os.path.isfile(path)]
    if not output_files:
        return
    for path in input_paths:
        if not path or "://" in path:
            continue
        with suppress(LineageError):  # the reader reports an invalid path
            for file in expand_paths([path]):
                if os.path.isfile(file) and any(os.path.samefile(file, output_file) for output_file in output_files):
                    raise click.UsageError(f"{file} is both an input and an output. Write the events to another file.")


def _read_and_deliver(
    read_runs: Callable[..., Iterable[Run | Event]],
    source: str | Sequence[str],
    options: dict[str, Any],
    *,
    input_paths: Iterable[str | None] = (),
    count_actions: bool = False,
    credentials: CredentialsConfig | None = None,
    credentials_directory: str = ".",
) -> None:
    """Deliver the runs that `read_runs` returns for `source`, and exit.

    `input_paths` must not contain a destination file. List a directory only if `read_runs` reads every file in it.
    """
    from bq_lineage.environment import is_cloud_run

    _check_outputs_are_not_inputs([*input_paths, options["schemas"]], options["to"])
    delivery = _create_delivery(options, count_actions=count_actions)
    if is_cloud_run():
        delivery.require_destination()
    runs = read_runs(source, **delivery.reader_arguments)
    emitter = delivery.create_emitter(credentials, credentials_directory)
    sys.exit(delivery.deliver_runs(emitter, runs))


@click.command(short_help="Report a Dataform run, from its graph or the hosted service.")
@click.argument("source", metavar="GRAPH.json|PROJECT_DIR|RESOURCE")
@declare_option("--results", metavar="FILE", help="The saved output of `dataform run`, or a RunResult.")
@combine_options(
    shared_options.SINCE,
    shared_options.WAIT,
    shared_options.EVENT_TIME,
    shared_options.DECLARED,
    shared_options.SELECTION,
    shared_options.SHARD,
    shared_options.FETCH,
)
@_COMMON_OPTIONS
def dataform(source: str, **options: Any) -> None:
    """Report a Dataform run.

    The source is a compiled or execution graph, a project directory, a hosted
    projects/P/locations/L/repositories/R[/workflowInvocations/ID], or a file with an invocation's completion log entry.
    """
    from bq_lineage.pipeline import read_dataform
    from bq_lineage.sources.dataform.credentials import read_credentials

    may_send_to_google = not options["to"] or any(to.lower().partition("://")[0] == "gcp" for to in options["to"])
    credentials = read_credentials(source) if may_send_to_google else None
    _read_and_deliver(
        read_dataform,
        source,
        {**options, "workers": get_max_worker_count(), "credentials": credentials},
        input_paths=[*_filter_files([source]), options["results"]],
        count_actions=True,
        credentials=credentials,
        credentials_directory=source if os.path.isdir(source) else os.path.dirname(source) or ".",
    )


class _PassthroughCommand(click.Command):
    """Separates the arguments after `--`, so that Dataform's first argument is never parsed as PROJECT_DIR."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        separator_index = args.index("--") if "--" in args else len(args)
        try:
            remaining_args = super().parse_args(ctx, args[:separator_index])
        except click.NoSuchOption as error:
            message = f"No such option {error.option_name}. Put Dataform's options after `--`."
            raise click.UsageError(message, ctx) from None
        ctx.params["dataform_arguments"] = args[separator_index + 1 :]
        return remaining_args

    def collect_usage_pieces(self, ctx: click.Context) -> list[str]:
        return [*super().collect_usage_pieces(ctx), "[-- DATAFORM_ARGS]"]


@click.command(cls=_PassthroughCommand, short_help="Run `dataform run`, and report each action as it finishes.")
@click.argument("project_dir", default=".", type=click.Path(exists=True, file_okay=False))
@combine_options(shared_options.SELECTION, shared_options.FETCH)
@_COMMON_OPTIONS
def run(project_dir: str, dataform_arguments: list[str], **options: Any) -> None:
    """Run `dataform run`, and report each action as it finishes. Output, signals and exit code pass through."""
    from bq_lineage.cli.wrapper import run_and_report
    from bq_lineage.sources.dataform.cli.arguments import DataformArguments

    has_dry_run_argument = click.get_current_context().get_parameter_source("dry_run") is ParameterSource.COMMANDLINE
    is_flag_set = DataformArguments(dataform_arguments).is_flag_set
    if has_dry_run_argument and not (is_flag_set("dry-run") or is_flag_set("build-only")):
        raise click.UsageError(
            "--dry-run would still let Dataform build the tables. For Dataform's dry run, write `-- --dry-run`. "
            "To run Dataform without sending events, set --to to a file."
        )
    sys.exit(run_and_report(project_dir, dataform_arguments, _create_delivery(options, count_actions=True)))


@click.command()
@click.argument("ids", metavar="[PROJECT:LOCATION.JOB_ID]...", nargs=-1)
@combine_options(
    shared_options.SINCE,
    _GRAPH,
    shared_options.INCLUDE_READS,
    shared_options.STAGING_TABLES,
    shared_options.SELECTION,
    shared_options.SHARD,
    shared_options.FETCH,
)
@_COMMON_OPTIONS
def jobs(ids: tuple[str, ...], **options: Any) -> None:
    """Report live BigQuery jobs, by id or by end time."""
    from bq_lineage.pipeline import read_jobs

    _read_and_deliver(read_jobs, ids, options, input_paths=_filter_files([options["graph"] or ""]))


@click.command(short_help="Report stored job results, or send stored events.")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True)
@_GRAPH
@combine_options(
    shared_options.INCLUDE_READS,
    shared_options.STAGING_TABLES,
    shared_options.SELECTION,
    shared_options.SHARD,
    shared_options.FETCH,
)
@_COMMON_OPTIONS
def replay(paths: tuple[str, ...], **options: Any) -> None:
    """Report stored job results, or send stored events.

    PATH is a file, a directory, a glob, a gs:// path, or - for standard input.
    """
    from bq_lineage.pipeline import read_stored

    _read_and_deliver(read_stored, paths, options, input_paths=[*paths, options["graph"]])


@click.command()
@click.argument("files", metavar="FILE...", nargs=-1, required=True)
@declare_option("--dataset", metavar="[PROJECT.]DATASET", help="The default dataset for unqualified table names.")
@combine_options(
    shared_options.EVENT_TIME,
    shared_options.DECLARED,
    shared_options.STAGING_TABLES,
    shared_options.SHARD,
    shared_options.FETCH,
)
@_COMMON_OPTIONS
def sql(files: tuple[str, ...], **options: Any) -> None:
    """Report what SQL scripts read and write, without running them."""
    from bq_lineage.pipeline import read_sql

    _read_and_deliver(read_sql, files, options, input_paths=_filter_files(files))


@click.command()
@click.argument("config")
@declare_option(
    "--param",
    "params",
    type=make_pair_parser("="),
    multiple=True,
    metavar="KEY=VALUE",
    help="A placeholder's value. Repeatable.",
)
@combine_options(shared_options.EVENT_TIME, shared_options.DECLARED)
@_COMMON_OPTIONS
def datapipelab(config: str, params: tuple[tuple[str, str], ...], **options: Any) -> None:
    """Report a datapipelab pipeline, without running it."""
    from bq_lineage.pipeline import read_datapipelab

    options["params"] = dict(params)
    _read_and_deliver(read_datapipelab, config, options, input_paths=_filter_files([config]))


@click.command()
@declare_option("--rejected", is_flag=True, help="Also send the events that a server rejected.")
@shared_options.DELIVERY
def flush(rejected: bool, **options: Any) -> None:
    """Send the pending events in the outbox.

    If the working directory has a .df-credentials.json, its key is used.
    """
    from bq_lineage.sources.dataform.credentials import read_credentials

    delivery = _create_delivery(options)
    delivery.require_existing_state()
    emitter = delivery.create_emitter(read_credentials("."))
    sys.exit(delivery.deliver_runs(emitter, runs=None, resend_rejected=rejected))


COMMANDS = (dataform, run, jobs, replay, sql, datapipelab, flush)
