"""Replay a job history to a file on one core, and compare its analysis time with openlineage-sql's.

The history repeats query templates of about 2 KB and 20 columns with different literals. One template in ten is a
script, whose child jobs are stored but not counted. A million jobs need about 25 GB in the temporary directory.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import orjson

from benchmarks import peers
from tests import history

COLUMN_COUNT = 20
EXPRESSIONS = (
    "COALESCE({a}, {b}, '@text')",
    "CASE WHEN {a} > @number THEN {b} ELSE {c} END",
    "ROUND(SAFE_DIVIDE({a} * @number, {b}), 2)",
    "IF({a} = '@text', {b}, {c})",
    "SUM({a}) OVER (PARTITION BY {b} ORDER BY {c})",
    "CONCAT(LOWER(TRIM({a})), '@text', {b})",
    "DATE_DIFF(DATE '@day', DATE({a}), DAY)",
)
WORDS = ("order", "customer", "product", "invoice", "session", "shipment", "payment", "account", "region", "channel")

API_PROGRAM = """
import sys
from bq_lineage import LineageEmitter, LineagePayloadBuilder, read_stored
builder = LineagePayloadBuilder()
with LineageEmitter(sys.argv[2]) as emitter:
    for run in read_stored([sys.argv[1]]):
        emitter.emit(builder.build(run))
