"""Run every benchmark sequentially, and print their tables as Markdown."""

import argparse
import random
import subprocess
import sys

BENCHMARKS = (
    "column_lineage",
    "accuracy",
    "commands",
    "replay",
    "mixed_history",
    "delivery",
    "backfill",
    "http_delivery",
    "resilience",
    "explore",
    "track",
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"default: all of {', '.join(BENCHMARKS)}")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="use smaller inputs")
    parser.add_argument("--graphs", help="a directory of compiled Dataform graphs to include")
    options = parser.parse_args()
    common_arguments = ["--seed", str(options.seed), *["--quick"] * options.quick]
    graph_arguments = ["--graphs", options.graphs] if options.graphs else []
    failed_names = []
    for name in options.names or BENCHMARKS:
        variants = (
            [[], graph_arguments]
            if graph_arguments and name == "column_lineage"
            else [graph_arguments if name == "commands" else []]
        )
        for extra_arguments in variants:
            print(f"\n## {name}\n", flush=True)
            if subprocess.run(
                [sys.executable, "-m", f"benchmarks.{name}", *common_arguments, *extra_arguments]
            ).returncode:
                failed_names.append(name)
    sys.exit(f"Failed: {', '.join(failed_names)}" if failed_names else 0)


if __name__ == "__main__":
    main()
