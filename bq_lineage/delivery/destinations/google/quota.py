"""The quotas of the Data Lineage API, which apply to each project and location."""

import threading
import time
from collections import deque

_MULTI_REGIONS = ("us", "eu", "asia")
_WINDOW_SECONDS = 60


def get_event_quota(location: str | None) -> int:
    """Return the number of ProcessOpenLineageRunEvent calls per minute that are allowed in `location`."""
    return 1000 if location in _MULTI_REGIONS else 2000


def get_write_quota(location: str | None) -> int:
    """Return the number of other write calls per minute that are allowed in `location`."""
    return 6000 if location in _MULTI_REGIONS else 12_000


class QuotaWindow:
    """Allow at most `max_call_count` calls in any minute. Threads may share it."""

    def __init__(self, max_call_count: int) -> None:
        self._call_times: deque[float] = deque(maxlen=max(1, max_call_count))
        self._lock = threading.Lock()

    def try_acquire(self) -> bool:
        """Count one call and return True, or return False if the quota is used up."""
        with self._lock:
            now = time.monotonic()
            if len(self._call_times) == self._call_times.maxlen and self._call_times[0] > now - _WINDOW_SECONDS:
                return False
            self._call_times.append(now)
            return True
