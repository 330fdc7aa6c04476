"""Compare column lineage with the GoogleSQL analyzer's on generated statements, with and without schemas.

    python -m benchmarks.accuracy [--seed N] [--quick] [--cases FILE]

The exit code is 1 if any table, column, edge or type is false, or is missing without a warning.
"""

import argparse
import json
import random
import sys
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path

from tests.googlesql.comparison import ExpectedLineage, compare_case, summarize_lineage
from tests.googlesql.scripts import ScriptCase, trace_script
from tests.googlesql.statements import generate_valid_cases

BATCH_SIZE = 1000
BATCH_COUNT = 50
CountsByMode = dict[bool, Counter[str]]
"""The totals with schemas (True) and without them (False)."""


def compare_cases(cases: Iterable[tuple[ScriptCase, ExpectedLineage]]) -> CountsByMode:
    """Return the totals for `cases`, and print each disagreement."""
    counts_by_mode: CountsByMode = {True: Counter(), False: Counter()}
    for case, expected in cases:
        for with_schemas, counts in counts_by_mode.items():
            comparison = compare_case(case, expected, with_schemas=with_schemas)
            counts.update(comparison.counts, disagreements=int(bool(comparison.errors)))
            if comparison.errors:
                print(f"{case.sql}\n  with_schemas={with_schemas}: {'; '.join(comparison.errors)}", file=sys.stderr)
    return counts_by_mode


def compare_batch(seed: str) -> CountsByMode:
    return compare_cases(islice(generate_valid_cases(seed), BATCH_SIZE))


def print_table(results: list[CountsByMode]) -> int:
    """Print the totals of `results`, and return the number of disagreements."""
    print("| Schemas | Statements | Precision | Recall | Columns typed | Statements with a warning | Disagreements |")
    print("|---|---:|---:|---:|---:|---:|---:|")
    for with_schemas in (True, False):
        counts = sum((result[with_schemas] for result in results), Counter())
        ratios = (
            1 - counts["false_edges"] / max(counts["reported_edges"], 1),
            1 - counts["missing_edges"] / max(counts["expected_edges"], 1),
            counts["typed_columns"] / max(counts["columns"], 1),
            counts["warned_statements"] / counts["statements"],
        )
        cells = [f"{counts['statements']:,}", *(f"{ratio:.2%}" for ratio in ratios), str(counts["disagreements"])]
        print(f"| {'all' if with_schemas else 'none'} | {' | '.join(cells)} |")
    return sum(counts["disagreements"] for result in results for counts in result.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help=f"use {BATCH_SIZE} statements")
    parser.add_argument("--cases", type=Path, help="use this file, in the format of tests/sql/cases/analyzer.json")
    options = parser.parse_args()
    if options.cases:
        cases = (ScriptCase(**case) for case in json.loads(options.cases.read_text(encoding="utf-8-sig")).values())
        results = [compare_cases((case, summarize_lineage(trace_script(case))) for case in cases)]
    else:
        print(f"Generated statements, seed {options.seed}\n", flush=True)
        seeds = [f"{options.seed}:{index}" for index in range(1 if options.quick else BATCH_COUNT)]
        with ProcessPoolExecutor() as executor:
            results = list(executor.map(compare_batch, seeds))
    sys.exit(int(print_table(results) > 0))


if __name__ == "__main__":
    main()
