"""One route's undelivered events. They are saved before they are sent, and only the oldest stay in memory."""

from array import array
from collections import Counter, deque
from collections.abc import Callable, Collection
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import product

from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.state.batch_file import BatchName, decode_batch, encode_batch, list_batches, quarantine_file
from bq_lineage.delivery.state.journal import JournalFile
from bq_lineage.delivery.state.store import StateError, StateStore, get_route_directory

_MAX_CACHED_BYTES = 4 * 2**20
"""While the backlog is at most this size, a new batch also stays in memory, so that it need not be read back."""


@dataclass(eq=False)
class OutboxBatch:
    """The messages of one outbox file."""

    name: BatchName
    is_saved: bool = False
    size_bytes: int = 0
    """The total size of the messages, or 0 if another process created the batch."""
    hashes: "array[int]" = field(default_factory=lambda: array("Q"))
    """Alternating `run_id_hash` and `event_hash` values, or empty if another process created the batch.

    If the file disappears, they are looked up in the receipts to find out which messages were sent.
    """
    pending_messages: dict[int, Message] | None = None
    """The unacknowledged messages by `event_hash`, or None while they are only in the file."""
    journal_file: JournalFile | None = None
    """The journal file that contains the messages, if the batch has no file of its own."""
    merged_into: "OutboxBatch | None" = None
    """The batch that has taken over the pending messages."""


def _create_batch(messages: dict[int, Message], same_time_as: BatchName | None, is_deferred: bool) -> OutboxBatch:
    return OutboxBatch(
        BatchName.generate_unique(len(messages), same_time_as, is_deferred=is_deferred),
        size_bytes=sum(len(message.body) for message in messages.values()),
        hashes=array("Q", [value for message in messages.values() for value in message[:2]]),
        pending_messages=messages,
    )


