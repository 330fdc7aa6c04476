"""Time column lineage against DataHub's parser, sqlglot and openlineage-sql, on the same SQL and schemas.

    python -m benchmarks.column_lineage [--seed N] [--quick] [--graphs DIRECTORY]

Each tool runs in a separate process, and is timed in CPU seconds from its first query to its last, after one warm-up
query. Each tool's virtual environment imports this module, so bq_lineage and the tools are imported lazily.
"""

import argparse
import gc
import json
import logging
import os
import random
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from graphlib import TopologicalSorter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from benchmarks import peers
from benchmarks.queries import QueryGenerator

if TYPE_CHECKING:
    from bq_lineage.model import SchemaField

QueryCase = dict[str, Any]
"""`target`, `query`, and `schemas`: the column types of each known table that the query reads."""
Runner = Callable[[], object]


def generate_cases(seed: int, count: int) -> Iterator[QueryCase]:
    rng = random.Random(seed)
    generator = QueryGenerator(rng)
    tables = generator.generate_source_tables(count // 4)
    for index in range(count):
        inputs = rng.sample(tables, rng.randint(1, 4))
        query, output_table = generator.generate_query(f"acme.marts.model_{index}", inputs)
        tables.append(output_table)
        yield {"target": output_table.name, "query": query, "schemas": dict(inputs)}


def _format_type(field: "SchemaField") -> str:
    members = ", ".join(f"`{member.name}` {_format_type(member)}" for member in field.fields)
    element = f"STRUCT<{members}>" if members else field.type if field.type not in (None, "STRUCT") else "STRING"
    return f"ARRAY<{element}>" if field.repeated else element


def load_graph_cases(directory: Path) -> Iterator[QueryCase]:
    """Yield the table queries of the graphs in `directory`, with the schemas derived from their upstream queries."""
    from bq_lineage.sources.dataform.graph import read_graph
    from bq_lineage.sql.context import ScriptContext
    from bq_lineage.sql.script import analyze_script

    for path in sorted(directory.glob("*.json")):
        actions = {action.target: action for action in read_graph(path).actions if action.type == "table"}
        known_schemas = {}
        for target in TopologicalSorter({key: action.dependencies for key, action in actions.items()}).static_order():
            if target not in actions or not (action_query := actions[target].full_query):
                continue
            case = {"target": target.name, "query": action_query.query}
            script = analyze_script(
                _build_statement(case), ScriptContext(target.name.split(".")[0], get_schema=known_schemas.get)
            )
            inputs = (dataset for flow in script.flows for dataset in flow.inputs if dataset in known_schemas)
            schemas = {
                table.name: {field.name: _format_type(field) for field in known_schemas[table].fields}
                for table in inputs
            }
            known_schemas |= {
                table: schema for table, schema in script.schemas.items() if schema and schema.is_complete
            }
            yield {**case, "schemas": schemas}


def _build_statement(case: QueryCase) -> str:
    return f"CREATE OR REPLACE TABLE `{case['target']}` AS {case['query']}"


def _prepare_bq_lineage(case: QueryCase) -> Runner:
    from bq_lineage.model import Dataset, Schema
    from bq_lineage.sql.context import ScriptContext
    from bq_lineage.sql.parsing.types import parse_field
    from bq_lineage.sql.script import analyze_script

    schemas = {
        Dataset("bigquery", table): Schema(tuple(parse_field(*column) for column in columns.items()))
        for table, columns in case["schemas"].items()
    }
    context = ScriptContext(case["target"].split(".")[0], get_schema=schemas.get)
    return lambda: any(flow.columns for flow in analyze_script(_build_statement(case), context).flows)


def _prepare_sqlglot_parse(case: QueryCase) -> Runner:
    import sqlglot

    return lambda: sqlglot.parse(_build_statement(case), "bigquery")


def _prepare_sqlglot_lineage(case: QueryCase) -> Runner:
    from sqlglot.lineage import lineage
    from sqlglot.schema import MappingSchema

    schema = MappingSchema(dialect="bigquery")
    for table, columns in case["schemas"].items():
        schema.add_table(f"`{table}`", columns)
    return lambda: lineage(None, case["query"], schema, dialect="bigquery", trim_selects=False, copy=False)


def _prepare_datahub(case: QueryCase) -> Runner:
    from datahub.sql_parsing.schema_resolver import SchemaResolver
    from datahub.sql_parsing.sqlglot_lineage import sqlglot_lineage

    resolver = SchemaResolver(platform="bigquery", env="PROD")
    for table, columns in case["schemas"].items():
        resolver.add_raw_schema_info(f"urn:li:dataset:(urn:li:dataPlatform:bigquery,{table},PROD)", columns)
    project = case["target"].split(".")[0]
    return lambda: sqlglot_lineage(_build_statement(case), resolver, default_db=project).column_lineage


def _prepare_openlineage_sql(case: QueryCase) -> Runner:
    from openlineage_sql import parse

    return lambda: parse([_build_statement(case)], dialect="bigquery").column_lineage


TOOLS: dict[str, tuple[Callable[[QueryCase], Runner], tuple[str, ...]]] = {
    "bq_lineage": (_prepare_bq_lineage, ()),
    "sqlglot, parse only": (_prepare_sqlglot_parse, ()),
    "sqlglot.lineage": (_prepare_sqlglot_lineage, ()),
    "DataHub": (_prepare_datahub, ("datahub", "acryl-datahub[sql-parser]")),
    "openlineage-sql": (_prepare_openlineage_sql, ("openlineage-sql", "openlineage-sql")),
}
"""For each tool: the function that prepares a query, and the name and requirement of its environment, if any."""


def _has_lineage(runner: Runner) -> bool:
    try:
        return bool(runner())
    except Exception:  # Each peer raises different exception types, and any of them counts as no lineage.
        return False


def _measure_tool(tool: str, cases: list[QueryCase]) -> tuple[float, int]:
    """Return the CPU seconds that `tool` takes for `cases`, and the number of cases for which it finds lineage."""
    logging.disable()
    prepare = TOOLS[tool][0]
    _has_lineage(prepare({"target": "acme.marts.warm", "query": "SELECT a FROM `acme.raw.warm`", "schemas": {}}))
    runners = [prepare(case) for case in cases]
    gc.freeze()
    start = time.process_time()
    success_count = sum(map(_has_lineage, runners))
    return time.process_time() - start, success_count


def _measure_in_subprocess(tool: str, cases: list[QueryCase]) -> tuple[float, int]:
    environment = TOOLS[tool][1]
    process = subprocess.run(
        [
            peers.install_python_packages(*environment) if environment else sys.executable,
            "-m",
            __spec__.name,
            "--tool",
            tool,
        ],
        input=json.dumps(cases),
        stdout=subprocess.PIPE,
        text=True,
        check=True,
        cwd=Path(__file__).parent.parent,
        env={**os.environ, "DATAHUB_TELEMETRY_ENABLED": "false"},
    )
    seconds, success_count = json.loads(process.stdout.splitlines()[-1])
    return seconds, success_count


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true", help="use 100 queries")
    parser.add_argument(
        "--graphs", type=Path, help="a directory of compiled Dataform graphs to use instead of generated SQL"
    )
    parser.add_argument("--tool", choices=TOOLS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.tool:
        print(json.dumps(_measure_tool(options.tool, json.load(sys.stdin))))
        return
    cases = list(load_graph_cases(options.graphs) if options.graphs else generate_cases(options.seed, 800))
    if options.quick:
        cases = random.Random(options.seed).sample(cases, min(100, len(cases)))
    megabytes = sum(len(case["query"].encode()) for case in cases) / 1e6
    print(f"Column lineage of {len(cases)} queries, {megabytes:.2f} MB, seed {options.seed}\n")
    print("| Tool | CPU s/MB | Relative to bq_lineage | Queries with lineage |\n|---|---:|---:|---:|")
    results = {tool: _measure_in_subprocess(tool, cases) for tool in TOOLS}
    for tool, (seconds, success_count) in results.items():
        print(f"| {tool} | {seconds / megabytes:.2f} | {seconds / results['bq_lineage'][0]:.2f} | {success_count} |")


if __name__ == "__main__":
    main()
