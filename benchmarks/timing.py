"""Measure the duration of whole processes, including startup."""

import resource
import statistics
import subprocess
import sys
import time
from typing import NamedTuple


class Duration(NamedTuple):
    wall_seconds: float
    cpu_seconds: float


def _get_child_cpu_seconds() -> float:
    return sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


def time_python(repeat_count: int, *args: object) -> Duration:
    """Return the median duration of `repeat_count` runs of Python with `args`. Exits if a run fails."""
    durations = []
    for _ in range(repeat_count):
        wall_start = time.perf_counter()
        cpu_start = _get_child_cpu_seconds()
        process = subprocess.run([sys.executable, *map(str, args)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
        durations.append((time.perf_counter() - wall_start, _get_child_cpu_seconds() - cpu_start))
        if process.returncode:
            sys.exit(f"{args} failed:\n{process.stderr.decode()}")
    return Duration(*map(statistics.median, zip(*durations, strict=True)))


def time_cli(repeat_count: int, *args: object) -> Duration:
    return time_python(repeat_count, "-m", "bq_lineage", *args)
