"""Measure the time until Google has the complete graph of a job history, under the real quota of 1,000 calls a minute.

The history repeats 500 queries, whose first runs are spread evenly from its start to its last job. Each sender is
stopped when the graph is complete, or three minutes after it started to send. The exit code is 1 if the default order
does not complete the graph within two minutes after the history is read.
"""

import argparse
import random
import select
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from tests import history
from tests.fakes.lineage import FakeLineage

QUERY_COUNT = 500
LINKS_PER_QUERY = 2
QUOTA_CALLS_PER_MINUTE = 1000
MAX_DELAY_SECONDS = 120
SENDER_TIMEOUT_SECONDS = 180

SENDER_PROGRAM = """
import sys
from bq_lineage import LineageEmitter, LineagePayloadBuilder, read_stored
from bq_lineage.delivery.scheduling.edge_tracker import EdgeTracker
path, endpoint, state, order = sys.argv[1:]
if order == "file":
    EdgeTracker.select_deferred_runs = lambda *args, **kwargs: set()
builder = LineagePayloadBuilder()
with LineageEmitter("gcp://acme-billing/us", endpoints=[endpoint], state=state) as emitter:
    for run in read_stored([path]):
        emitter.emit(builder.build(run))
    print(flush=True)
"""


def generate_jobs(seed: int, job_count: int) -> Iterator[dict]:
    rng = random.Random(seed)
    seen_query_count = 0
    for index in range(job_count):
        is_new_query = index >= seen_query_count * (job_count - 1) / (QUERY_COUNT - 1)
        query_index = seen_query_count if is_new_query else rng.randrange(seen_query_count)
        seen_query_count += is_new_query
        sources = [f"acme-raw.shop.orders_{query_index}", "acme-raw.shop.customers"]
        target = f"acme-analytics.marts.report_{query_index}"
        sql = (
            f"INSERT `{target}` (id, total, country) SELECT o.id, o.price * o.quantity, c.country "
            f"FROM `{sources[0]}` AS o JOIN `{sources[1]}` AS c ON c.id = o.customer_id WHERE o.batch = {index}"
        )
        yield history.build_query_job(f"job_{index}", sql, "INSERT", sources, target, start_offset_seconds=index)


def measure_backfill(path: Path, order: str, job_count: int) -> bool:
    """Print the table row for one `order`, and return whether its graph was complete within `MAX_DELAY_SECONDS`."""
    link_count = QUERY_COUNT * LINKS_PER_QUERY
    with FakeLineage(quota=QUOTA_CALLS_PER_MINUTE) as server:
        command = [sys.executable, "-c", SENDER_PROGRAM, path, server.endpoint, path.with_name(order), order]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as sender:
            start_time = time.monotonic()
            read_time = None
            while len(server.table_links) < link_count and sender.poll() is None:
                time.sleep(0.5)
                now = time.monotonic()
                if read_time is None and select.select([sender.stdout], [], [], 0)[0]:
                    read_time = now
                timer_start = server.calls[0].time if order == "file" and server.calls else read_time
                if timer_start and now > timer_start + SENDER_TIMEOUT_SECONDS:
                    break
            end_time = time.monotonic()
            sender.kill()
    is_complete = len(server.table_links) == link_count
    # In file order, the last job's links are in the last call.
    projected_minutes = 2 * job_count / QUOTA_CALLS_PER_MINUTE
    cells = (
        "File order" if order == "file" else "New edges first (the default)",
        f"{read_time - start_time:.0f} s" if read_time else "Not finished",
        f"{end_time - start_time:.0f} s",
        f"{len(server.table_links):,} of {link_count:,}",
        f"{len(server.calls):,}",
        f"{end_time - start_time:.0f} s" if is_complete else f"{projected_minutes:.0f} min, projected",
    )
    print(f"| {' | '.join(cells)} |", flush=True)
    return is_complete and end_time - (read_time or end_time) <= MAX_DELAY_SECONDS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="use 5,000 jobs instead of 100,000")
    options = parser.parse_args()
    job_count = 5000 if options.quick else 100_000
    print(f"{job_count:,} jobs with {QUERY_COUNT} distinct queries, seed {options.seed}\n")
    print("| Order | History read | Stopped after | Links stored | Calls | Graph complete |\n|---|--:|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as directory:
        path = history.write_jobs(Path(directory, "jobs.jsonl"), generate_jobs(options.seed, job_count))
        is_on_time = measure_backfill(path, "default", job_count)
        measure_backfill(path, "file", job_count)
    sys.exit(0 if is_on_time else "The default order did not complete the graph in time.")


if __name__ == "__main__":
    main()
