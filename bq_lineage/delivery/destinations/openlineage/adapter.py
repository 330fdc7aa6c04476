"""Deliver events through one of openlineage-python's transports."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from openlineage.client.transport import get_default_factory

from bq_lineage.delivery.destinations.errors import ConfigError
from bq_lineage.delivery.destinations.library_errors import (
    capture_logged_errors,
    convert_setup_errors,
    format_library_error,
)
from bq_lineage.delivery.destinations.openlineage.event_classes import convert_to_event_class
from bq_lineage.delivery.destinations.openlineage.routes import SingleRouteDestination
from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import ACCEPTED, Route, SendPolicy, SendResult
from bq_lineage.errors import LineageError

_MALFORMED_EVENT_RESULT = SendResult("rejected", "the event does not have the structure of an OpenLineage event")
_CLOSE_TIMEOUT_SECONDS = 30.0
_MAX_CONSECUTIVE_FAILURES = 3
# By default, the Kafka transports wait without a timeout after each event, and the Datadog transport closes
# without an error even if it lost events.
_SETTING_OVERRIDES: dict[str, Mapping[str, Any]] = {
    "kafka": {"flush": False},
    "msk-iam": {"flush": False},
    "datadog": {"async_transport_rules": {}},
}


class TransportAdapter:
    """Adapts a transport to `Connection` and, for the `file` transport, to `EventWriter`.

    A transport confirms delivery only by closing without an error, so a new one is created for each batch.
    """

    def __init__(self, settings: Mapping[str, Any], config_source: str) -> None:
        self._transport_type = settings["type"]
        self._settings = {**settings, **_SETTING_OVERRIDES.get(self._transport_type, {})}
        self._config_source = config_source
        registered_types = getattr(get_default_factory(), "transports", {})
        if self._transport_type not in registered_types and "." not in self._transport_type:
            raise ConfigError(
                config_source,
                f"unknown transport `type`. Use one of {', '.join(sorted({*registered_types, 'gcplineage'}))}, "
                "or a class path such as package.module.Class.",
            )

    def validate_settings(self) -> None:
        """Create and close a transport, so that invalid settings raise `ConfigError` before any event is sent."""
        with convert_setup_errors(self._config_source, f"the {self._transport_type} transport", self._settings):
            self._create_transport().close(0)

    def _create_transport(self) -> Any:
        with convert_setup_errors(self._config_source, f"the {self._transport_type} transport", self._settings):
            return get_default_factory().create(copy.deepcopy(self._settings))

    def send(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        transport = self._create_transport()
        results: list[SendResult] = []
        consecutive_failures = 0
        for message in messages:
            if consecutive_failures >= _MAX_CONSECUTIVE_FAILURES:
                results.append(results[-1])
                continue
            results.append(self._emit_message(transport, message))
            consecutive_failures = consecutive_failures + 1 if results[-1].status == "retry" else 0
        close_result = self._call_transport(lambda: transport.close(_CLOSE_TIMEOUT_SECONDS) is not False)
        for message, result in zip(messages, results, strict=True):
            yield message, close_result if result is ACCEPTED else result

    def _emit_message(self, transport: Any, message: Message) -> SendResult:
        try:
            event = convert_to_event_class(message.decode_event())
        except (AttributeError, TypeError, ValueError):
            return _MALFORMED_EVENT_RESULT
        return self._call_transport(lambda: transport.emit(event) is not False)

    def _call_transport(self, operation: Callable[[], bool]) -> SendResult:
        """Return a `retry` result if `operation` raises, logs an error or returns False."""
        with capture_logged_errors() as errors:
            try:
                succeeded = operation()
            except Exception as error:  # a third-party transport can raise any exception
                return SendResult("retry", format_library_error(error, self._settings))
        if errors:
            return SendResult("retry", format_library_error(errors[0], self._settings))
        return ACCEPTED if succeeded else SendResult("retry", "the transport closed with events still unsent")

    def write(self, lines: bytes) -> None:
        for _, result in self.send([Message(0, 0, line) for line in lines.splitlines()]):
            if result is not ACCEPTED:
                raise LineageError(
                    f"{self._config_source}: the {self._transport_type} transport failed: {result.reason}."
                )

    def close(self) -> None:
        pass


class TransportDestination(SingleRouteDestination):
    """The `Destination` that sends events through `adapter`."""

    def __init__(self, adapter: TransportAdapter, route: Route) -> None:
        super().__init__(route)
        self._adapter = adapter

    def get_policy(self, route: Route) -> SendPolicy:
        return SendPolicy(max_batch_size=256, initial_delay_seconds=0.5)

    def connect(self, route: Route) -> TransportAdapter:
        return self._adapter
