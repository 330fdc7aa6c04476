"""The options that several commands share, the parsers of their values, and their names in error messages."""

import os
import re
import shlex
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import partial
from typing import Any

import click

from bq_lineage import environment
from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError, LineageError

Decorator = Callable[[Callable[..., Any]], Any]

_MAX_WORKER_COUNT = 4
_MAX_SINCE = timedelta(days=3650)
_OPTION_BY_PARAMETER = {
    "batch_size": "--batch",
    "endpoints": "--endpoint",
    "params": "--param",
    "staging_tables": "--staging-table",
    "tags": "--tag",
}
"""The options that are not named after their Python parameter."""


def format_cli_error(error: LineageError) -> str:
    """Return the message of `error`, with an invalid Python argument written as the corresponding option.

    The requirement refers to another parameter as `name=` in backticks, which also becomes an option.

    >>> format_cli_error(InvalidArgumentError("batch_size", 0, "must be from 1 to 1000"))
    '--batch 0: must be from 1 to 1000.'
    >>> format_cli_error(InvalidArgumentError("select", "daily", "requires `graph=`"))
    '--select daily: requires --graph.'
    """
    if not isinstance(error, InvalidArgumentError) or error.parameter.isupper():  # an environment variable
        return str(error)
    option = _get_option_name(error.parameter)
    requirement = re.sub(r"`([a-z_]+)=`", lambda match: _get_option_name(match[1]), error.requirement)
    if error.value is HIDDEN_VALUE:
        return f"{option}: {requirement}."
    value = "/".join(map(str, error.value)) if error.parameter == "shard" else str(error.value)
    if not value or any(character.isspace() for character in value):
        value = shlex.quote(value)
    return f"{option} {value}: {requirement}."


def _get_option_name(parameter: str) -> str:
    return _OPTION_BY_PARAMETER.get(parameter, "--" + parameter.replace("_", "-"))


class _EnvironmentOption(click.Option):
    """An option whose variable is read by the rules in `environment`, which the integrations also follow."""

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        name = str(self.envvar)
        text = environment.get_variable(name)
        if not (text and self.is_bool_flag):
            return text or None
        try:
            return str(environment.parse_boolean(text))
        except ValueError as error:
            raise click.UsageError(str(InvalidArgumentError(name, text, str(error))), ctx) from None


def declare_option(*declarations: str, **attributes: Any) -> Decorator:
    """Return a `click.option` decorator for an option that BQ_LINEAGE_<NAME> can also set."""
    name = next(declaration for declaration in declarations if declaration.startswith("--")).partition("/")[0]
    variable_name = environment.get_option_variable_name(name)
    return click.option(*declarations, cls=_EnvironmentOption, envvar=variable_name, **attributes)


def combine_options(*decorators: Decorator) -> Decorator:
    """Return one decorator that adds the options in `decorators`, in that order."""

    def apply_decorators(command: Callable[..., Any]) -> Any:
        for decorator in reversed(decorators):
            command = decorator(command)
        return command

    return apply_decorators


def get_max_worker_count() -> int:
    """Return how many worker processes a command may start. One core is left for the main process."""
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(core_count - 1, _MAX_WORKER_COUNT)


def _make_click_type(parse: Callable[[str], Any], *, show_value: bool = True) -> Callable[[str], Any]:
    """Wrap `parse` so that its ValueError becomes a usage error, which quotes the text if `show_value` is set."""

    def convert_text(text: str) -> Any:
        try:
            return parse(text)
        except ValueError as error:
            raise click.BadParameter(f"{repr(text) if show_value else 'the value'} {error}.") from None

    return convert_text


def make_pair_parser(separator: str) -> Callable[[str], tuple[str, str]]:
    """Return a click type for KEY and VALUE joined by `separator`. Its error omits the text, which may be a secret."""
    return _make_click_type(partial(environment.parse_pair, separator=separator), show_value=False)


def _parse_timestamp(text: str) -> datetime:
    try:
        timestamp = datetime.fromisoformat(text.strip().upper().removesuffix(" UTC"))
        return timestamp.replace(tzinfo=timestamp.tzinfo or UTC).astimezone(UTC)
    except (ValueError, OverflowError):
        raise ValueError("is not a time such as 2027-01-02T03:00:00Z") from None


def _parse_since(text: str) -> datetime | timedelta:
    try:
        seconds = environment.parse_duration(text, require_unit=True)
    except ValueError:
        try:
            return _parse_timestamp(text)
        except ValueError:
            raise ValueError("must be a duration such as 24h or a timestamp such as 2027-01-02T03:00:00Z") from None
    return timedelta(seconds=min(seconds, _MAX_SINCE.total_seconds()))


def _parse_shard(text: str) -> tuple[int, int]:
    if text == "auto":
        return environment.get_task_shard()
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or int(match[1]) >= int(match[2]):
        raise ValueError("must be `auto` or I/N with I from 0 to N-1, such as 0/4")
    return int(match[1]), int(match[2])


