"""Deliver 10,000 events despite a quota, errors, lost responses, an outage and kills, and then from several tasks.

To finish in minutes, the fault injection runs shorten the window of the 1,000-call quota from a minute to 5 seconds,
and set the rate to match. One more run, with fewer events, uses the real window and the default rate limit. The exit
code is 1 if any event is lost or stored twice, or if a START follows its final event.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.delivery import generate_events
from benchmarks.delivery_server import run_server
from tests.fakes.lineage import FakeLineage, GrpcFault

QUOTA_CALLS = 1000
QUOTA_WINDOW_SECONDS = 5
TRANSIENT_CODES = ("UNAVAILABLE", "INTERNAL", "ABORTED", "DEADLINE_EXCEEDED")

TASK_PROGRAM = """
import gc, json, os, sys, time, zlib, orjson
from bq_lineage.delivery.emitter import LineageEmitter
file, index, count, core, options = json.loads(sys.argv[1])
if core is not None:
    os.sched_setaffinity(0, {core})
with open(file, "rb") as lines:
    shard_lines = [line for line in lines if zlib.crc32(line[:36]) % count == index]
with LineageEmitter("gcp", location="us", tasks=count, **options) as emitter:
    gc.freeze()
    print(flush=True)
    sys.stdin.readline()
    start_time = time.process_time()
    for line in shard_lines:
        emitter.emit(orjson.loads(line[36:]))
    emitter.close()
