"""The threads that make the blocking calls of one destination. All of its routes share them.

They are daemon threads, unlike those of concurrent.futures, so a call that hangs cannot prevent the process's exit.
"""

import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue
from typing import cast

from bq_lineage.delivery.protocol import AsyncConnection, Connection, SendPolicy, SendResult
from bq_lineage.delivery.scheduling.send_queue import QueueEntry
from bq_lineage.errors import LineageError
from bq_lineage.masking import mask_error


class WorkerPool:
    """Run functions on up to `policy.max_workers` threads, which start when they are needed."""

    def __init__(self, policy: SendPolicy) -> None:
        self._policy = policy
        self._work_queue: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._lock = threading.Lock()
        self._thread_count = 0
        self._unfinished_count = 0
        self.is_async = False
        """Whether the destination's connections are AsyncConnections, whose calls do not each need a thread."""
        self.busy_clients: set[RouteClient] = set()
        """The clients that have a message in flight."""

    @property
    def concurrency_share(self) -> int:
        """The number of messages that each busy route may have in flight, so that no route can starve the others."""
        return max(1, self._policy.max_workers * self._policy.max_batch_size // max(1, len(self.busy_clients)))

    @property
    def has_capacity(self) -> bool:
        return self.is_async or self._unfinished_count < self._policy.max_workers

    def submit_work(self, function: Callable[[], None]) -> None:
        """Queue a call of `function`. Raise RuntimeError if no thread can start, as at interpreter exit."""
        max_thread_count = 1 if self.is_async else self._policy.max_workers  # More would only contend for the GIL.
        with self._lock:
            if self._thread_count <= self._unfinished_count and self._thread_count < max_thread_count:
                threading.Thread(target=self._run_worker, name="bq-lineage-send", daemon=True).start()
                self._thread_count += 1
            self._unfinished_count += 1
        self._work_queue.put(function)

    def record_finished(self) -> None:
        """Free the capacity that a submitted function used. Each function calls this once."""
        with self._lock:
            self._unfinished_count -= 1

    def close(self) -> None:
        self._work_queue.put(None)

    def _run_worker(self) -> None:
        while (function := self._work_queue.get()) is not None:
            function()
        self._work_queue.put(None)  # Stop the next thread too.


class RouteClient:
    """Send one route's entries on the threads of `pool`, and append exactly one result for each entry to `results`.

    `on_change` is called, from any thread, after a result is appended or a thread becomes free.
    """

    def __init__(self, pool: WorkerPool, connect: Callable[[], Connection], on_change: Callable[[], None]) -> None:
        self._pool = pool
        self._connect = connect
        self._on_change = on_change
        self._connection: Connection | None = None
        self._connection_lock = threading.Lock()
        self._is_async = False
        self._is_closed = False
        self._unfinished_calls: deque[None] = deque()
        """One item for each submitted call that has not returned."""
        self._in_flight_count = 0
        self._results: deque[tuple[QueueEntry, SendResult]] = deque()

    @property
    def is_async(self) -> bool:
        return self._is_async

    @property
    def free_slot_count(self) -> int:
        """The number of additional entries that may be submitted. An idle route may always queue one call."""
        if self._unfinished_calls and not self._pool.has_capacity:
            return 0
        return max(0, self._pool.concurrency_share - self._in_flight_count)

    def submit_entries(self, entries: list[QueueEntry]) -> None:
        """Queue `entries` to be sent in one call."""
        self._in_flight_count += len(entries)
        self._pool.busy_clients.add(self)
        self._unfinished_calls.append(None)
        try:
            self._pool.submit_work(partial(self._run_call, entries))
        except RuntimeError as error:  # The entries can still be saved.
            self._unfinished_calls.pop()
            for entry in entries:
                self._put_result(entry, SendResult("retry", str(error)))

    def pop_results(self) -> list[tuple[QueueEntry, SendResult]]:
        results = [self._results.popleft() for _ in range(len(self._results))]
        self._in_flight_count -= len(results)
        if not self._in_flight_count:
            self._pool.busy_clients.discard(self)
        return results

    def close(self) -> None:
        self._is_closed = True
        if self._connection:
            with suppress(Exception):  # The results are already recorded, so an error here changes nothing.
                self._connection.close()

    def _run_call(self, entries: list[QueueEntry]) -> None:
        if not self._is_closed:  # An event that was sent after `close` would get no receipt.
            self._send_entries(entries)
        self._pool.record_finished()
        self._unfinished_calls.pop()
        self._on_change()

    def _send_entries(self, entries: list[QueueEntry]) -> None:
        pending_entries = {entry.message.event_hash: entry for entry in entries}
        fallback_result = SendResult("retry", "no response")
        try:
            connection = self._get_connection()
            if self._is_async:
                self._start_async_calls(cast("AsyncConnection", connection), entries)
                return
            for message, result in connection.send([entry.message for entry in entries]):
                self._put_result(pending_entries.pop(message.event_hash), result)
        except Exception as error:  # Third-party transports can raise any exception.
            fallback_result = _convert_exception(error)
        for entry in pending_entries.values():
            self._put_result(entry, fallback_result)

    def _get_connection(self) -> Connection:
        with self._connection_lock:
            if self._connection is None:
                self._connection = self._connect()
                self._is_async = self._pool.is_async = isinstance(self._connection, AsyncConnection)
            return self._connection

    def _start_async_calls(self, connection: AsyncConnection, entries: list[QueueEntry]) -> None:
        """Prepare all `entries` before starting any call, which uses less CPU than alternating the two steps."""
        prepared_calls = []
        for entry in entries:
            try:
                prepared_calls.append((entry, connection.prepare(entry.message, partial(self._put_result, entry))))
            except Exception as error:
                self._put_result(entry, _convert_exception(error))
        for entry, start_call in prepared_calls:
            try:
                start_call()
            except Exception as error:
                self._put_result(entry, _convert_exception(error))

    def _put_result(self, entry: QueueEntry, result: SendResult) -> None:
        self._results.append((entry, result))
        self._on_change()


def _convert_exception(error: Exception) -> SendResult:
    if isinstance(error, LineageError):
        return SendResult("stop", str(error))
    return SendResult("retry", f"{type(error).__name__}: {mask_error(str(error))[:300]}")
