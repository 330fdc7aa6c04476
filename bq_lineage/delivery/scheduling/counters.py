"""One route's delivery counts and error messages, from which its Report is built."""

from dataclasses import dataclass, field

from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.delivery.report import Report
from bq_lineage.delivery.state.store import StateStore, get_route_directory

_MAX_ERROR_COUNT = 5


@dataclass
class DeliveryCounters:
    """The pending count is not stored: it is the number of messages added minus the number completed."""

    route: Route
    store: StateStore
    enqueued_count: int = 0
    """Messages that callers have passed to the sender."""
    ingested_count: int = 0
    """Enqueued messages that the sender has saved, tried to save, or skipped as already sent."""
    journaled_count: int = 0
    """Enqueued messages that were written to the journal."""
    adopted_count: int = 0
    """Messages in outbox batches that other processes created."""
    sent_count: int = 0
    updated_count: int = 0
    already_sent_count: int = 0
    repeated_count: int = 0
    rejected_count: int = 0
    corrupt_count: int = 0
    """Adopted messages that could not be read from their batch file. They are reported as rejected."""
    duplicate_count: int = 0
    """Duplicates of pending messages. They are counted as already sent or rejected when the original completes."""
    lost_count: int = 0
    """Pending messages that are neither in the outbox nor in memory."""
    setup_error: str | None = None
    """The error that suspended the route, or None if the route is not suspended."""
    last_send_error: str | None = None
    _first_rejection: str | None = None
    _errors: list[str] = field(default_factory=list)

    def add_error(self, error_message: str) -> None:
        """Add `error_message` to the report, unless it is a repeat or `_MAX_ERROR_COUNT` is reached."""
        if error_message not in self._errors and len(self._errors) < _MAX_ERROR_COUNT:
            self._errors.append(error_message)

    def record_accepted(self, duplicate_count: int, *, is_update: bool) -> None:
        self.updated_count += is_update
        self.sent_count += not is_update
        self.duplicate_count -= duplicate_count
        self.already_sent_count += duplicate_count

    def record_sent_elsewhere(self, duplicate_count: int) -> None:
        self.duplicate_count -= duplicate_count
        self.already_sent_count += 1 + duplicate_count

    def record_rejected(self, duplicate_count: int, message: Message, reason: str) -> None:
        self.duplicate_count -= duplicate_count
        self.rejected_count += 1 + duplicate_count
        if self._first_rejection is None:
            job = message.decode_event().get("job")
            job_name = job.get("name") if isinstance(job, dict) else None
            self._first_rejection = f"First rejection{f' (job {job_name!r})' if job_name else ''}: {reason}"

    @property
    def completed_count(self) -> int:
        delivered_count = self.sent_count + self.updated_count + self.already_sent_count
        return delivered_count + self.repeated_count + self.rejected_count + self.corrupt_count

    def build_report(self, *, all_batches_saved: bool) -> Report:
        # Other threads update these two counts, so each is read once.
        enqueued_count = self.enqueued_count
        ingested_count = self.ingested_count
        rejected_count = self.rejected_count + self.corrupt_count
        completed_count = self.completed_count
        added_count = max(enqueued_count, ingested_count) + self.adopted_count
        pending_count = max(0, added_count - completed_count - self.duplicate_count)
        errors = list(self._errors)
        if self._first_rejection:
            errors.append(
                f"{self.route.label}: {self.rejected_count} events were rejected. They are saved with the reasons in "
                f"{self.store.root}/rejected/{get_route_directory(self.route)}. {self._first_rejection}"
            )
        if pending_count and self.setup_error:
            errors.append(self.setup_error)
        elif pending_count and self.last_send_error:
            errors.append(
                f"{self.route.label}: {pending_count} events are not yet delivered. Last error: {self.last_send_error}"
            )
        is_written = self.journaled_count >= enqueued_count or (all_batches_saved and ingested_count >= enqueued_count)
        is_saved = is_written and self.store.is_durable and not self.lost_count
        return Report(
            sent=self.sent_count,
            already_sent=self.already_sent_count,
            updated=self.updated_count,
            repeated=self.repeated_count,
            waiting=pending_count,
            rejected=rejected_count,
            saved=not pending_count or is_saved,
            remedies=tuple(errors),
        )
