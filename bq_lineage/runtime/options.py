"""The options of the integrations: resolved from arguments and `BQ_LINEAGE_*` variables, and formatted for the CLI."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypedDict, get_args

from bq_lineage import environment
from bq_lineage.delivery.config.file_targets import format_target
from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.delivery.url_paths import hide_url_path
from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError
from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.masking import mask_tags
from bq_lineage.masking.modes import MaskingMode
from bq_lineage.model import Parent, RunIdVersion, Tags
from bq_lineage.names import strip_uri_credentials
from bq_lineage.storage import StrPath
from bq_lineage.temporary_tables.patterns import parse_staging_patterns

_DEFAULT_ORIGIN = "CUSTOM"
_DEFAULT_RUN_ID_VERSION: RunIdVersion = 5
_DEFAULT_FLUSH_TIMEOUT_SECONDS = 30.0
_MAX_FLUSH_TIMEOUT_SECONDS = 86_400

_Parser = Callable[[str], Any]

_parse_masking_mode = partial(environment.parse_choice, choices=get_args(MaskingMode))


class IntegrationOptions(TypedDict, total=False):
    """The keyword arguments that `track`, `run_pipeline` and `report_dataform` share. None means unset."""

    to: StrPath | Sequence[StrPath] | None
    project: str | None
    location: str | None
    endpoints: Sequence[str] | None
    credentials: Any
    state: StrPath | None
    rate: float | None
    timeout: float | None
    batch_size: int | None
    dry_run: bool | None
    final_only: bool | None
    column_links: bool | None
    repeat_interval: float | None
    sql: MaskingMode | None
    tags: Mapping[str, str] | None
    origin: str | None
    run_id_version: RunIdVersion | None
    include_reads: bool | None
    staging_tables: str | Sequence[str] | None
    wait: float | None


@dataclass(frozen=True, kw_only=True, repr=False)
class IntegrationSettings:
    """`IntegrationOptions` with environment variables and defaults applied."""

    to: tuple[str, ...]
    project: str | None
    location: str | None
    endpoints: tuple[str, ...]
    credentials: Any
    state: StrPath | None
    rate: float | None
    timeout: float | None
    batch_size: int | None
    dry_run: bool
    final_only: bool
    column_links: bool
    repeat_interval: float | None
    sql: MaskingMode | None
    tags: Tags
    origin: str
    run_id_version: RunIdVersion
    include_reads: bool
    staging_tables: tuple[str, ...]
    flush_timeout: float
    """The `wait` option, in seconds."""
    options: IntegrationOptions
    """The unresolved options, which a nested run inherits."""

    def create_builder(self, parent: Parent | None) -> LineagePayloadBuilder:
        """Create a builder whose runs are children of `parent`."""
        return LineagePayloadBuilder(self.sql, self.origin, parent, self.tags, self.run_id_version)

    def create_emitter(self, *, location: str | None = None, config: Mapping[str, Any] | None = None) -> LineageEmitter:
        """Create an emitter with the OpenLineage `config`. Without `location`, each event must specify its own."""
        return LineageEmitter(
            self.to or None,
            project=self.project,
            location=location,
            endpoints=self.endpoints,
            credentials=self.credentials,
            state=self.state,
            rate=self.rate,
            timeout=self.timeout,
            final_only=self.final_only,
            column_links=self.column_links,
            repeat_interval=self.repeat_interval,
            dry_run=self.dry_run,
            config=config,
            batch_size=self.batch_size,
        )


def resolve_destinations(options: IntegrationOptions) -> tuple[str, ...]:
    """Return the `to` values in `options`, or else those in BQ_LINEAGE_TO."""
    return _resolve_repeated_option(options.get("to"), "--to")


def resolve_settings(options: IntegrationOptions, client: Any = None) -> IntegrationSettings:
    """Take each setting from `options`, then from its `BQ_LINEAGE_*` variable, then from the BigQuery `client`.

    The client supplies the project, the location and, for a `gcp` destination, the credentials.
    """
    known_names = IntegrationOptions.__annotations__.keys()
    if unknown_names := options.keys() - known_names:
        requirement = f"unknown option. The options are {', '.join(known_names)}"
        raise InvalidArgumentError(min(unknown_names), HIDDEN_VALUE, requirement)

    def resolve_option(name: str, option: str, parse: _Parser, parse_argument: _Parser | None = None) -> Any:
        value = _parse_argument(options, name, parse_argument or parse)
        return environment.read_option(option, parse) if value is None else value

    to = resolve_destinations(options)
    credentials = options.get("credentials")
    if not credentials and client is not None and any(value.lower().partition("://")[0] == "gcp" for value in to):
        from bq_lineage.sources.bigquery.private_api import get_client_credentials

        credentials = get_client_credentials(client)
    if tag_values := options.get("tags"):
        tags = tuple((str(key), str(value)) for key, value in tag_values.items())
    else:
        tags = environment.read_repeated_option("--tag", environment.parse_pair)
    flush_timeout = _parse_argument(options, "wait", environment.parse_number)
    if flush_timeout is None:
        flush_timeout = _DEFAULT_FLUSH_TIMEOUT_SECONDS
    project = resolve_option("project", "--project", environment.parse_project, str)
    location = resolve_option("location", "--location", environment.parse_location, str)
    run_id_version = resolve_option("run_id_version", "--run-id-version", environment.parse_run_id_version)
    staging_tables = parse_staging_patterns(options.get("staging_tables") or ()) or environment.read_repeated_option(
        "--staging-table", environment.parse_table_glob
    )
    return IntegrationSettings(
        to=to,
        project=project or getattr(client, "project", None),
        location=location or getattr(client, "location", None),
        endpoints=_resolve_repeated_option(options.get("endpoints"), "--endpoint"),
        credentials=credentials,
        state=options.get("state") or environment.read_option("--state", str),
        rate=resolve_option("rate", "--rate", environment.parse_number),
        timeout=resolve_option("timeout", "--timeout", environment.parse_duration, environment.parse_number),
        batch_size=resolve_option("batch_size", "--batch", environment.parse_positive_integer),
        dry_run=bool(resolve_option("dry_run", "--dry-run", environment.parse_boolean)),
        final_only=bool(resolve_option("final_only", "--final-only", environment.parse_boolean)),
        column_links=bool(resolve_option("column_links", "--column-links", environment.parse_boolean)),
        repeat_interval=resolve_option("repeat_interval", "--repeat-interval", environment.parse_duration),
        sql=resolve_option("sql", "--sql", _parse_masking_mode),
        tags=tags,
        origin=resolve_option("origin", "--origin", str) or _DEFAULT_ORIGIN,
        run_id_version=run_id_version or _DEFAULT_RUN_ID_VERSION,
        include_reads=resolve_option("include_reads", "--include-reads", environment.parse_boolean) is not False,
        staging_tables=staging_tables,
        flush_timeout=min(max(flush_timeout, 0), _MAX_FLUSH_TIMEOUT_SECONDS),
        options=options,
    )


def _parse_argument(options: Mapping[str, Any], name: str, parse: _Parser) -> Any:
    """Return `options[name]` converted by `parse`, or None if it is unset. Airflow's config passes values as text."""
    value = options.get(name)
    try:
        return None if value is None or value == "" else parse(str(value))
    except ValueError as error:
        raise InvalidArgumentError(name, value, str(error)) from None


