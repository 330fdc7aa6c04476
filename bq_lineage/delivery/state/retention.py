"""Decide which state files have expired, without trusting a single reading of the clock."""

import time
from collections.abc import Iterable
from itertools import pairwise

from bq_lineage.delivery.state.store import SECONDS_PER_DAY

_MAX_GAP_SECONDS = 40 * SECONDS_PER_DAY
"""The longest time between the receipt files of a route in regular use, after they are compacted."""


def get_expiry_cutoff(timestamps: Iterable[float], retention_seconds: float) -> float:
    """Return the timestamp before which files have expired, given the `timestamps` of all files of their route.

    A longer gap than `_MAX_GAP_SECONDS` between files, or up to now, does not count towards `retention_seconds`. It
    cannot be told from a wrong clock, and the route's state did not grow during it.
    """
    now = time.time()
    remaining_seconds = retention_seconds
    for newer, older in pairwise([now, *sorted((value for value in timestamps if value <= now), reverse=True)]):
        if newer - older <= _MAX_GAP_SECONDS:
            if newer - older > remaining_seconds:
                return newer - remaining_seconds
            remaining_seconds -= newer - older
    return -float("inf")
