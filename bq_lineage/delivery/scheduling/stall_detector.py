"""Detect that a route makes no progress, so that `flush` and `emit` stop waiting for it."""

import math
import time

from bq_lineage.delivery.scheduling.counters import DeliveryCounters
from bq_lineage.delivery.scheduling.rate_limiter import RateLimiter

_NEW_EVENT_GRACE_SECONDS = 10.0
"""How long a flush waits for new events even if older ones have timed out. It exceeds the longest back-off delay."""


class StallDetector:
    """Measure how long attempts have continued without a message being accepted or rejected.

    Waiting for the rate limit is not a stall. Only its RouteSender calls the `record_*` methods and `reset_timer`.
    All times are `time.monotonic` values.
    """

    def __init__(
        self, timeout: float, max_retries: int | None, rate_limiter: RateLimiter, counters: DeliveryCounters
    ) -> None:
        self.timeout = timeout
        self._max_retries = max_retries
        self._rate_limiter = rate_limiter
        self._counters = counters
        self._stalled_since = math.inf
        """The start of the current period without progress, or infinity if no attempt is outstanding."""
        self._last_ingest_time = -math.inf

    def record_new_events(self, now: float) -> None:
        self._last_ingest_time = now

    def record_attempt(self, now: float) -> None:
        """Start the timer unless it is running."""
        self._stalled_since = min(self._stalled_since, now)

    def record_progress(self, now: float) -> None:
        """Restart the timer, or stop it if no call is in flight."""
        self._stalled_since = now if self._rate_limiter.in_flight_count else math.inf

    def reset_timer(self) -> None:
        self._stalled_since = math.inf

    @property
    def flush_deadline(self) -> float:
        """The time at which a flush ends if no progress is made before then."""
        grace_deadline = self._last_ingest_time + min(self.timeout, _NEW_EVENT_GRACE_SECONDS)
        return max(self._stalled_since + self.timeout, grace_deadline)

    def has_timed_out(self) -> bool:
        """Return whether a flush should stop waiting for the route."""
        return self._has_stopped_retrying() or time.monotonic() >= self.flush_deadline

    def is_stalled_for(self, seconds: float) -> bool:
        """Return whether the route has stopped retrying, or has made no progress for `seconds`."""
        return self._has_stopped_retrying() or time.monotonic() >= self._stalled_since + seconds

    def _has_stopped_retrying(self) -> bool:
        if self._counters.setup_error and not self._rate_limiter.in_flight_count:
            return True
        return self._max_retries is not None and self._rate_limiter.backoff_count > self._max_retries + 1
