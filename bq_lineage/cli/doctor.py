"""`bq-lineage doctor`: check the setup."""

import click

from bq_lineage.cli.options import (
    COLUMN_LINKS,
    ENDPOINT,
    LOCATION,
    PROJECT,
    STATE,
    TO,
    declare_option,
    format_cli_error,
)


@click.command()
@TO
@PROJECT
@LOCATION
@ENDPOINT
@STATE
@declare_option("--round-trip", is_flag=True, help="Also send one probe event, find its link and delete it.")
@COLUMN_LINKS
@declare_option(
    "--timeout",
    type=click.FloatRange(0),
    default=60,
    metavar="S",
    help="Seconds to wait for the link of the probe event.",
)
def doctor(
    to: tuple[str, ...],
    project: str | None,
    location: str | None,
    endpoints: tuple[str, ...],
    state: str | None,
    round_trip: bool,
    column_links: bool,
    timeout: float,
) -> None:
    """Check the credentials, endpoint, API, permissions and state directory.

    Each failed check prints the command that fixes it. The exit code is 1 if any check fails.
    """
    from bq_lineage.delivery.protocol import DestinationSettings
    from bq_lineage.doctor.checks import run_checks

    settings = DestinationSettings(project, location, endpoints, column_links=column_links)
    all_passed = True
    for result in run_checks(
        to, settings, state, round_trip=round_trip, timeout=timeout, format_error=format_cli_error
    ):
        click.echo(f"{'ok' if result.passed else 'FAILED':<7}{result.name:<12}{result.message}", err=True)
        all_passed &= result.passed
    if not all_passed:
        raise SystemExit(1)