"""
_READ_RUNS_CODE = """
import sys, time
from bq_lineage.sources.bigquery.stored import read_stored_runs
from bq_lineage.tally import Tally
runs = read_stored_runs([sys.argv[1]], project=None, location=None, is_in_shard=None, tally=Tally())
"""
READ_PROGRAM = f"""{_READ_RUNS_CODE}
start = time.process_time()
count = sum(1 for _ in runs)
print(time.process_time() - start, count)
"""
ANALYSIS_PROGRAM = f"""{_READ_RUNS_CODE}
import gc
from bq_lineage.pipeline import analyze_runs
runs = list(runs)
gc.freeze()  # a replay streams, so the garbage collector never scans this many runs
start = time.process_time()
count = sum(any(flow.columns for flow in run.flows) for run in analyze_runs(runs))
print(time.process_time() - start, count)
"""
PEER_PROGRAM = """
import json, sys, time, openlineage_sql
jobs = map(json.loads, open(sys.argv[1]))
queries = [job["configuration"]["query"]["query"] for job in jobs if "parentJobId" not in job["statistics"]]
start = time.process_time()
count = sum(bool(openlineage_sql.parse([sql], dialect="bigquery").column_lineage) for sql in queries)
print(time.process_time() - start, count)
"""

Statement = tuple[str, str, list[str], str]
"""The SQL, the statement type, the source tables and the target table."""


def generate_template(rng: random.Random, number: int) -> list[Statement]:
    """Return the statements of one query template, with `@` placeholders for its literals."""
    left, right = (f"acme-raw.{rng.choice(WORDS)}s.{rng.choice(WORDS)}_{rng.randrange(200)}" for _ in range(2))
    target = f"acme-analytics.marts.report_{number}"
    outputs = [f"{rng.choice(WORDS)}_measure_{index}" for index in range(COLUMN_COUNT)]

    def generate_column() -> str:
        return f"{rng.choice('lr')}.{rng.choice(WORDS)}_{rng.choice(WORDS)}"

    items = [
        f"{rng.choice(EXPRESSIONS).format(a=generate_column(), b=generate_column(), c=generate_column())} AS {name}"
        for name in outputs
    ]
    select = (
        f"WITH recent AS (\n  SELECT * FROM `{left}` WHERE created_on >= '@day' AND status != '@text'\n)\n"
        + "SELECT\n  {}\n".format(",\n  ".join(items))
        + f"FROM recent AS l\nLEFT JOIN `{right}` AS r ON r.id = l.{rng.choice(WORDS)}_id\n"
        + f"WHERE {generate_column()} > @number"
    )
    insert = f"INSERT INTO `{target}` ({', '.join(outputs)})"
    if number % 10 == 0:
        staged = f"{history.PROJECT}._script@hex.staged"
        return [
            (f"CREATE TEMP TABLE staged AS\n{select}", "CREATE_TABLE_AS_SELECT", [left, right], staged),
            (f"{insert}\nSELECT * FROM staged", "INSERT", [staged], target),
        ]
    if number % 2:
        return [(f"CREATE OR REPLACE TABLE `{target}` AS\n{select}", "CREATE_TABLE_AS_SELECT", [left, right], target)]
    return [(f"{insert}\n{select}", "INSERT", [left, right], target)]


def generate_jobs(seed: int, template_count: int, count: int) -> Iterator[dict]:
    """Yield the Job resources of `count` jobs, using each of `template_count` templates equally often."""
    rng = random.Random(seed)
    templates = [json.dumps(generate_template(rng, number)) for number in range(template_count)]
    for number in range(count):
        if number % template_count == 0:
            rng.shuffle(templates)
        text = templates[number % template_count].replace("@hex", f"{rng.getrandbits(160):040x}")
        text = text.replace("@number", str(rng.randrange(10**6))).replace("@text", f"{rng.getrandbits(32):x}")
        steps = json.loads(text.replace("@day", f"2026-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"))
        job_id = f"job_{rng.getrandbits(128):032x}"
        if len(steps) > 1:
            yield from history.build_script_jobs(
                job_id, ";\n".join(step[0] for step in steps), steps, start_offset_seconds=number
            )
        else:
            yield history.build_query_job(
                job_id, *steps[0], start_offset_seconds=number, rows=number if steps[0][1] == "INSERT" else None
            )


def write_history(path: Path, seed: int, template_count: int, count: int) -> Path:
    with path.open("wb") as file:
        file.writelines(orjson.dumps(job) + b"\n" for job in generate_jobs(seed, template_count, count))
    return path


def benchmark_replay(name: str, count: int, output: Path, *command: object) -> None:
    """Time `command`, including startup, and check that `output` has column lineage for all `count` jobs."""
    start = time.perf_counter()
    process = subprocess.Popen([sys.executable, *map(str, command)], stderr=subprocess.PIPE, text=True)
    error_output = process.stderr.read()
    _, status, usage = os.wait4(process.pid, 0)
    wall_seconds = time.perf_counter() - start
    cpu_seconds = usage.ru_utime + usage.ru_stime
    if status:
        sys.exit(f"{name} failed:\n{error_output}")
    with output.open("rb") as file:
        lineage_count = sum(b'"columnLineage"' in line for line in file)
    if lineage_count != count:
        sys.exit(f"{name}: {lineage_count:,} of {count:,} jobs have column lineage:\n{error_output}")
    output.unlink()
    megabytes = usage.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
    print(
        f"| {name} | {count:,} | {wall_seconds:.1f} | {cpu_seconds:.1f} "
        f"| {count / cpu_seconds:,.0f} | {megabytes:.0f} |",
        flush=True,
    )


def measure_cpu_seconds(python: object, program: str, path: Path, count: int) -> float:
    """Return the CPU seconds that `program` reports for `path`. Exits unless it processed all `count` jobs."""
    cpu_seconds, processed_count = subprocess.check_output([str(python), "-c", program, path], text=True).split()
    if int(processed_count) != count:
        sys.exit(f"{python} returned a result for {processed_count} of {count} jobs")
    return float(cpu_seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="use a tenth of the templates and jobs")
    parser.add_argument("--million", action="store_true", help="also replay ten times the jobs")
    options = parser.parse_args()
    template_count = 50 if options.quick else 500
    peer_python = peers.install_python_packages("openlineage-sql", "openlineage-sql")
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    with tempfile.TemporaryDirectory() as directory:
        output = Path(directory, "events.jsonl")
        count = 200 * template_count
        history_paths = {
            repeat_count: write_history(
                Path(directory, f"{repeat_count}.jsonl"), options.seed, template_count, repeat_count * template_count
            )
            for repeat_count in (30, 200)
        }
        print(f"Seed {options.seed}, {template_count} query templates.\n")
        print("| Replay to a file | Jobs | Wall s | CPU s | Jobs per CPU second | Peak MB |\n|---|--:|--:|--:|--:|--:|")
        benchmark_replay("CLI", count, output, "-m", "bq_lineage", "replay", history_paths[200], "--to", output)
        benchmark_replay("Python API", count, output, "-c", API_PROGRAM, history_paths[200], output)
        if options.million:
            large_history_path = write_history(Path(directory, "large.jsonl"), options.seed, template_count, 10 * count)
            benchmark_replay(
                "CLI", 10 * count, output, "-m", "bq_lineage", "replay", large_history_path, "--to", output
            )
        read_seconds = measure_cpu_seconds(sys.executable, READ_PROGRAM, history_paths[200], count)
        print(f"\nOf that, reading the file and joining scripts takes {read_seconds / count * 1e6:.0f} µs per job.\n")
        print("| Analysis, CPU s | Jobs | bq_lineage | openlineage-sql | Speedup |\n|---|--:|--:|--:|--:|")
        for repeat_count, path in history_paths.items():
            job_count = repeat_count * template_count
            own_seconds = measure_cpu_seconds(sys.executable, ANALYSIS_PROGRAM, path, job_count)
            peer_seconds = measure_cpu_seconds(peer_python, PEER_PROGRAM, path, job_count)
            print(
                f"| {repeat_count} repeats | {job_count:,} | {own_seconds:.2f} | {peer_seconds:.2f} "
                f"| {peer_seconds / own_seconds:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
