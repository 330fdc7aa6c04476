"""Order one route's messages. A run's messages are sent one at a time, START first; runs are independent."""

import heapq
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from bq_lineage.delivery.message import STAGE_FINAL, STAGE_START, Message
from bq_lineage.delivery.scheduling.ready_queue import ReadyQueue
from bq_lineage.delivery.state.outbox import OutboxBatch


@dataclass(slots=True, eq=False)
class QueueEntry:
    """A queued message with its retry state."""

    message: Message
    batch: OutboxBatch
    attempt_count: int = 0
    duplicate_count: int = 0
    """The number of later messages that were dropped as duplicates of this one."""
    retry_delays: Iterator[float] | None = None
    has_completed_predecessor: bool = False
    """Whether an earlier message of the same run was accepted or rejected."""


class SendQueue:
    """A queue of messages for each run. Runs are keyed by `Message.run_id_hash`.

    Each run is in exactly one state: ready, in flight, delayed until a retry, suspended until the route resumes, or
    awaiting the commit of its START's receipt.
    """

    def __init__(self) -> None:
        self.ready_runs = ReadyQueue(self._is_run_deferred)
        self.delayed_runs: list[tuple[float, int]] = []
        """A heap of `(retry_time, run_id_hash)`."""
        self.size_bytes = 0
        """The total size of the queued messages."""
        self.is_blocked_on_commit = False
        """Whether a message can be sent as soon as the receipts are committed."""
        self._entries_by_run: dict[int, deque[QueueEntry]] = {}
        self._entry_by_event_hash: dict[int, QueueEntry] = {}
        self._runs_awaiting_commit: set[int] = set()
        self._suspended_runs: list[int] = []

    def _is_run_deferred(self, run_id_hash: int) -> bool:
        return self._entries_by_run[run_id_hash][0].batch.name.is_deferred

    def add_message(self, message: Message, batch: OutboxBatch) -> bool:
        """Queue `message`, which belongs to `batch`. Return False if it is dropped as a duplicate.

        A START also counts as a duplicate if its run's final event was already attempted.
        """
        run_id_hash = message.run_id_hash
        run_entries = self._entries_by_run.get(run_id_hash)
        attempted_entry = run_entries[0] if run_entries and run_entries[0].attempt_count else None
        is_start = message.stage == STAGE_START
        original = self._entry_by_event_hash.get(message.event_hash)
        if not original and is_start and attempted_entry and attempted_entry.message.stage == STAGE_FINAL:
            original = attempted_entry
        if original:
            original.duplicate_count += 1
            return False
        entry = self._entry_by_event_hash[message.event_hash] = QueueEntry(message, batch)
        self.size_bytes += len(message.body)
        if run_entries is None:
            self._entries_by_run[run_id_hash] = deque([entry])
            self.ready_runs.append(run_id_hash)
        elif is_start:
            run_entries.insert(1 if attempted_entry else 0, entry)
        else:
            run_entries.append(entry)
        self.is_blocked_on_commit |= run_id_hash in self._runs_awaiting_commit
        return True

    def peek_ready_entry(self) -> QueueEntry:
        """Return the entry that is sent next. `ready_runs` must not be empty."""
        return self._entries_by_run[self.ready_runs.peek()][0]

    def pop_ready_entries(
        self, max_count: int, max_bytes: int, try_acquire_slot: Callable[[Message], bool]
    ) -> list[QueueEntry]:
        """Return the first entry of up to `max_count` ready runs, until `try_acquire_slot` returns False for one.

        Only a single entry may exceed `max_bytes`.
        """
        entries: list[QueueEntry] = []
        total_bytes = 0
        while self.ready_runs and len(entries) < max_count:
            entry = self.peek_ready_entry()
            total_bytes += len(entry.message.body)
            if (entries and total_bytes > max_bytes) or not try_acquire_slot(entry.message):
                break
            self.ready_runs.popleft()
            entry.attempt_count += 1
            entries.append(entry)
        return entries

    def prioritize_least_attempted(self) -> None:
        """Move the newest of the least attempted runs to the front.

        Its result distinguishes a server outage from a series of events that always fail.
        """

        def get_priority(run_id_hash: int) -> tuple[int, bool]:
            entry = self._entries_by_run[run_id_hash][0]
            return entry.attempt_count, not entry.has_completed_predecessor

        self.ready_runs.move_to_front(min(reversed(self.ready_runs), key=get_priority))

    def complete_entry(self, entry: QueueEntry, *, await_commit: bool) -> None:
        """Remove `entry`. With `await_commit`, its run is not ready again until `release_committed_runs`."""
        run_id_hash = entry.message.run_id_hash
        self._entries_by_run[run_id_hash].popleft()
        del self._entry_by_event_hash[entry.message.event_hash]
        self.size_bytes -= len(entry.message.body)
        if await_commit:
            self._runs_awaiting_commit.add(run_id_hash)
            if self._entries_by_run[run_id_hash]:
                self.is_blocked_on_commit = True
                # Otherwise deferred runs could use up the quota, and this run's links would wait for another minute.
                self.ready_runs.is_deferred_paused |= not self._is_run_deferred(run_id_hash)
        else:
            self._advance_run(run_id_hash)

    def _advance_run(self, run_id_hash: int) -> None:
        if run_entries := self._entries_by_run[run_id_hash]:
            run_entries[0].has_completed_predecessor = True
            self.ready_runs.appendleft(run_id_hash)  # Partly sent runs take priority over new runs.
        else:
            del self._entries_by_run[run_id_hash]

    def release_committed_runs(self) -> None:
        """Advance the runs that were awaiting a commit."""
        for run_id_hash in self._runs_awaiting_commit:
            self._advance_run(run_id_hash)
        self._runs_awaiting_commit = set()
        self.is_blocked_on_commit = False
        self.ready_runs.is_deferred_paused = False

    def delay_run(self, entry: QueueEntry, retry_time: float) -> None:
        heapq.heappush(self.delayed_runs, (retry_time, entry.message.run_id_hash))

    def release_delayed_runs(self, now: float) -> None:
        """Mark as ready the delayed runs whose retry time is `now` or earlier."""
        while self.delayed_runs and self.delayed_runs[0][0] <= now:
            self.ready_runs.append(heapq.heappop(self.delayed_runs)[1])

    def suspend_run(self, entry: QueueEntry) -> None:
        self._suspended_runs.append(entry.message.run_id_hash)

    def release_suspended_runs(self) -> None:
        self.ready_runs.extend(self._suspended_runs)
        self._suspended_runs = []
