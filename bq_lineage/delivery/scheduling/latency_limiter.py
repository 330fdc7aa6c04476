"""Limit one route's concurrency so that requests do not time out while they wait in a slow server's queue.

A server usually still stores a request that has timed out, so the retry would store the event again.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from bq_lineage.delivery.message import STAGE_MASK, Message
from bq_lineage.delivery.protocol import SendPolicy, SendResult

_INITIAL_LIMIT = 4
_QUEUEING_SHARE = 1 / 3
"""The share of the time between the lowest latency and the timeout that a request may spend in the server's queue."""


@dataclass(slots=True)
class _StageWindow:
    limit: int
    in_flight_count: int = 0
    accepted_count: int = 0
    min_latency_seconds: float = math.inf


class _RequestStart(NamedTuple):
    """The time at which a request started, and the values of its `_StageWindow` at that time."""

    start_time: float
    accepted_count: int
    in_flight_count: int


class LatencyLimiter:
    """Allow as many messages in flight as the server accepts within the target latency (Little's law).

    A fast server's first response lifts the limit. Each stage has its own limit, because a server can take far longer
    for a final event, with its column lineage, than for a START. Without `policy.timeout_seconds`, there is no limit.
    """

    def __init__(self, policy: SendPolicy) -> None:
        self._timeout_seconds = policy.timeout_seconds
        self._windows = [_StageWindow(max(_INITIAL_LIMIT, policy.max_batch_size)) for _ in range(STAGE_MASK + 1)]
        self._start_by_event_hash: dict[int, _RequestStart] = {}

    def has_capacity(self, message: Message) -> bool:
        window = self._windows[message.stage]
        return window.in_flight_count < window.limit

    def try_acquire_slot(self, message: Message, now: float) -> bool:
        """Count `message` as in flight from `now`, or return False if its stage is at the limit."""
        if self._timeout_seconds is None:
            return True
        if not self.has_capacity(message):
            return False
        window = self._windows[message.stage]
        window.in_flight_count += 1
        self._start_by_event_hash[message.event_hash] = _RequestStart(
            now, window.accepted_count, window.in_flight_count
        )
        return True

    def release_slot(self, message: Message, result: SendResult | None, now: float) -> None:
        """Stop counting `message`, and adjust the limit to its `result`, which is None if it was not sent."""
        if self._timeout_seconds is None:
            return
        window = self._windows[message.stage]
        window.in_flight_count -= 1
        start = self._start_by_event_hash.pop(message.event_hash)
        latency_seconds = max(now - start.start_time, 1e-6)
        if result is None or not result.call_count:
            return
        if result.status == "accepted":
            window.accepted_count += 1
            window.min_latency_seconds = min_latency = min(window.min_latency_seconds, latency_seconds)
            target_latency = min_latency + (self._timeout_seconds - min_latency) * _QUEUEING_SHARE
            accepted_per_second = (window.accepted_count - start.accepted_count) / latency_seconds
            window.limit = max(1, round(accepted_per_second * target_latency))
        elif latency_seconds >= self._timeout_seconds * _QUEUEING_SHARE:
            window.limit = max(1, min(window.limit, start.in_flight_count // 2))
