"""Time startup, the commands that read files, and graph analysis compared with parsing alone in sqlglot."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks import timing
from benchmarks.graphs import generate_graph

FIXTURES = Path(__file__).parents[1] / "fixtures"

API_PROGRAM = """
import sys
from bq_lineage import LineageEmitter, LineagePayloadBuilder, read_dataform
builder = LineagePayloadBuilder()
with LineageEmitter("-") as emitter:
    for run in read_dataform(sys.argv[1]):
        emitter.emit(builder.build(run))
"""
# Only parsing is timed. Startup and reading the file are excluded.
PARSE_PROGRAM = """
import contextlib, gc, logging, sys, time, sqlglot
from bq_lineage.sources.dataform.graph import read_graph
logging.disable()
texts = []
for action in read_graph(sys.argv[1]).actions:
    texts += action.statements
    for query in filter(None, (action.full_query, action.incremental_query)):
        texts += [*query.pre_operations, query.query, *query.post_operations]
sqlglot.parse("SELECT 1", "bigquery")
gc.freeze()
start = time.perf_counter()
for text in texts:
    with contextlib.suppress(sqlglot.errors.SqlglotError):
        sqlglot.parse(text, "bigquery")
print(time.perf_counter() - start, sum(map(len, texts)) / 1e6)
"""


def benchmark_startup(repeat_count: int) -> None:
    example_arguments = (
        "dataform",
        FIXTURES / "graph.json",
        "--results",
        FIXTURES / "run.log",
        "--project",
        "acme-billing",
    )
    print("| Startup | Seconds | Importing | Seconds | Ratio |\n|---|--:|---|--:|--:|")
    for name, args, modules in (
        ("`--help`", ("--help",), "click"),
        ("The example run to stdout", example_arguments, "click, pydantic, sqlglot, fsspec, rich"),
    ):
        seconds = timing.time_cli(repeat_count, *args).wall_seconds
        import_seconds = timing.time_python(repeat_count, "-c", f"import {modules}").wall_seconds
        print(
            f"| {name} | {seconds:.3f} | {modules} | {import_seconds:.3f} | {seconds / import_seconds:.2f} |",
            flush=True,
        )


def benchmark_graphs(files: dict[str, tuple[Path, int]]) -> None:
    print("\n| Graph to events | MB of SQL | CLI s (CPU s) | Python API s | Parse only s | CLI / parse |")
    print("|---|--:|--:|--:|--:|--:|")
    for name, (file, repeat_count) in files.items():
        parse_seconds, megabytes = map(
            float, subprocess.check_output([sys.executable, "-c", PARSE_PROGRAM, file]).split()
        )
        cli = timing.time_cli(repeat_count, "dataform", file)
        api = timing.time_python(1, "-c", API_PROGRAM, file)
        cells = (
            f"{cli.wall_seconds:.2f} ({cli.cpu_seconds:.2f}) | {api.wall_seconds:.2f} "
            f"| {parse_seconds:.2f} | {cli.wall_seconds / parse_seconds:.2f}"
        )
        print(f"| {name} | {megabytes:.1f} | {cells} |", flush=True)


def benchmark_commands(directory: Path, graphs_by_size: dict[int, Path]) -> None:
    rows: dict[str, list[str]] = {}
    for size, graph in graphs_by_size.items():
        tables = json.loads(graph.read_text())["tables"]
        sql_directory = directory / f"sql-{size}"
        events = directory / f"{size}.jsonl"
        name = tables[0]["target"]["name"]
        sql_directory.mkdir()
        for index, table in enumerate(tables):
            target = ".".join(table["target"].values())
            (sql_directory / f"{index:06}.sql").write_text(f"CREATE TABLE `{target}` AS {table['query']}")
        nodes = [
            {"name": f"n{index}", "format": "bigquery_api", "options": {"query": path.read_text()}}
            for index, path in enumerate(sorted(sql_directory.iterdir())[:300])
        ]
        config = directory / f"pipeline-{size}.json"
        config.write_text(json.dumps([{"type": "processor", **node} for node in nodes]))
        for label, args in {
            "`dataform`, to a file": ("dataform", graph, "--to", events),
            "`sql`": ("sql", sql_directory),
            "`datapipelab`, 300 nodes at most": ("datapipelab", config),
            "`replay` of the events": ("replay", events),
            "`view`": ("view", graph, "-o", directory / "page.html"),
            "`explain`": ("explain", name, graph),
            "`check`": ("check", graph),
            "`diff` of the events": ("diff", events, events),
        }.items():
            rows.setdefault(label, []).append(f"{timing.time_cli(1, *args).wall_seconds:.2f}")
    print("\n| Command, seconds | " + " | ".join(f"{size:,} actions" for size in graphs_by_size) + " |\n|---|--:|--:|")
    for label, cells in rows.items():
        print(f"| {label} | {' | '.join(cells)} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="use a tenth of the actions")
    parser.add_argument("--graphs", type=Path, help="a directory of compiled Dataform graphs to include")
    options = parser.parse_args()
    large_size = 500 if options.quick else 5000
    print(f"Seed {options.seed}.\n")
    benchmark_startup(3 if options.quick else 15)
    with tempfile.TemporaryDirectory() as directory:
        graphs_by_size = {size: Path(directory, f"{size}.json") for size in (20, large_size, 10 * large_size)}
        for size, file in graphs_by_size.items():
            file.write_text(json.dumps(generate_graph(size, options.seed)))
        files = {f"{size:,} actions": (file, 3 if size <= large_size else 1) for size, file in graphs_by_size.items()}
        if options.graphs:
            files |= {file.stem: (file, 3) for file in sorted(options.graphs.glob("*.json"))}
        benchmark_graphs(files)
        benchmark_commands(Path(directory), {size: graphs_by_size[size] for size in (20, large_size)})


if __name__ == "__main__":
    main()
