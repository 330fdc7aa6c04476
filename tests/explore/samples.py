"""Test input (small Dataform graphs and events from another producer) and helpers that run the explore commands."""

import json
import uuid
from pathlib import Path

from tests.command import run_cli
from tests.spec import validate_events

FIXTURES = Path(__file__).parents[2] / "fixtures"
PRODUCER = "https://example.com/producer"
SPEC_URL = "https://openlineage.io/spec"
FACET_VERSIONS = {
    "ColumnLineageDatasetFacet": "1-2-0",
    "DocumentationDatasetFacet": "1-1-0",
    "ErrorMessageRunFacet": "1-0-1",
    "JobTypeJobFacet": "2-0-4",
    "LifecycleStateChangeDatasetFacet": "1-0-1",
    "ParentRunFacet": "1-2-0",
    "SchemaDatasetFacet": "1-2-0",
    "SQLJobFacet": "1-1-0",
}


def make_target(name):
    return {"database": "p", "schema": "d", "name": name}


def _make_action(name, dependencies, members):
    """Return a compiled action. `dependencies` is a space-separated string of action names."""
    targets = [make_target(dependency) for dependency in dependencies.split()]
    return {"target": make_target(name), "fileName": f"{name}.sqlx", "dependencyTargets": targets, **members}


def make_table(name, query, dependencies="", **members):
    return "tables", _make_action(name, dependencies, {"type": "table", "enumType": "TABLE", "query": query, **members})


def make_operation(name, sql, dependencies="", **members):
    return "operations", _make_action(name, dependencies, {"queries": [sql], **members})


def make_assertion(name, query, dependencies=""):
    return "assertions", _make_action(name, dependencies, {"query": query})


def make_declaration(name):
    return "declarations", {"target": make_target(name), "fileName": "sources.js"}


def write_graph(path, *actions):
    """Write a compiled graph of `actions`, all in the dataset `p.d`, and return `path`."""
    config = {"warehouse": "bigquery", "defaultDatabase": "p", "defaultSchema": "d", "defaultLocation": "US"}
    graph = {"projectConfig": config, "graphErrors": {}, "dataformCoreVersion": "3.0.62"}
    for section, action in actions:
        graph.setdefault(section, []).append(action)
    path.write_text(json.dumps(graph))
    return path


def make_facet(facet_type, **members):
    schema_url = f"{SPEC_URL}/facets/{FACET_VERSIONS[facet_type]}/{facet_type}.json#/$defs/{facet_type}"
    return {"_producer": PRODUCER, "_schemaURL": schema_url, **members}


def make_dataset(name, **facets):
    return {"namespace": "bigquery", "name": f"p.d.{name}", "facets": facets}


def make_schema_facet(*columns):
    return make_facet("SchemaDatasetFacet", fields=[{"name": name, "type": "STRING"} for name in columns])


def make_lineage_facet(with_transformations=True, **sources_by_column):
    """Return a `columnLineage` facet in which each output column is a copy of one `table.column`."""
    members = {"transformations": [{"type": "DIRECT", "subtype": "IDENTITY"}]} if with_transformations else {}
    fields = {}
    for name, source in sources_by_column.items():
        source_table, _, field = source.partition(".")
        fields[name] = {
            "inputFields": [{"namespace": "bigquery", "name": f"p.d.{source_table}", "field": field, **members}]
        }
    return make_facet("ColumnLineageDatasetFacet", fields=fields)


def _make_run_reference(job, day):
    run = {"runId": str(uuid.uuid5(uuid.NAMESPACE_URL, f"{job} {day}"))}
    return {"run": run, "job": {"namespace": "other", "name": job}}


def make_event(job, inputs=(), outputs=(), event_type="COMPLETE", day=1, parent=None, job_facets=None, **run_facets):
    """Return an event of the run of `job` on `day`. Each input or output is a table name or a `make_dataset` result."""
    reference = _make_run_reference(job, day)
    if parent:
        run_facets["parent"] = make_facet("ParentRunFacet", **_make_run_reference(parent, day))
    reference["run"]["facets"] = run_facets
    reference["job"]["facets"] = job_facets or {}
    return {
        **reference,
        "eventType": event_type,
        "eventTime": f"2026-03-{day:02}T{'01' if event_type == 'START' else '02'}:00:00Z",
        "inputs": [make_dataset(dataset) if isinstance(dataset, str) else dataset for dataset in inputs],
        "outputs": [make_dataset(dataset) if isinstance(dataset, str) else dataset for dataset in outputs],
        "producer": PRODUCER,
        "schemaURL": f"{SPEC_URL}/2-0-2/OpenLineage.json#/$defs/RunEvent",
    }


def write_events(path, *events):
    path.write_text("".join(json.dumps(event) + "\n" for event in validate_events(events)))
    return path


def run_json_command(*args, expected_exit_code=0):
    """Run a command with `--format json` and return its parsed output."""
    result = run_cli(*args, "--format", "json")
    assert result.exit_code == expected_exit_code, result.stderr
    return json.loads(result.stdout)


def format_short_name(ref):
    """Return `table` or `table.column` for a table or column in a command's JSON output."""
    return ".".join(filter(None, (ref["name"].removeprefix("p.d."), ref.get("column"))))


def trace_names(*args):
    """Return the short names that `impact` or `explain` reaches. An uncertain one ends with a question mark."""
    nodes = run_json_command(*args)["nodes"]
    return {format_short_name(node) + ("" if node["certain"] else "?") for node in nodes}


def get_table_edges(*args):
    edges = run_json_command("view", *args)["edges"]
    return {(format_short_name(edge["from"]), format_short_name(edge["to"])) for edge in edges}