def _resolve_repeated_option(argument: StrPath | Sequence[StrPath] | None, option: str) -> tuple[str, ...]:
    """Return `argument` as a tuple or, if it is empty, the values in the variable of the CLI option `option`."""
    if isinstance(argument, str | os.PathLike):
        return (format_target(argument),)
    return tuple(map(format_target, argument or environment.read_repeated_option(option, str)))


def format_cli_options(arguments: Mapping[str, Any]) -> list[str]:
    """Return the CLI options equivalent to the emitter and builder `arguments`, with credentials removed.

    A logged recovery command includes them, so that it sends the same events to the same destinations.
    """
    origin = arguments.get("origin")
    repeat_interval = arguments.get("repeat_interval")
    run_id_version = arguments.get("run_id_version")
    values_by_option = {
        "--to": map(hide_url_path, map(strip_uri_credentials, arguments["to"])),
        "--endpoint": map(strip_uri_credentials, arguments["endpoints"]),
        "--state": [arguments.get("state")],
        "--batch": [arguments.get("batch_size")],
        "--repeat-interval": [repeat_interval and f"{repeat_interval:f}".rstrip("0").rstrip(".")],
        "--staging-table": arguments.get("staging_tables", ()),
        "--sql": [arguments["sql"]],
        "--tag": map(":".join, mask_tags(arguments["tags"], arguments["sql"])),
        "--origin": [origin if origin != _DEFAULT_ORIGIN else None],
        "--run-id-version": [run_id_version if run_id_version != _DEFAULT_RUN_ID_VERSION else None],
    }
    argv: list[str] = []
    for option, values in values_by_option.items():
        for value in filter(None, values):
            argv += [option, str(value)]
    flags = {"--final-only": arguments.get("final_only"), "--column-links": arguments.get("column_links")}
    return [*argv, *(flag for flag, is_set in flags.items() if is_set)]
