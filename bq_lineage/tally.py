"""Counts of the input that produced no event, for the summary."""

import logging
from collections import Counter
from dataclasses import dataclass, field

log = logging.getLogger("bq_lineage")


@dataclass
class Tally:
    """Pass one to a `read_*` function to count its skipped, unfinished, invalid (`refused`) and unresolved input."""

    skipped: Counter[str] = field(default_factory=Counter)
    unfinished: int = 0
    refused: int = 0
    unresolved: int = 0
    unreachable: set[str] = field(default_factory=set)
    """The locations whose jobs BigQuery could not list. A later call may return them."""
    _logged_warnings: set[str] = field(default_factory=set, repr=False)

    def record_skipped(self, reason: str) -> None:
        """Count input that is expected to produce no event. `reason` is a short label, such as `disabled`."""
        self.skipped[reason] += 1

    def record_invalid(self, position: str, reason: str) -> None:
        """Count and log an invalid record at `position`. `reason` must not quote the record's values."""
        self.refused += 1
        log.error("%s: %s", position, reason)

    def record_unreachable(self, location: str) -> None:
        """Record and log that BigQuery skipped `location` when it listed jobs."""
        self.unreachable.add(location)
        self.warn_once(
            f"BigQuery could not list the jobs in location {location}, so they are missing. "
            "Try again later, with the same start time."
        )

    def warn_once(self, message: str) -> None:
        """Log `message` as a warning, unless it has already been logged."""
        if message not in self._logged_warnings:
            self._logged_warnings.add(message)
            log.warning("%s", message)