print(emitter.report.waiting + emitter.report.rejected, time.process_time() - start_time, flush=True)
"""


class ResilienceBenchmark:
    def __init__(self, directory: Path, seed: int, count: int) -> None:
        self.directory = directory
        self.rng = random.Random(seed)
        self.failure_count = 0
        self.events = generate_events(directory, seed, count // 2 - 1)
        self.file = self.write_events(self.events)

    def write_events(self, events: list[dict]) -> Path:
        file = self.directory / f"{len(events)}.events"
        file.write_text("".join(f"{event['run']['runId']}{json.dumps(event)}\n" for event in events))
        return file

    def start_tasks(self, endpoint: str, state: str, rate: float | None, *, tasks=1, cores=None, file=None) -> list:
        """Start `tasks` sender processes, and signal them to send once all have loaded their events."""
        options = {"endpoints": [endpoint], "state": str(self.directory / state), "rate": rate}
        task_arguments = [
            [str(file or self.file), index, tasks, cores[index] if cores else None, options] for index in range(tasks)
        ]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        processes = [
            subprocess.Popen([sys.executable, "-c", TASK_PROGRAM, json.dumps(arguments)], **pipes)
            for arguments in task_arguments
        ]
        for process in processes:
            process.stdout.readline()
        for process in processes:
            process.stdin.close()
        return processes

    def run_tasks(self, *args: object, **options: object) -> tuple[float, float]:
        """Run the tasks, and return the wall seconds until the last one finishes and their total CPU seconds."""
        processes = self.start_tasks(*args, **options)
        start_time = time.monotonic()
        task_results = [process.stdout.readline().split() for process in processes]
        seconds = time.monotonic() - start_time
        self.failure_count += sum(int(undelivered) for undelivered, _ in task_results)
        for process in processes:
            process.wait()
        return seconds, sum(float(cpu_seconds) for _, cpu_seconds in task_results)

    def format_row(self, name: str, server: FakeLineage, events: list[dict], *, is_rate_limited: bool = False) -> str:
        def get_event_key(call) -> tuple[str, str]:
            return call.request.open_lineage["run"]["runId"], call.request.open_lineage["eventType"]

        stored_counts = Counter(map(get_event_key, server.stored_calls))
        ended_run_ids = set()
        late_start_count = 0
        for run_id, event_type in map(get_event_key, server.calls):
            late_start_count += event_type == "START" and run_id in ended_run_ids
            if event_type != "START":
                ended_run_ids.add(run_id)
        lost_count = sum((event["run"]["runId"], event["eventType"]) not in stored_counts for event in events)
        duplicate_count = stored_counts.total() - len(stored_counts)
        self.failure_count += lost_count + duplicate_count + late_start_count
        over_quota_count = sum(call.code == "RESOURCE_EXHAUSTED" for call in server.calls)
        first_call_time, last_call_time = server.calls[0].time, server.calls[-1].time
        # Count only complete windows with a backlog. The last calls are long-delayed retries of a few events.
        window_count = int((server.calls[-QUOTA_CALLS // 4].time - first_call_time) // server.window)
        used_call_count = sum(
            call.time < first_call_time + window_count * server.window and call.code != "RESOURCE_EXHAUSTED"
            for call in server.calls
        )
        quota_usage = (
            f"{used_call_count / (window_count * QUOTA_CALLS):.1%}" if is_rate_limited and window_count else ""
        )
        return (
            f"| {name} | {len(events):,} | {len(server.calls):,} | {lost_count} | {duplicate_count} "
            f"| {late_start_count} | {quota_usage} "
            f"| {over_quota_count / len(server.calls):.2%} | {last_call_time - first_call_time:.0f} |"
        )

    def inject_random_fault(self, call) -> GrpcFault | None:
        random_value = self.rng.random()
        if random_value < 0.3:
            return GrpcFault(self.rng.choice(TRANSIENT_CODES))
        return GrpcFault(store_event=True) if random_value < 0.35 else None

    def run_with_real_quota(self) -> str:
        events = self.events[: 2 * QUOTA_CALLS + 300]
        with FakeLineage(quota=QUOTA_CALLS, latency=0.05) as server:
            self.run_tasks(server.endpoint, "minute", None, file=self.write_events(events))
        return self.format_row("Per-minute quota, default rate limit", server, events, is_rate_limited=True)

    def run_with_errors(self, rate: float) -> str:
        with FakeLineage(
            self.inject_random_fault, quota=QUOTA_CALLS, window=QUOTA_WINDOW_SECONDS, latency=0.02
        ) as server:
            self.run_tasks(server.endpoint, "errors", rate)
        return self.format_row("Quota, 30% errors, 5% lost responses", server, self.events, is_rate_limited=True)

    def run_with_kills(self, rate: float, kill_count: int, outage_seconds: float) -> str:
        """Kill the sender `kill_count` times: after a random number of calls or, one time in five, during startup."""
        with FakeLineage(
            self.inject_random_fault, quota=QUOTA_CALLS, window=QUOTA_WINDOW_SECONDS, latency=0.02
        ) as server:
            for attempt in range(kill_count):
                (process,) = self.start_tasks(server.endpoint, "kills", rate)
                if attempt == kill_count // 2:
                    time.sleep(0.5)
                    server.__exit__()
                    time.sleep(outage_seconds)
                    server.__enter__()
                kill_threshold = len(server.calls) + self.rng.uniform(0, 2 * len(self.events) / kill_count)
                if self.rng.random() < 0.2:
                    time.sleep(self.rng.uniform(0, 0.1))
                else:
                    while len(server.calls) < kill_threshold and process.poll() is None:
                        time.sleep(0.001)
                process.kill()
                process.wait()
            self.run_tasks(server.endpoint, "kills", rate)
        return self.format_row(f"The same, a {outage_seconds} s outage and {kill_count} `kill -9`", server, self.events)

    def check_sharding(self) -> str:
        with FakeLineage() as single_task_server, FakeLineage() as four_task_server:
            self.run_tasks(single_task_server.endpoint, "one", 0)
            self.run_tasks(four_task_server.endpoint, "four", 0, tasks=4)
            call_count = len(four_task_server.calls)
            self.run_tasks(four_task_server.endpoint, "four", 0)
        is_identical = sorted(call.request_id for call in single_task_server.calls) == sorted(
            call.request_id for call in four_task_server.calls[:call_count]
        )
        rerun_call_count = len(four_task_server.calls) - call_count
        self.failure_count += (not is_identical) + rerun_call_count
        return f"Four tasks send the same requests as one: {is_identical}. A second run makes {rerun_call_count} calls."

    def measure_scaling(self) -> str:
        cores = sorted(os.sched_getaffinity(0))[:2]
        rows = ["| Tasks, one core each, no rate limit | Seconds | Events/s | CPU µs per event |", "|--:|--:|--:|--:|"]
        count = len(self.events)
        durations = []
        with run_server() as (port, _):
            for tasks in (1, 2):
                seconds, cpu_seconds = self.run_tasks(
                    f"http://127.0.0.1:{port}", f"cores-{tasks}", 0, tasks=tasks, cores=cores
                )
                rows.append(f"| {tasks} | {seconds:.1f} | {count / seconds:,.0f} | {cpu_seconds / count * 1e6:.0f} |")
                durations.append(seconds)
        return "\n".join(
            ["", *rows, "", f"Two tasks are {durations[0] / durations[1]:.2f}x as fast as one (goal 1.7x)."]
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    rate = QUOTA_CALLS * 60 / QUOTA_WINDOW_SECONDS
    with tempfile.TemporaryDirectory() as directory, ThreadPoolExecutor() as pool:
        benchmark = ResilienceBenchmark(Path(directory), args.seed, 1500 if args.quick else 10_000)
        # These mostly wait for their quotas, so they run concurrently.
        rows = [
            pool.submit(benchmark.run_with_errors, rate),
            pool.submit(benchmark.run_with_kills, rate, *((5, 2) if args.quick else (50, 10))),
        ]
        rows += [] if args.quick else [pool.submit(benchmark.run_with_real_quota)]
        print(
            f"Seed {args.seed}. Except in the per-minute row, "
            f"the quota is {QUOTA_CALLS:,} calls in {QUOTA_WINDOW_SECONDS} s.\n"
        )
        print("| Faults | Events | Calls | Lost | Stored twice | Late STARTs | Quota used | Over quota | Seconds |")
        print(
            "|---|--:|--:|--:|--:|--:|--:|--:|--:|", *(row.result() for row in rows), sep="\n", end="\n\n", flush=True
        )
        print(benchmark.check_sharding(), flush=True)
        if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) > 1:
            print(benchmark.measure_scaling())
    sys.exit(bool(benchmark.failure_count))


if __name__ == "__main__":
    main()
