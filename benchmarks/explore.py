"""Time `impact` against building the same events, and the lineage page in Chromium.

The page benchmarks need the `browser` extra, and the path of a browser in the CHROMIUM environment variable.
"""

import argparse
import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.graphs import generate_graph
from benchmarks.timing import time_cli
from tests.explore.browser import launch_chromium

FIXTURES = Path(__file__).parents[1] / "fixtures"
WAIT_FOR_PAINT_SCRIPT = "new Promise(done => requestAnimationFrame(() => setTimeout(done)))"

Row = tuple[str, str, str]


def _format_duration(duration: tuple[float, float]) -> str:
    return f"{duration[0]:.2f} s ({duration[1]:.2f} s of CPU)"


def _find_most_used_column(events: Path) -> tuple[str, str]:
    """Return the table and column that are the most frequent source in the column lineage of `events`."""
    with events.open() as lines:
        outputs = (output for line in lines for output in json.loads(line)["outputs"])
        column_lineages = (output.get("facets", {}).get("columnLineage", {}).get("fields", {}) for output in outputs)
        sources = (source for fields in column_lineages for field in fields.values() for source in field["inputFields"])
        return statistics.mode((source["name"], source["field"]) for source in sources)


def _benchmark_page(file: Path, table: str, column: str) -> Iterator[Row]:
    with launch_chromium() as browser:
        page = browser.new_page(viewport={"width": 1500, "height": 900}, offline=True)

        session = page.context.new_cdp_session(page)
        session.send("Performance.enable")

        def get_cpu_seconds() -> float:
            metrics = session.send("Performance.getMetrics")["metrics"]
            return next(metric["value"] for metric in metrics if metric["name"] == "ProcessTime")

        def time_action(action: Callable[[], object], expected_selector: str) -> str:
            cpu_start = get_cpu_seconds()
            start = time.perf_counter()
            action()
            page.evaluate(WAIT_FOR_PAINT_SCRIPT)
            duration = time.perf_counter() - start, get_cpu_seconds() - cpu_start
            assert page.locator(expected_selector).count(), f"the page has no element matching {expected_selector}"
            return _format_duration(duration)

        size = f"{file.stat().st_size / 1e6:.1f} MB"
        yield f"Open the page ({size})", time_action(lambda: page.goto(file.as_uri()), ".box"), "under 3 s"
        yield "Click the first box", time_action(page.locator(".box .title").first.click, ".box"), ""
        yield "Search", time_action(lambda: page.fill("#search", table), "#list .entry"), ""
        yield "Select the most used table", time_action(page.locator("#list .entry").first.click, ".box.selected"), ""
        yield (
            "Select its most used column",
            time_action(page.locator(f'[data-column="{column}"]').click, ".row.start"),
            "",
        )


def _run_benchmarks(directory: Path, action_count: int, seed: int, repeat_count: int) -> Iterator[Row]:
    graph = directory / "graph.json"
    events = directory / "events.jsonl"
    page = directory / "lineage.html"
    graph.write_text(json.dumps(generate_graph(action_count, seed)))
    time_cli(1, "dataform", graph, "--to", events)
    table, column = _find_most_used_column(events)
    build_duration = time_cli(repeat_count, "dataform", graph, "--to", "-")
    yield f"Build the events of {action_count:,} actions", _format_duration(build_duration), ""
    for kind, name in (("table", table), ("column", f"{table}.{column}")):
        duration = time_cli(repeat_count, "impact", name, graph)
        ratios = f"{duration[0] / build_duration[0]:.2f}x ({duration[1] / build_duration[1]:.2f}x)"
        yield f"`impact` of the most used {kind}", f"{_format_duration(duration)}: {ratios}", "within 1.2x"

    example_events = directory / "shop.jsonl"
    time_cli(1, "dataform", FIXTURES / "graph.json", "--schemas", FIXTURES / "schemas.json", "--to", example_events)
    duration = time_cli(repeat_count, "impact", ".".join(_find_most_used_column(example_events)), example_events)
    yield "`impact` from the fixture's event file", _format_duration(duration), "under 1 s"

    yield "Write the page from its events", _format_duration(time_cli(1, "view", events, "-o", page)), ""
    if os.environ.get("CHROMIUM"):
        yield from _benchmark_page(page, table, column)
    else:
        yield "Open the page", "not run: CHROMIUM is not set", "under 3 s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="500 actions, once")
    args = parser.parse_args()
    action_count, repeat_count = (500, 1) if args.quick else (5000, 3)
    print(f"Seed {args.seed}\n\n| Work | Time | Goal |\n|---|---|---|")
    with tempfile.TemporaryDirectory() as directory:
        for row in _run_benchmarks(Path(directory), action_count, args.seed, repeat_count):
            print(f"| {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main()
