"""The `composite` transport with `continue_on_success: false`, which stops at the first member to accept an event."""

import threading
from collections.abc import Iterator, Sequence

from bq_lineage.delivery.destinations.openlineage.routes import SingleRouteDestination
from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import (
    ACCEPTED,
    Connection,
    Destination,
    DestinationSet,
    Route,
    SendPolicy,
    SendResult,
)
from bq_lineage.errors import LineageError

_STATUS_PRECEDENCE = ("accepted", "retry", "throttled", "stop", "rejected")
"""The members' earliest status in this order applies, so an event is rejected only if every member rejects it."""


class FailoverDestination(SingleRouteDestination):
    """Tries `members` in order for each event."""

    def __init__(self, members: Sequence[DestinationSet], route: Route) -> None:
        super().__init__(route)
        self._members = members

    def get_policy(self, route: Route) -> SendPolicy:
        return SendPolicy(max_workers=16)

    def connect(self, route: Route) -> Connection:
        return _FailoverConnection(self._members)


class _FailoverConnection:
    def __init__(self, members: Sequence[DestinationSet]) -> None:
        self._members = members
        self._connections: dict[Route, tuple[Connection, threading.Semaphore]] = {}
        self._lock = threading.Lock()

    def send(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        for message in messages:
            results = []
            for member in self._members:
                results.append(self._send_to_member(member, message))
                if results[-1].status == "accepted":
                    break
            yield message, min(results, key=lambda result: _STATUS_PRECEDENCE.index(result.status))

    def _send_to_member(self, member: DestinationSet, message: Message) -> SendResult:
        try:
            for writer in member.writers:
                with self._lock:
                    writer.write(message.body + b"\n")
            results = [self._send_to_server(server, message) for server in member.servers]
        except LineageError as error:
            return SendResult("stop", str(error))
        return next((result for result in results if result.status != "accepted"), ACCEPTED)

    def _send_to_server(self, server: Destination, message: Message) -> SendResult:
        route = server.get_route(message.decode_event())
        with self._lock:
            if route not in self._connections:
                max_workers = server.get_policy(route).max_workers
                self._connections[route] = server.connect(route), threading.Semaphore(max_workers)
        connection, semaphore = self._connections[route]
        with semaphore:
            results = [result for _, result in connection.send([message])]
        return results[0] if results else SendResult("retry", "the connection returned no result")

    def close(self) -> None:
        for connection, _ in self._connections.values():
            connection.close()
        for member in self._members:
            for writer in member.writers:
                writer.close()
