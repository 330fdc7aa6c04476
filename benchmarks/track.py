"""Measure the latency that track() adds to a BigQuery client call, and the background CPU time per reported job.

The client's HTTP session responds from memory, because network jitter would far exceed the measured overhead.
"""

import argparse
import json
import random
import statistics
import tempfile
import time
from pathlib import Path

import requests
from google.auth.credentials import AnonymousCredentials
from google.cloud import bigquery

from bq_lineage import track

MAX_OVERHEAD_MS = 1.0


class InMemoryBigQueryAdapter(requests.adapters.BaseAdapter):
    """An HTTP adapter that imitates BigQuery. Every job is DONE as soon as it is submitted."""

    def __init__(self):
        self.jobs = {}

    def send(self, request, **options):
        collection, _, job_id = request.path_url.partition("?")[0].partition("/projects/p/")[2].partition("/")
        response = requests.Response()
        response.request = request
        response.status_code = 200
        if request.method == "POST":
            body = json.loads(request.body)
            now = str(int(time.time() * 1000))
            job_id = body.get("requestId") or body["jobReference"]["jobId"]
            self.jobs[job_id] = {
                "jobReference": {"projectId": "p", "location": "US", "jobId": job_id},
                "configuration": body.get("configuration") or {"query": body},
                "status": {"state": "DONE"},
                "statistics": {"creationTime": now, "startTime": now, "endTime": now},
            }
        if collection == "jobs":
            payload = self.jobs[job_id]
        elif collection == "queries":
            payload = {"jobReference": self.jobs[job_id]["jobReference"], "jobComplete": True}
        else:
            response.status_code = 404
            payload = {}
        response._content = json.dumps(payload).encode()
        return response

    def close(self):
        pass


def create_client():
    session = requests.Session()
    session.trust_env = False
    session.mount("http://", InMemoryBigQueryAdapter())
    options = {"api_endpoint": "http://127.0.0.1"}
    client = bigquery.Client("p", AnonymousCredentials(), session, "US", client_options=options)
    session.is_mtls = False
    return client


def build_sql(number):
    return (
        f"INSERT `p.mart.t{number % 50}` (id, total) SELECT id, SUM(x) FROM `p.raw.s` WHERE day = {number} GROUP BY 1"
    )


CALLS = {
    "query": lambda client, number: client.query(build_sql(number)),
    "query_and_wait": lambda client, number: client.query_and_wait(build_sql(number)),
    "load_table_from_uri": lambda client, number: client.load_table_from_uri(f"gs://in/{number}.csv", "p.raw.s"),
    "copy_table": lambda client, number: client.copy_table("p.raw.s", f"p.mart.t{number}"),
}


def measure_call(call, numbers, events_path):
    """Return the milliseconds of each `call` on an untracked and a tracked client, and background CPU ms per job."""
    untracked_client = create_client()
    tracked_client = create_client()
    durations_ms = {untracked_client: [], tracked_client: []}
    cpu_start = time.process_time()
    with track(tracked_client, job="benchmark", to=events_path):
        thread_start = time.thread_time()
        for number in numbers:
            for client in (untracked_client, tracked_client) if number % 2 else (tracked_client, untracked_client):
                start = time.perf_counter()
                call(client, number)
                durations_ms[client].append((time.perf_counter() - start) * 1000)
        foreground_cpu_seconds = time.thread_time() - thread_start
    reported_count = events_path.read_text().count('"COMPLETE"') - 1
    assert reported_count == len(numbers), f"{reported_count} of {len(numbers)} jobs were reported"
    return (
        durations_ms[untracked_client],
        durations_ms[tracked_client],
        (time.process_time() - cpu_start - foreground_cpu_seconds) * 1000 / len(numbers),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--quick", action="store_true")
    arguments = parser.parse_args()
    count = 200 if arguments.quick else 2000
    numbers = random.Random(arguments.seed).sample(range(10**6), count)
    print(
        f"Seed {arguments.seed}, {count} calls each. Times are in milliseconds; "
        f"the limit is {MAX_OVERHEAD_MS:g} added.\n"
    )
    print("| Call | Untracked, median | Tracked, median | Added | Background CPU per job |\n|---|--:|--:|--:|--:|")
    max_overhead_ms = 0.0
    with tempfile.TemporaryDirectory() as directory:
        measure_call(CALLS["query"], [0], Path(directory, "imports.jsonl"))
        for name, call in CALLS.items():
            untracked, tracked, background_ms = measure_call(call, numbers, Path(directory, f"{name}.jsonl"))
            untracked_ms = statistics.median(untracked)
            tracked_ms = statistics.median(tracked)
            max_overhead_ms = max(max_overhead_ms, tracked_ms - untracked_ms)
            print(
                f"| `{name}` | {untracked_ms:.3f} | {tracked_ms:.3f} "
                f"| {tracked_ms - untracked_ms:.3f} | {background_ms:.2f} |"
            )
    raise SystemExit(max_overhead_ms >= MAX_OVERHEAD_MS)


if __name__ == "__main__":
    main()
