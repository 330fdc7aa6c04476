"""Skip what a route has recently received for the same job and edges: whole runs, or only their column links.

Intervals are measured between event times, so the result does not depend on when or how often the input is read.
"""

import math
from bisect import bisect_left, insort
from contextlib import suppress
from datetime import UTC, datetime
from typing import NamedTuple

from bq_lineage.delivery.column_request import derive_column_message, has_column_request, remove_column_request
from bq_lineage.delivery.message import STAGE_FINAL, Message, hash_job_edges
from bq_lineage.delivery.state.receipts import ReceiptStore
from bq_lineage.delivery.state.store import SECONDS_PER_DAY

COLUMN_REFRESH_SECONDS = 7 * SECONDS_PER_DAY
"""How often unchanged column links are sent again. Google keeps a link for 30 days."""

_COLUMN_KEY_MASK = 1
"""XORed with a run's key to give the key under which its column links are recorded."""


class _RunSummary(NamedTuple):
    key: int
    """The hash of the job and its edges."""
    timestamp_millis: int
    is_successful: bool

    @property
    def column_key(self) -> int:
        return self.key ^ _COLUMN_KEY_MASK


def _summarize_run(message: Message) -> _RunSummary | None:
    """Return the summary of a final event, or None for any other event or one without a valid job, edges and time."""
    if message.stage != STAGE_FINAL:
        return None
    event = message.decode_event()
    with suppress(AttributeError, KeyError, TypeError, ValueError):
        event_time = datetime.fromisoformat(event["eventTime"])
        timestamp = event_time.replace(tzinfo=event_time.tzinfo or UTC).timestamp()
        return _RunSummary(hash_job_edges(event), max(0, round(timestamp * 1000)), event["eventType"] == "COMPLETE")
    return None


class RepeatFilter:
    """Filter one route's new messages. With `interval_seconds` of None, only column links are filtered."""

    def __init__(self, receipts: ReceiptStore, interval_seconds: float | None) -> None:
        self._receipts = receipts
        self._interval_seconds = interval_seconds
        self._timestamps_by_key: dict[int, list[int]] = {}
        """The sorted times of the runs that are sent or pending."""
        self._pending_runs: set[int] = set()
        """The runs with a pending event. The rest of such a run is never skipped."""

    def filter_messages(self, messages: list[Message]) -> list[Message]:
        """Return `messages` without repeated runs, and with a column request only where the links are due."""
        if not self._interval_seconds and not any(map(has_column_request, messages)):
            return messages
        skipped_runs: set[int] = set()
        kept_runs: set[int] = set()
        filtered_messages = []
        for message in messages:
            if summary := _summarize_run(message):
                filtered_message = self._filter_column_request(message, summary)
                is_repeat = message.run_id_hash not in kept_runs and self._check_repeat(filtered_message, summary)
                (skipped_runs if is_repeat else kept_runs).add(message.run_id_hash)
                filtered_messages.append(filtered_message)
            else:
                filtered_messages.append(message)
        skipped_runs -= kept_runs
        kept_messages = [message for message in filtered_messages if message.run_id_hash not in skipped_runs]
        if self._interval_seconds:
            self._pending_runs.update(
                message.run_id_hash for message in kept_messages if not self._receipts.is_already_sent(message)
            )
        return kept_messages

    def _filter_column_request(self, message: Message, summary: _RunSummary) -> Message:
        if not has_column_request(message):
            return message
        is_already_sent = self._receipts.is_already_sent(message)
        # An update deletes its run's superseded lineage events, which may also contain links that are still valid.
        is_update = not is_already_sent and self._receipts.has_final_event(message.run_id_hash)
        if not is_update and self._is_recent(summary.column_key, summary.timestamp_millis, COLUMN_REFRESH_SECONDS):
            return remove_column_request(message)
        self._add_timestamp(summary.column_key, summary.timestamp_millis)
        return derive_column_message(message) if is_already_sent else message

    def _check_repeat(self, message: Message, summary: _RunSummary) -> bool:
        """Return whether the run of `message` can be skipped. If it cannot, it is recorded as sent or pending."""
        if not self._interval_seconds or not summary.is_successful:
            return False
        is_repeat = (
            self._is_recent(summary.key, summary.timestamp_millis, self._interval_seconds)
            and not has_column_request(message)
            and message.run_id_hash not in self._pending_runs
            and not self._receipts.has_any_event(message.run_id_hash)
        )
        if not is_repeat:
            self._add_timestamp(summary.key, summary.timestamp_millis)
        return is_repeat

    def _is_recent(self, key: int, timestamp_millis: int, interval_seconds: float) -> bool:
        """Return whether a run with `key` is sent or pending within `interval_seconds` of `timestamp_millis`."""
        interval_millis = interval_seconds * 1000
        if self._get_distance(key, timestamp_millis) < interval_millis:
            return True
        if stored_timestamps := self._receipts.find_timestamps(key):
            self._timestamps_by_key[key] = sorted({*stored_timestamps, *self._timestamps_by_key.get(key, ())})
        return self._get_distance(key, timestamp_millis) < interval_millis

    def _get_distance(self, key: int, timestamp_millis: int) -> float:
        timestamps = self._timestamps_by_key.get(key, [])
        index = bisect_left(timestamps, timestamp_millis)
        neighbors = timestamps[max(0, index - 1) : index + 1]
        return min((abs(timestamp - timestamp_millis) for timestamp in neighbors), default=math.inf)

    def _add_timestamp(self, key: int, timestamp_millis: int) -> None:
        if self._get_distance(key, timestamp_millis):
            insort(self._timestamps_by_key.setdefault(key, []), timestamp_millis)

    def record_accepted(self, message: Message) -> None:
        """Add the time of the accepted `message` to the receipts, where later processes find it."""
        self._pending_runs.discard(message.run_id_hash)  # From now on, a receipt shows that the run has started.
        has_columns = has_column_request(message)
        if (self._interval_seconds or has_columns) and (summary := _summarize_run(message)):
            if has_columns:
                self._receipts.add_timestamp(summary.column_key, summary.timestamp_millis)
            if self._interval_seconds and summary.is_successful:
                self._receipts.add_timestamp(summary.key, summary.timestamp_millis)

    def record_rejected(self, message: Message) -> None:
        """Stop skipping the runs that repeat the rejected `message`."""
        if self._interval_seconds and (summary := _summarize_run(message)):
            with suppress(KeyError, ValueError):
                self._timestamps_by_key[summary.key].remove(summary.timestamp_millis)