PROJECT = declare_option(
    "--project",
    type=_make_click_type(environment.parse_project),
    metavar="ID",
    help="The project in which the jobs run (the credentials project).",
)
LOCATION = declare_option(
    "--location",
    type=_make_click_type(environment.parse_location),
    metavar="NAME",
    help="The jobs' location, such as US or europe-west1.",
)
SCHEMAS = declare_option(
    "--schemas", metavar="FILE", help="Table schemas as JSON or CSV. `bq-lineage schemas` writes this file."
)
TO = declare_option(
    "--to",
    multiple=True,
    metavar="DEST",
    help="-, a file, gcp, gcp://PROJECT/LOCATION or a URL. Repeatable. Default: the OpenLineage config, else stdout.",
)
ENDPOINT = declare_option(
    "--endpoint", "endpoints", multiple=True, metavar="HOST", help="Data Lineage endpoints to try in order. Repeatable."
)
STATE = declare_option("--state", metavar="DIR", help="The directory for the outbox and receipts, local or gs://.")

EVENT_TIME = declare_option(
    "--event-time",
    type=_make_click_type(_parse_timestamp),
    metavar="TIME",
    help="The event time for input that has no timestamp.",
)
SINCE = declare_option(
    "--since",
    type=_make_click_type(_parse_since),
    metavar="DURATION|TIME",
    help="Report runs that ended within this duration, such as 24h, or after this time.",
)
WAIT = declare_option(
    "--wait",
    type=_make_click_type(environment.parse_duration),
    metavar="DURATION",
    is_flag=False,
    flag_value="1h",
    help="Wait up to this long for a hosted run to end. Without a value: 1h.",
)
SHARD = declare_option(
    "--shard", type=_make_click_type(_parse_shard), metavar="auto|I/N", help="Process shard I of N. I starts at 0."
)
FETCH = declare_option(
    "--fetch/--no-fetch", default=None, help="Fetch jobs and schemas from BigQuery. Default: only for live input."
)
DECLARED = declare_option("--declared", is_flag=True, help="Allow sending runs that have no results to a server.")
INCLUDE_READS = declare_option("--include-reads", is_flag=True, help="Also report jobs that write nothing.")
STAGING_TABLES = declare_option(
    "--staging-table",
    "staging_tables",
    type=_make_click_type(environment.parse_table_glob),
    multiple=True,
    metavar="GLOB",
    help="Pass lineage through these tables, as through dbt's staging tables. Repeatable.",
)
SELECTION = combine_options(
    declare_option(
        "--select", multiple=True, metavar="TAG|NAME", help="Report only these actions. Repeatable; * is a wildcard."
    ),
    declare_option(
        "--exclude", multiple=True, metavar="TAG|NAME", help="Exclude these actions. Repeatable; * is a wildcard."
    ),
)
DELIVERY = combine_options(
    TO,
    PROJECT,
    LOCATION,
    ENDPOINT,
    STATE,
    declare_option(
        "--rate",
        type=_make_click_type(environment.parse_number),
        metavar="N",
        help="Events per minute for each project and location. 0 disables the limit.",
    ),
    declare_option(
        "--timeout",
        type=_make_click_type(environment.parse_duration),
        metavar="S",
        help="Stop delivery after this long without progress. Undelivered events stay in the outbox.",
    ),
    declare_option(
        "--batch",
        "batch_size",
        type=_make_click_type(environment.parse_positive_integer),
        metavar="N",
        help="Events per request, for an HTTP backend that accepts batches.",
    ),
    declare_option("--dry-run", is_flag=True, help="Build and count events without sending or storing them."),
)
COLUMN_LINKS = declare_option(
    "--column-links", is_flag=True, help="Also write column-level links to Google. Test it with doctor --round-trip."
)
EVENTS = combine_options(
    declare_option("--final-only", is_flag=True, help="Send no START events."),
    COLUMN_LINKS,
    declare_option(
        "--repeat-interval",
        type=_make_click_type(environment.parse_duration),
        metavar="SPAN",
        help="Skip a successful run if a server has one with the same job and edges within this span, such as 24h.",
    ),
    declare_option(
        "--sql",
        type=click.Choice(("secrets", "literals", "omit", "verbatim")),
        help="The masking mode for SQL and error text. Default: secrets for Dataform, else literals.",
    ),
    declare_option(
        "--tag",
        "tags",
        type=make_pair_parser(":"),
        multiple=True,
        metavar="KEY:VALUE",
        help="Tag every run and job. Repeatable.",
    ),
    declare_option(
        "--origin", default="CUSTOM", metavar="TYPE", help="Google's source type. Types other than CUSTOM cost more."
    ),
    declare_option(
        "--run-id-version",
        type=_make_click_type(environment.parse_run_id_version),
        default="5",
        metavar="5|7",
        help="The UUID version of run ids. Data.Rentgen requires 7. Default: 5.",
    ),
)
