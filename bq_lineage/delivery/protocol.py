"""The interfaces that a destination implements.

Queueing, ordering, retries, rate limits, state and fork safety are implemented once, above these interfaces.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from bq_lineage.delivery.message import Message
from bq_lineage.model import Event


class DestinationSettings(NamedTuple):
    """The arguments of `LineageEmitter` that destinations are built from."""

    project: str | None = None
    location: str | None = None
    endpoints: tuple[str, ...] = ()
    credentials: Any = None
    dry_run: bool = False
    config: Mapping[str, Any] | None = None
    batch_size: int | None = None
    column_links: bool = False
    task_count: int | None = None


class Route(NamedTuple):
    """A delivery target with its own outbox, receipts and rate limit, such as one Google project and location.

    Routes are stored in the state directory, so they must not contain credentials. The field names, their order and
    `label` are part of the released state format.
    """

    kind: str
    urls: tuple[str, ...] = ()
    project: str | None = None
    location: str | None = None

    @property
    def label(self) -> str:
        """The route's name in error messages, from which its directory name is also derived."""
        if self.project:
            return f"{self.kind}://{self.project}/{self.location}"
        return ", ".join(self.urls) or self.kind


@dataclass(frozen=True, kw_only=True)
class SendPolicy:
    """The concurrency, batching, rate limit and retry settings of one route."""

    max_workers: int = 1
    """The maximum number of concurrent `Connection.send` calls, over all routes of the destination."""
    max_batch_size: int = 1
    """The maximum number of messages in one `send` call. A call never contains two messages of the same run."""
    max_batch_bytes: int = 2**22
    """The maximum total size of one `send` call. A larger message is sent alone."""
    quota_per_minute: float = 0
    """The number of calls per minute that the server allows, or 0 for no limit.

    Under a quota, the runs that add an edge are sent before the others.
    """
    sends_retractions: bool = False
    """Whether a child run that was accepted, and that better evidence removes, is retracted."""
    sends_column_links: bool = False
    """Whether messages are marked with `add_column_request`."""
    timeout_seconds: float | None = None
    """The timeout of one call, if concurrency must adapt to it because the server would store a retried event twice."""
    max_retries: int | None = None
    """The retries after which a message is left in the outbox. With None, only the emitter's `timeout` ends them."""
    initial_delay_seconds: float = 0.1
    max_delay_seconds: float = 8.0


class SendResult(NamedTuple):
    """The result of one attempt to send one message."""

    status: Literal["accepted", "retry", "throttled", "stop", "rejected"]
    """`retry` schedules another attempt, and `throttled` also slows down the whole route. `stop` reports a setup
    error: the route is suspended and its events stay in the outbox. `rejected` moves the message to `rejected/`.
    """
    reason: str = ""
    """The error message. It is logged and stored, so it must be masked. For `stop`, it includes the suggested fix."""
    retry_after_seconds: float | None = None
    """The delay that the server requested before the next call."""
    call_count: int = 1
    """The number of calls that the attempt counts against the quota."""


ACCEPTED = SendResult("accepted")


class Connection(Protocol):
    """One process's connection to one route."""

    def send(self, messages: Sequence[Message]) -> Iterable[tuple[Message, SendResult]]:
        """Attempt each of `messages` once, blocking for a bounded time, and return the results in any order.

        A message without a result is retried, for example if this method raises. A transport that buffers must be
        flushed or closed here, before any message is reported as accepted.
        """

    def close(self) -> None:
        """Release the sockets. Abandoned `send` calls may still be running."""


@runtime_checkable
class AsyncConnection(Protocol):
    """A connection that reports results by callback, so a call needs no thread. `prepare` is used instead of `send`."""

    def prepare(self, message: Message, on_result: Callable[[SendResult], None]) -> Callable[[], None]:
        """Return a function that starts one attempt to send `message`.

        Unless that function raises, `on_result` is called exactly once, from any thread, within a bounded time.
        """


class Destination(Protocol):
    """A server that receives events. It contains only settings, so a forked process can continue to use it."""

    flush_options: tuple[str, ...]
    """The `bq-lineage flush` options that this destination needs in addition to what its routes store."""
    legacy_routes: tuple[Route, ...]
    """The routes under which release 0.1.0 stored this destination's state, if they differ from today's."""

    def get_route(self, event: Event) -> Route:
        """Return the route for `event`, or raise LineageError if there is none. This is called for every event."""

    def serves_route(self, route: Route) -> bool:
        """Return whether this destination may send the outbox events that are stored for `route`."""

    def get_policy(self, route: Route) -> SendPolicy:
        """Return the send settings for `route`."""

    def connect(self, route: Route) -> Connection:
        """Open a connection to `route`. This is called on a worker thread before the first send.

        A LineageError suspends the route, and its message is added to `Report.remedies`.
        """


class EventWriter(Protocol):
    """A file or stream. It receives every event immediately, on the caller's thread, and uses no state directory."""

    def write(self, lines: bytes) -> None:
        """Append `lines`, which are complete JSON Lines, or raise LineageError."""

    def close(self) -> None: ...


@dataclass
class DestinationSet:
    """All the destinations of one emitter."""

    writers: list[EventWriter] = field(default_factory=list)
    servers: list[Destination] = field(default_factory=list)
    is_default: bool = False
    """Whether no destination was passed or configured, so that standard output is used."""
    process_event: Callable[[Event], Event | None] | None = None
    """Applied to each event before delivery. It returns a copy, because facets are shared, or None to drop it."""
