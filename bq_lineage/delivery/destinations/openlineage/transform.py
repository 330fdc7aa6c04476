"""The `transform` transport, which applies a user's transformer class to the events of another destination."""

import threading
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, cast

import orjson
from openlineage.client.serde import Serde
from openlineage.client.transport.transform.transform import EventTransformer
from openlineage.client.utils import import_from_string

from bq_lineage.delivery.destinations.library_errors import convert_setup_errors, format_library_error
from bq_lineage.delivery.destinations.openlineage.event_classes import convert_to_event_class
from bq_lineage.delivery.destinations.openlineage.routes import build_transport_route
from bq_lineage.delivery.message import Message, encode_json
from bq_lineage.delivery.protocol import (
    ACCEPTED,
    AsyncConnection,
    Connection,
    Destination,
    EventWriter,
    Route,
    SendPolicy,
    SendResult,
)
from bq_lineage.errors import LineageError
from bq_lineage.model import Event


class TransformerAdapter:
    """Applies the `EventTransformer` subclass `class_name`, created with `properties`, to JSON-encoded events."""

    def __init__(self, class_name: str, properties: dict[str, Any], config_source: str) -> None:
        self._class_name = class_name
        self._properties = properties
        self.route_id = build_transport_route({"type": "transform", "class": class_name, "with": properties}).urls[0]
        with convert_setup_errors(config_source, "the transformer", properties):
            transformer_class = import_from_string(class_name)
            if not issubclass(transformer_class, EventTransformer):
                raise TypeError("transformer_class is not a subclass of EventTransformer")
            self._transformer = transformer_class(properties=properties)

    def transform_event(self, body: bytes) -> bytes | None:
        """Return the transformed `body`, or None if the transformer drops the event."""
        try:
            event = self._transformer.transform(convert_to_event_class(orjson.loads(body)))
            return None if event is None else encode_json(Serde.to_dict(event))
        except Exception as error:  # a user's transformer can raise any exception
            cause = f"{type(error).__name__}: {format_library_error(error, self._properties)}"
            raise LineageError(f"Transformer {self._class_name} raised {cause}. Fix the transformer.") from None


class TransformingWriter:
    """Applies `transformer` to each event before passing it to `writer`."""

    def __init__(self, transformer: TransformerAdapter, writer: EventWriter) -> None:
        self._transformer = transformer
        self._writer = writer

    def write(self, lines: bytes) -> None:
        bodies = filter(None, map(self._transformer.transform_event, lines.splitlines()))
        self._writer.write(b"".join(body + b"\n" for body in bodies))

    def close(self) -> None:
        self._writer.close()


class TransformingDestination:
    """Applies `transformer` to each event before sending it to `destination`.

    The outbox contains untransformed events, so the routes get a prefix that prevents a flush without the transformer.
    """

    def __init__(self, transformer: TransformerAdapter, destination: Destination) -> None:
        self._transformer = transformer
        self._destination = destination
        self._route_prefix = f"{transformer.route_id}+"
        self.flush_options = destination.flush_options
        self.legacy_routes = tuple(map(self._add_prefix, destination.legacy_routes))

    def _add_prefix(self, route: Route) -> Route:
        return route._replace(kind=self._route_prefix + route.kind)

    def _strip_prefix(self, route: Route) -> Route:
        return route._replace(kind=route.kind.removeprefix(self._route_prefix))

    def get_route(self, event: Event) -> Route:
        return self._add_prefix(self._destination.get_route(event))

    def serves_route(self, route: Route) -> bool:
        return route.kind.startswith(self._route_prefix) and self._destination.serves_route(self._strip_prefix(route))

    def get_policy(self, route: Route) -> SendPolicy:
        return self._destination.get_policy(self._strip_prefix(route))

    def connect(self, route: Route) -> Connection:
        connection = self._destination.connect(self._strip_prefix(route))
        is_async = isinstance(connection, AsyncConnection)
        return (_AsyncTransformingConnection if is_async else _TransformingConnection)(self._transformer, connection)


class _TransformingConnection:
    def __init__(self, transformer: TransformerAdapter, connection: Connection) -> None:
        self._transformer = transformer
        self._connection = connection
        self._lock = threading.Lock()

    def send(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        transformed_messages = []
        for message in messages:
            transformed = self._transform_message(message)
            if isinstance(transformed, SendResult):
                yield message, transformed
            else:
                transformed_messages.append(transformed)
        if transformed_messages:
            yield from self._connection.send(transformed_messages)

    def _transform_message(self, message: Message) -> Message | SendResult:
        """Return the transformed `message`, or its result if the transformer drops it or raises."""
        try:
            with self._lock:  # transformers are not required to be thread-safe
                body = self._transformer.transform_event(message.body)
        except LineageError as error:
            return SendResult("retry", str(error))
        return ACCEPTED._replace(call_count=0) if body is None else message._replace(body=body)

    def close(self) -> None:
        self._connection.close()


class _AsyncTransformingConnection(_TransformingConnection):
    """Wraps an AsyncConnection, so that a route whose calls hang occupies none of the threads that routes share."""

    def prepare(self, message: Message, on_result: Callable[[SendResult], None]) -> Callable[[], None]:
        transformed = self._transform_message(message)
        if isinstance(transformed, SendResult):
            return partial(on_result, transformed)
        return cast("AsyncConnection", self._connection).prepare(transformed, on_result)