class Outbox:
    """A queue of batches. Each is loaded in turn, and deleted after its last message is acknowledged.

    `on_error` receives the message of each state error that does not stop delivery.
    """

    def __init__(self, store: StateStore, route: Route, on_error: Callable[[str], None]) -> None:
        self._store = store
        self._route = route
        self._on_error = on_error
        self.route_directory = get_route_directory(route)
        self.queued_batches: deque[OutboxBatch] = deque()
        """The batches that are not yet loaded into the send queue: oldest first, with the deferred ones last."""
        self.size_bytes = 0
        """The total size of the unfinished batches that this process created."""
        self.deferred_bytes = 0
        """The part of `size_bytes` that is in deferred batches."""
        self.unsaved_batches: set[OutboxBatch] = set()
        self.journaled_bytes = 0
        """The total size of the unfinished batches that are saved only in the journal."""
        self._batch_count_by_journal_file: Counter[JournalFile] = Counter()
        self._releasable_journal_files: list[JournalFile] = []
        self._skipped_batches: list[OutboxBatch] = []
        self._unfinished_by_stem: dict[str, OutboxBatch] = {}
        self._finished_names: list[BatchName] = []
        self._unsaved_rejections: list[tuple[Message, str]] = []

    def add_messages(
        self,
        messages: dict[int, Message],
        deferred_runs: Collection[int],
        journal_file: JournalFile | None,
        *,
        is_backlog_full: bool,
    ) -> int:
        """Save and queue `messages`, which are keyed by `event_hash`. Return the number that are dropped.

        The messages of `deferred_runs` form a separate, deferred batch. If `journal_file` contains the messages, they
        get a file only in `checkpoint_journal`. A batch that cannot be saved is kept in memory, unless
        `is_backlog_full`.
        """
        if journal_file and (is_backlog_full or not messages):
            self._releasable_journal_files.append(journal_file)
            journal_file = None
        messages_by_deferral: dict[bool, dict[int, Message]] = {False: {}, True: {}}
        for event_hash, message in messages.items():
            messages_by_deferral[message.run_id_hash in deferred_runs][event_hash] = message
        dropped_count = 0
        for is_deferred, batch_messages in messages_by_deferral.items():
            if not batch_messages:
                continue
            batch = _create_batch(batch_messages, journal_file.name if journal_file else None, is_deferred)
            if journal_file:
                batch.journal_file = journal_file
                self._batch_count_by_journal_file[journal_file] += 1
                self.journaled_bytes += batch.size_bytes
            elif not self._save_new_batch(batch, is_backlog_full=is_backlog_full):
                dropped_count += len(batch_messages)
                continue
            self._add_size(batch, batch.size_bytes)
            self._enqueue_batch(batch)
        return dropped_count

    def _save_new_batch(self, batch: OutboxBatch, *, is_backlog_full: bool) -> bool:
        if self._store.is_durable or not is_backlog_full:  # Cloud Run's local disk also uses the task's memory.
            self._save_batch(batch)
        if not batch.is_saved:
            if is_backlog_full:
                return False
            self.unsaved_batches.add(batch)
        elif self.size_bytes > _MAX_CACHED_BYTES:
            batch.pending_messages = None
        return True

    def checkpoint_journal(self) -> int:
        """Merge the batches that are saved only in the journal, and write them to the outbox.

        Return the number of messages that were dropped as duplicates.
        """
        if not self.journaled_bytes:
            return 0
        queued_batches = set(self.queued_batches)
        duplicate_count = 0
        for is_queued, is_deferred in product((False, True), repeat=2):
            batches = [
                batch
                for batch in self._unfinished_by_stem.values()
                if batch.journal_file and (batch in queued_batches, batch.name.is_deferred) == (is_queued, is_deferred)
            ]
            if not batches:
                continue
            messages: dict[int, Message] = {}
            for batch in batches:
                duplicate_count += len(messages.keys() & (batch.pending_messages or {}).keys())
                messages |= batch.pending_messages or {}
            merged_batch = _create_batch(messages, batches[0].name, is_deferred)
            if not self._save_batch(merged_batch):
                return 0
            self._replace_batches(batches, merged_batch, is_queued=is_queued)
        return duplicate_count

    @property
    def has_releasable_journal_files(self) -> bool:
        """Whether `commit_changes` would release a journal file."""
        return bool(self._releasable_journal_files)

    def _replace_batches(self, batches: list[OutboxBatch], merged_batch: OutboxBatch, *, is_queued: bool) -> None:
        if is_queued:
            merged_batch.pending_messages = None
            self.queued_batches[self.queued_batches.index(batches[0])] = merged_batch
        for batch in batches:
            batch.merged_into = merged_batch
            batch.pending_messages = None
            self._finish_batch(batch)
        self.queued_batches = deque(batch for batch in self.queued_batches if not batch.merged_into)
        self._unfinished_by_stem[merged_batch.name.stem] = merged_batch
        self._add_size(merged_batch, merged_batch.size_bytes)

    def adopt_batches(self, names: list[BatchName]) -> int:
        """Queue other processes' batches, skipping known `names`, and return the number of events added."""
        known_stems = {name.stem for name in self._finished_names} | self._unfinished_by_stem.keys()
        new_names = {name.stem: name for name in names if name.stem not in known_stems}
        for name in new_names.values():
            self._enqueue_batch(OutboxBatch(name, is_saved=True))
        return sum(name.event_count for name in new_names.values())

    def _enqueue_batch(self, batch: OutboxBatch) -> None:
        self._unfinished_by_stem[batch.name.stem] = batch
        if batch.name.is_deferred or not self.queued_batches or not self.queued_batches[-1].name.is_deferred:
            self.queued_batches.append(batch)
        else:
            index = next(index for index, queued in enumerate(self.queued_batches) if queued.name.is_deferred)
            self.queued_batches.insert(index, batch)

    def _add_size(self, batch: OutboxBatch, size_bytes: int) -> None:
        self.size_bytes += size_bytes
        if batch.name.is_deferred:
            self.deferred_bytes += size_bytes

    def _get_path(self, name: BatchName) -> str:
        return f"outbox/{self.route_directory}/{name}"

    def _save_batch(self, batch: OutboxBatch) -> bool:
        """Write the pending messages of `batch` to a file, and return whether that succeeded."""
        messages = (batch.pending_messages or {}).values()
        name = batch.name._replace(event_count=len(messages))
        data = encode_batch(self._route, ((message, None) for message in messages))
        try:
            self._store.write_file(self._get_path(name), data)
        except StateError as error:
            self._on_error(str(error))
            return False
        batch.name = name
        batch.is_saved = True
        self.unsaved_batches.discard(batch)
        return True

    def load_next_batch(self) -> tuple[OutboxBatch, int]:
        """Dequeue the oldest batch. Return it with its messages in memory, and the number of corrupt events."""
        batch = self.queued_batches[0]
        corrupt_count = 0
        if batch.pending_messages is None:
            data = self._read_batch_file(batch)
            valid_messages, is_corrupt = decode_batch(self._store, self.route_directory, data or b"")
            messages = {message.event_hash: message for message in valid_messages}
            if data is not None and (is_corrupt or len(messages) < batch.name.event_count):
                corrupt_count = max(0, batch.name.event_count - len(messages))
                for error_message in quarantine_file(
                    self._store, self.route_directory, batch.name, data, corrupt_count
                ):
                    self._on_error(error_message)
            batch.pending_messages = messages
        self.queued_batches.popleft()
        if not batch.pending_messages:
            self._finish_batch(batch)
        return batch, corrupt_count

    def _read_batch_file(self, batch: OutboxBatch) -> bytes | None:
        """Return the content of the file for `batch`, or None if another process has sent and deleted it.

        If another process has sent part of the batch and rewritten it, `batch.name` is updated to the new file.
        """
        if (data := self._store.read_file(self._get_path(batch.name))) is not None:
            return data
        for name in list_batches(self._store, self.route_directory):
            if name.stem == batch.name.stem and (data := self._store.read_file(self._get_path(name))) is not None:
                batch.name = name
                return data
        return None

    def skip_next_batch(self) -> None:
        """Skip the oldest batch because it cannot be read, as when another user owns it. Its events stay pending."""
        self._skipped_batches.append(self.queued_batches.popleft())

    def requeue_skipped_batches(self) -> None:
        batches = [*self._skipped_batches, *self.queued_batches]
        self.queued_batches = deque(sorted(batches, key=lambda batch: batch.name.is_deferred))
        self._skipped_batches = []

    def acknowledge_message(self, batch: OutboxBatch, message: Message, rejection_reason: str | None = None) -> None:
        """Remove `message` from `batch`. With a `rejection_reason`, the next `commit_changes` saves it as rejected."""
        if rejection_reason is not None:
            self._unsaved_rejections.append((message, rejection_reason))
        batch = batch.merged_into or batch
        assert batch.pending_messages is not None
        del batch.pending_messages[message.event_hash]
        if not batch.pending_messages:
            self._finish_batch(batch)

    def _finish_batch(self, batch: OutboxBatch) -> None:
        del self._unfinished_by_stem[batch.name.stem]
        self._add_size(batch, -batch.size_bytes)
        self.unsaved_batches.discard(batch)
        if batch.journal_file:
            self.journaled_bytes -= batch.size_bytes
            self._batch_count_by_journal_file[batch.journal_file] -= 1
            if not self._batch_count_by_journal_file[batch.journal_file]:
                del self._batch_count_by_journal_file[batch.journal_file]
                self._releasable_journal_files.append(batch.journal_file)
        if batch.is_saved:
            self._finished_names.append(batch.name)

    @property
    def has_unsaved_rejections(self) -> bool:
        return bool(self._unsaved_rejections)

    def commit_changes(self) -> None:
        """Save the rejected messages, then delete the finished batch files. The caller saves their receipts first."""
        if self._unsaved_rejections:
            # The name is a hash of the events, so a job that is rejected identically every hour leaves one file.
            event_hashes = array("Q", sorted(message.event_hash for message, _ in self._unsaved_rejections))
            path = f"rejected/{self.route_directory}/{blake2b(event_hashes, digest_size=16).hexdigest()}.jsonl"
            self._store.write_file(path, encode_batch(self._route, self._unsaved_rejections))
            self._unsaved_rejections = []
        self._store.delete_files([self._get_path(name) for name in self._finished_names])
        self._finished_names = []
        while self._releasable_journal_files:
            self._releasable_journal_files.pop().release_route(self._route)

    def retry_unsaved_batches(self) -> None:
        """Save the batches that are only in memory, oldest first, stopping at the first failure."""
        for batch in sorted(self.unsaved_batches, key=lambda batch: batch.name):
            if not self._save_batch(batch):
                return

    def rewrite_partial_batches(self) -> None:
        """Remove acknowledged messages from partly sent batch files, so that the outbox has only pending events."""
        for batch in self._unfinished_by_stem.values():
            old_name = batch.name
            is_partial = 0 < len(batch.pending_messages or ()) < old_name.event_count
            if batch.is_saved and is_partial and self._save_batch(batch):
                self._store.delete_files([self._get_path(old_name)])
