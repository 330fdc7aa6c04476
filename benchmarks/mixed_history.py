"""Replay the generated history of a mixed warehouse at several sizes, and measure its peak memory."""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from tests.mixed_history import HOURS_PER_WEEK, generate_workloads

# The replay has its own process, so the peak memory excludes the generator.
REPLAY_PROGRAM = """
import resource, sys, time
from bq_lineage import LineagePayloadBuilder, read_stored
builder = LineagePayloadBuilder()
edge_count = sum(len(builder.build(run)[1]["inputs"]) for run in read_stored(sys.argv[1]))
print(edge_count, time.process_time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
"""


def write_history(path: Path, seed: int, week_count: int) -> tuple[int, int]:
    """Write `week_count` weeks of jobs to `path`. Return the number of jobs and of expected table edges."""
    job_count = edge_count = 0
    with path.open("w") as file:
        for workload in generate_workloads(seed, week_count * HOURS_PER_WEEK):
            file.writelines(json.dumps(job) + "\n" for job in workload.jobs)
            job_count += len(workload.jobs)
            edge_count += sum(len(run.inputs) for run in workload.expected_runs.values())
    return job_count, edge_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--quick", action="store_true", help="use smaller inputs")
    options = parser.parse_args()
    print("| Weeks | Jobs | Table edges | CPU seconds | Peak memory, MiB |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "jobs.jsonl")
        for week_count in (1, 3) if options.quick else (1, 10, 30):
            job_count, expected_edge_count = write_history(path, options.seed, week_count)
            output = subprocess.check_output([sys.executable, "-c", REPLAY_PROGRAM, path])
            edge_count, cpu_seconds, peak_mib = map(float, output.split())
            if edge_count != expected_edge_count:
                sys.exit(f"{week_count} weeks: expected {expected_edge_count} edges, found {edge_count:.0f}")
            print(
                f"| {week_count} | {job_count:,} | {edge_count:,.0f} | {cpu_seconds:.1f} | {peak_mib:.0f} |", flush=True
            )


if __name__ == "__main__":
    main()
