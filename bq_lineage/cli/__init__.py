"""The `bq-lineage` command. Its modules defer slow imports until a command runs, so that it starts quickly."""

import gc
import os
from typing import Any

import click

from bq_lineage.cli import doctor, explore, send
from bq_lineage.cli.options import format_cli_error
from bq_lineage.errors import LineageError
from bq_lineage.version import __version__


class _CommandGroup(click.Group):
    """Lists commands in declaration order, and turns an expected error into a log line and exit code 2."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        from bq_lineage.cli.terminal import log, log_to_stderr

        with log_to_stderr():
            try:
                return super().invoke(ctx)
            except LineageError as error:
                log.error("%s", format_cli_error(error))
            except MemoryError:
                log.error("The input does not fit in memory. Check the paths, or raise the memory limit.")
        raise SystemExit(2)


@click.group(
    cls=_CommandGroup,
    commands=[*send.COMMANDS, doctor.doctor, *explore.COMMANDS],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
@click.version_option(__version__, prog_name="bq-lineage")
def main() -> None:
    """Turn Dataform runs and BigQuery jobs into OpenLineage events, and deliver or explore them."""


def start() -> None:
    """Run `main` with process-wide settings. This is the entry point of the executable."""
    gc.set_threshold(50_000, 50, 1000)  # parse trees consist of many small, short-lived reference cycles
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")  # gRPC's reconnection messages would corrupt JSON logs
    try:
        main(prog_name="bq-lineage")
    finally:
        gc.freeze()  # skips the full garbage collection at exit
