"""An openlineage-python transport that sends Airflow's events through `LineageEmitter` and its outbox."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, cast

from openlineage.client.transport.transport import Config, Transport

from bq_lineage.delivery.message import iter_event_chunks
from bq_lineage.delivery.report import Report
from bq_lineage.errors import LineageError
from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.runtime.options import IntegrationOptions, IntegrationSettings, resolve_settings
from bq_lineage.runtime.summary import log_delivery_errors, log_dry_run, log_pending_events

_OPTION_NAMES = (
    "to",
    "project",
    "location",
    "endpoints",
    "state",
    "rate",
    "final_only",
    "column_links",
    "repeat_interval",
    "sql",
    "wait",
)
_DEFAULT_FLUSH_TIMEOUT_SECONDS = 5.0
"""Airflow's provider kills the emitting process after 10 seconds, which include building the event."""


def parse_transport_options(transport_config: Mapping[str, Any]) -> IntegrationOptions:
    """Return the options in `transport_config`, this transport's section of an OpenLineage config."""
    options = {key: value for key, value in transport_config.items() if key not in ("type", "name", "priority")}
    if unknown_names := options.keys() - _OPTION_NAMES:
        raise LineageError(
            f"{TRANSPORT_TYPE} has no setting `{min(unknown_names)}`. The settings are {', '.join(_OPTION_NAMES)}."
        )
    if not options.get("to"):  # the emitter would fall back to the OpenLineage config and load this transport again
        raise LineageError(f"{TRANSPORT_TYPE} requires `to`: gcp, gcp://PROJECT/LOCATION, a URL or a file.")
    return cast("IntegrationOptions", options)


def log_undelivered_events(report: Report) -> None:
    """Log the errors and undelivered events in `report`, with advice for an Airflow worker."""
    log_delivery_errors(report)
    log_pending_events(report, "Set `state` to a gs:// directory.")


@dataclass
class EmitterConfig(Config):
    """The parsed configuration of `EmitterTransport`."""

    settings: IntegrationSettings

    @classmethod
    def from_dict(cls, params: dict[str, Any]) -> Self:
        return cls(resolve_settings({"wait": _DEFAULT_FLUSH_TIMEOUT_SECONDS, **parse_transport_options(params)}))


class EmitterTransport(Transport):
    """Delivers or saves each event before `emit` returns, because Airflow emits in a fork that ends in `os._exit`."""

    kind = "bq_lineage"
    config_class = EmitterConfig

    def __init__(self, config: EmitterConfig) -> None:
        self._settings = config.settings
        self._emitter = config.settings.create_emitter(location=config.settings.location)
        self._builder = LineagePayloadBuilder(config.settings.sql)
        self._rejected_count = 0

    def emit(self, event: Any) -> None:
        [[event_data]] = iter_event_chunks(event)
        # Only a run event contains SQL or an error message to mask.
        self._emitter.emit(self._builder.build(event_data) if "run" in event_data else event_data)
        report = self._emitter.flush(self._settings.flush_timeout)
        if self._settings.dry_run:
            log_dry_run(report)
        if report.waiting or report.rejected != self._rejected_count:
            log_undelivered_events(report)
        self._rejected_count = report.rejected

    def close(self, timeout: float = -1) -> bool:
        return not self._emitter.close(None if timeout < 0 else timeout).waiting


TRANSPORT_TYPE = f"{__name__}.{EmitterTransport.__name__}"
