"""Builders for small graphs and run logs in the formats of the Dataform CLI."""

import json
from pathlib import Path

FIXTURES = Path(__file__).parents[2] / "fixtures"
FIXTURES_3_0 = FIXTURES / "dataform-3.0.69"
LOG_HEADER = "Compiling...\n\nCompiled successfully.\n\nRunning...\n\n"


def make_target(name):
    """Return the target for `name`: `project.dataset.name`, or `dataset.name` in the project `p`."""
    return dict(zip(("database", "schema", "name"), ["p", *name.split(".")][-3:], strict=True))


def make_action(name, dependencies=(), **fields):
    return {"target": make_target(name), "dependencyTargets": list(map(make_target, dependencies)), **fields}


def make_table(name, dependencies=(), **fields):
    return make_action(name, dependencies, **{"type": "table", "query": "SELECT 1 AS x", **fields})


def write_graph(directory, config=None, **action_lists):
    defaults = {"warehouse": "bigquery", "defaultDatabase": "p", "defaultSchema": "d", "defaultLocation": "EU"}
    graph = {**action_lists, "projectConfig": {**defaults, **(config or {})}, "dataformCoreVersion": "3.0.62"}
    return write_file(directory / "graph.json", json.dumps(graph, indent=4))


def write_file(path, text, encoding="utf-8"):
    path.write_bytes(text.encode(encoding))
    return path


def format_block(heading, *job_id_suffixes):
    """Return one action's log lines: `heading`, then the job ids and bytes billed if it has jobs."""
    if not job_id_suffixes:
        return f"{heading}\n"
    job_ids = ", ".join(f"dataform-{suffix}" for suffix in job_id_suffixes)
    bytes_billed = ", ".join("0 B" for _ in job_id_suffixes)
    return f"{heading} \n \t jobId: {job_ids},\n \t Bytes billed: {bytes_billed}\n"


def format_success(name, *job_id_suffixes):
    return format_block(f"Table created:  {name} [table]", *job_id_suffixes)


def format_failure(name, *job_id_suffixes, error="Division by zero"):
    """Return the block of a failed table. `name` is as for `make_target`; its project appears only in the SQL."""
    full_name = ".".join(make_target(name).values())
    heading = format_block(f"Table creation failed:  {full_name.partition('.')[2]} [table]", *job_id_suffixes)
    return f"{heading}  > create or replace table `{full_name}` as SELECT 1 AS x\n  bigquery error: {error}\n"


def format_skip(name, reason=""):
    return f"Skipping table creation:  {name} [table]{reason and f' ({reason})'}\n"
