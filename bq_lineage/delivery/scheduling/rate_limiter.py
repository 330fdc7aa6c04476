"""Limit one route's call rate and concurrency: stay within its quota, and back off while its server is failing."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from google.api_core.retry import exponential_sleep_generator

from bq_lineage.delivery.protocol import SendPolicy, SendResult

_SECONDS_PER_MINUTE = 60.0
_INITIAL_CONCURRENCY = 32
_MAX_BURST_CONCURRENCY = 64
"""The maximum calls in flight during a burst. If another client has used up the quota, at most this many fail."""
_OUTAGE_FAILURE_COUNT = 20
"""The number of different events that must fail consecutively before the server is considered to be down."""
_DESTINATION_OUTAGE_FAILURE_COUNT = 100
"""After this many consecutive failures over all routes of a destination, one failure marks a route as down."""
_MAX_CATCH_UP_SECONDS = 0.5
"""How far evenly spaced calls may fall behind schedule and still catch up, as after a slow state write."""


def generate_backoff_delays(policy: SendPolicy) -> Iterator[float]:
    """Return an endless iterator of delays in seconds: exponential back-off with full jitter."""
    delays: Iterator[float] = exponential_sleep_generator(policy.initial_delay_seconds, policy.max_delay_seconds)
    return delays


@dataclass
class DestinationHealth:
    """The state that the rate limiters of one destination share. A lost update between threads is harmless."""

    consecutive_failure_count: int = 0


class RateLimiter:
    """Decide when calls may start, and how many.

    By default, a minute's quota may be used in one burst, so that small runs finish quickly. Calls are spaced evenly
    if `rate_per_minute` is set, or after a throttled call shows that other clients share the quota. The limit is
    divided by `task_count`. All times are `time.monotonic` values.
    """

    def __init__(
        self, policy: SendPolicy, rate_per_minute: float | None, task_count: int, health: DestinationHealth
    ) -> None:
        self._health = health
        self._policy = policy
        self.limit_per_minute = (policy.quota_per_minute if rate_per_minute is None else rate_per_minute) / task_count
        self._is_evenly_spaced = bool(self.limit_per_minute) and (
            rate_per_minute is not None or self.limit_per_minute < 1
        )
        self._calls_per_second = self.limit_per_minute / _SECONDS_PER_MINUTE
        self._next_slot_time = -math.inf
        """The scheduled time of the next call, when calls are evenly spaced."""
        self._last_slowdown_time = -math.inf
        self._backoff_until = -math.inf
        self._retry_after_until = -math.inf
        """The end of the delay that the server requested."""
        self._response_times: deque[float] = deque()
        """The response time of each call in the last minute, which is no earlier than the server counted the call."""
        self._max_concurrency = policy.max_workers * policy.max_batch_size
        if self.limit_per_minute and not self._is_evenly_spaced:
            self._max_concurrency = min(self._max_concurrency, _MAX_BURST_CONCURRENCY)
        self._concurrency = self._max_concurrency
        if policy.timeout_seconds is None:  # Otherwise LatencyLimiter starts low.
            self._concurrency = min(self._max_concurrency, max(_INITIAL_CONCURRENCY, policy.max_batch_size))
        self._failed_event_hashes: set[int] = set()
        self._backoff_delays = generate_backoff_delays(policy)
        self.in_flight_count = 0
        self.backoff_count = 0
        """The number of consecutive times that the whole route has backed off."""

    @property
    def prefetch_count(self) -> int:
        """The number of messages to keep ready in the send queue."""
        return max(self._max_concurrency, 2) * 2

    @property
    def is_server_down(self) -> bool:
        is_destination_down = self._health.consecutive_failure_count >= _DESTINATION_OUTAGE_FAILURE_COUNT
        return len(self._failed_event_hashes) >= (1 if is_destination_down else _OUTAGE_FAILURE_COUNT)

    def get_capacity(self, now: float) -> int:
        """Return the number of additional calls that may start at `now`."""
        if now < self.get_next_send_time(now):
            return 0
        capacity = self._concurrency - self.in_flight_count
        if self._is_evenly_spaced:
            self._next_slot_time = max(self._next_slot_time, now - _MAX_CATCH_UP_SECONDS)
            return min(capacity, int((now - self._next_slot_time) * self._calls_per_second) + 1)
        if self.limit_per_minute:
            return min(capacity, int(self.limit_per_minute) - len(self._response_times) - self.in_flight_count)
        return capacity

    def get_next_send_time(self, now: float) -> float:
        """Return the earliest time at which a call may start."""
        while self._response_times and self._response_times[0] <= now - _SECONDS_PER_MINUTE:
            self._response_times.popleft()
        paused_until = max(self._backoff_until, self._retry_after_until)
        if self._is_evenly_spaced:
            return max(paused_until, self._next_slot_time)
        if self._response_times and len(self._response_times) + self.in_flight_count >= int(self.limit_per_minute):
            return max(paused_until, self._response_times[0] + _SECONDS_PER_MINUTE)
        return paused_until

    def discard_unused_slots(self, until: float) -> None:
        """Drop the call slots before `until`, so that an idle period is not followed by a burst."""
        self._next_slot_time = max(self._next_slot_time, until)

    def record_started(self, call_count: int) -> None:
        self.in_flight_count += call_count
        if self._is_evenly_spaced:
            self._next_slot_time += call_count / self._calls_per_second

    def record_result(self, event_hash: int, result: SendResult, now: float) -> None:
        """Count `result` against the quota, and adjust the rate and concurrency to it."""
        self.in_flight_count -= 1
        if self._is_evenly_spaced:
            self._next_slot_time += (result.call_count - 1) / self._calls_per_second
        elif self.limit_per_minute:
            self._response_times.extend([now] * result.call_count)
        if result.retry_after_seconds:
            self._retry_after_until = max(self._retry_after_until, now + result.retry_after_seconds)
        max_calls_per_second = self.limit_per_minute / _SECONDS_PER_MINUTE
        if result.status in ("accepted", "rejected"):
            self._concurrency = min(self._max_concurrency, self._concurrency + 1)
            # About 110 responses undo one slowdown, so a shared quota throttles about one call in a hundred.
            self._calls_per_second = min(max_calls_per_second, self._calls_per_second * 1.002)
            self._health.consecutive_failure_count = 0
            self.reset_failures()
            return
        self._health.consecutive_failure_count += result.status == "retry"
        if not self.is_server_down:
            self._failed_event_hashes.add(event_hash)
        is_throttled = result.status == "throttled"
        if is_throttled and self.limit_per_minute and now > self._last_slowdown_time + 1:
            self._is_evenly_spaced = True
            self._last_slowdown_time = now
            self._calls_per_second = max(self._calls_per_second * 0.8, max_calls_per_second / 4)
        if (is_throttled or self.is_server_down) and now >= self._backoff_until:
            self._concurrency = 1
            self._backoff_until = now + next(self._backoff_delays)
            self.backoff_count += 1
            self.discard_unused_slots(self._backoff_until)

    def reset_failures(self) -> None:
        """Clear the failure history and restart the back-off sequence. A delay that the server requested remains."""
        self._failed_event_hashes.clear()
        if self.backoff_count:
            self.backoff_count = 0
            self._backoff_delays = generate_backoff_delays(self._policy)
