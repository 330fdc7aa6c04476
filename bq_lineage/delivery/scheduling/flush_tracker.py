"""Pass flush requests from caller threads to a route's scheduler thread, and their progress back."""


class FlushTracker:
    """Track flushes by increasing ids. Completing a flush also completes all earlier ones.

    No lock is needed: only callers write in `add_request`, and only the scheduler thread in the other methods.
    """

    def __init__(self) -> None:
        self.latest_id = 0
        self.covered_message_count = 0
        """The number of messages that were enqueued before the latest request."""
        self._retry_request_count = 0
        self._consumed_retry_count = 0
        self._saved_id = 0
        self._done_id = 0
        self._has_failed_events = False

    def add_request(self, enqueued_count: int, *, retry_failed: bool) -> int:
        """Request a flush and return its id. With `retry_failed`, events that an earlier flush left are retried."""
        self._retry_request_count += retry_failed
        self.covered_message_count = enqueued_count
        self.latest_id += 1
        return self.latest_id

    def is_saved(self, flush_id: int) -> bool:
        """Return whether the sender has tried to save every message that was enqueued before `flush_id`."""
        return self._saved_id >= flush_id

    def is_done(self, flush_id: int) -> bool:
        """Return whether `flush_id` has ended, because nothing is left to send or delivery has stalled."""
        return self._done_id >= flush_id

    def mark_saved(self, flush_id: int) -> None:
        self._saved_id = flush_id

    def mark_done(self, flush_id: int, *, has_failed_events: bool) -> None:
        self._has_failed_events = has_failed_events
        self._done_id = flush_id

    def consume_retry_request(self) -> bool:
        """Return whether a request since the previous call asks to retry events that an earlier flush left."""
        request_count = self._retry_request_count
        has_new_request = request_count > self._consumed_retry_count
        self._consumed_retry_count = request_count
        return has_new_request and self._has_failed_events

    def clear_failed_events(self) -> None:
        """Record that the events left by an earlier flush are being retried."""
        self._has_failed_events = False
