"""Call the Data Lineage API for one project and location."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from queue import SimpleQueue
from typing import Any

from google.api_core import exceptions
from google.api_core.gapic_v1 import client_info, routing_header

from bq_lineage.credentials import CallerIdentity
from bq_lineage.delivery.destinations.google import endpoints, errors
from bq_lineage.delivery.destinations.google.calls import ApiCall, CallFailedError, CallPlanner, CallSequence
from bq_lineage.delivery.destinations.google.channels import ChannelPool
from bq_lineage.delivery.destinations.google.limits import UnsendableEventError
from bq_lineage.delivery.destinations.google.quota import QuotaWindow
from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import Route, SendResult

CALL_TIMEOUT_SECONDS = 20.0

_SERVICE_PATH = "/google.cloud.datacatalog.lineage.v1.Lineage/"
_WRITE_METHODS = ("CreateLineageEvent", "DeleteLineageEvent")
"""The methods that count against the write quota, which is separate from the quota for events."""
_METHOD_FAILURE_KINDS = ("rejected", "permission_denied", "endpoint_unavailable")
"""The failures that may affect only one method. If the event was accepted, they do not suspend the route."""


@dataclass(slots=True)
class _SendAttempt:
    event_hash: int
    calls: CallSequence
    current_call: ApiCall
    on_result: Callable[[SendResult], None]
    endpoint: str = ""
    event_call_count: int = 0
    """The calls of this attempt that count against the quota for events."""
    has_progressed: bool = False
    """Whether a call of this or an earlier attempt has succeeded."""


@lru_cache(maxsize=1024)
def _build_metadata(routing_parameter: tuple[str, str]) -> tuple[tuple[str, str], ...]:
    return routing_header.to_grpc_metadata((routing_parameter,)), client_info.ClientInfo().to_grpc_metadata()


class GoogleConnection:
    """An AsyncConnection that uses gRPC futures. The client's blocking method would need a thread for each call."""

    def __init__(
        self, route: Route, caller: CallerIdentity, channel_pool: ChannelPool, write_quota: QuotaWindow
    ) -> None:
        self._route = route
        self._caller = caller
        self._location = route.location or ""
        self._planner = CallPlanner(route, caller)
        self._write_quota = write_quota
        self._channel_pool = channel_pool
        channel_pool.add_reference()
        self._interrupted_attempts: dict[int, _SendAttempt] = {}
        """The attempts that failed after their first call, by `event_hash`. A retry continues at the failed call."""

    def send(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        result_queues: list[SimpleQueue[SendResult]] = [SimpleQueue() for _ in messages]
        for message, result_queue in zip(messages, result_queues, strict=True):
            self.prepare(message, result_queue.put)()
        return zip(messages, map(SimpleQueue.get, result_queues), strict=True)

    def prepare(self, message: Message, on_result: Callable[[SendResult], None]) -> Callable[[], None]:
        if attempt := self._interrupted_attempts.pop(message.event_hash, None):
            attempt.on_result = on_result
            attempt.event_call_count = 0
            return partial(self._start_call, attempt)
        calls = self._planner.generate_calls(message)
        try:
            return partial(self._start_call, _SendAttempt(message.event_hash, calls, next(calls), on_result))
        except UnsendableEventError as error:
            return partial(on_result, SendResult("rejected", str(error), call_count=0))

    def _start_call(self, attempt: _SendAttempt) -> None:
        call = attempt.current_call
        if call.method in _WRITE_METHODS and not self._write_quota.try_acquire():
            self._finish_attempt(attempt, SendResult("retry", f"the quota for {call.method} is used up"))
            return
        attempt.endpoint = endpoints.get_active_endpoint(self._route.urls, self._location)
        method = self._channel_pool.get_rpc_method(attempt.endpoint, _SERVICE_PATH + call.method)
        metadata = _build_metadata(call.routing_parameter)
        future = method.future(call.request, timeout=CALL_TIMEOUT_SECONDS, metadata=metadata)
        future.add_done_callback(partial(self._handle_response, attempt))

    def _handle_response(self, attempt: _SendAttempt, future: Any) -> None:
        try:
            if (result := self._advance_attempt(attempt, future)) is None:
                self._start_call(attempt)
                return
        except StopIteration:
            result = SendResult("accepted")
        except UnsendableEventError as error:
            result = SendResult("rejected", str(error))
        except Exception as error:  # gRPC ignores exceptions in callbacks, so the message would get no result.
            attempt.has_progressed = False  # The sequence may have ended, so a retry starts a new one.
            result = SendResult("retry", f"{attempt.endpoint}: {type(error).__name__}")
        self._finish_attempt(attempt, result)

    def _advance_attempt(self, attempt: _SendAttempt, future: Any) -> SendResult | None:
        """Return the result of a failed `attempt`, or None if it continues. Raise StopIteration if it is complete."""
        is_event_call = attempt.current_call.method == "ProcessOpenLineageRunEvent"
        if (error := future.exception()) is None:
            attempt.event_call_count += is_event_call
            attempt.has_progressed = True
            attempt.current_call = attempt.calls.send(future.result())
            return None
        failure = errors.classify_error(exceptions.from_grpc_error(error))
        if failure.should_fall_back and endpoints.advance_endpoint(
            attempt.endpoint, self._route.urls, self._location, failure.message
        ):
            return None
        attempt.event_call_count += is_event_call
        if not is_event_call:
            if failure.kind in _METHOD_FAILURE_KINDS and not failure.should_fall_back:
                attempt.current_call = attempt.calls.throw(CallFailedError(failure))
                return None
            # Another quota is exhausted, so events need not slow down.
            failure = failure._replace(is_throttled=False)
        return errors.build_send_result(failure, self._route, attempt.endpoint, self._caller.iam_member)

    def _finish_attempt(self, attempt: _SendAttempt, result: SendResult) -> None:
        if attempt.has_progressed and result.status not in ("accepted", "rejected"):
            self._interrupted_attempts[attempt.event_hash] = attempt
        call_count = attempt.event_call_count
        attempt.on_result(result if call_count == 1 else result._replace(call_count=call_count))

    def close(self) -> None:
        self._channel_pool.release_reference()
