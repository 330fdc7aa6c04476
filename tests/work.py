"""Build small Dataform graphs and job histories, convert them to events, and inspect those events."""

import json
from datetime import UTC, datetime
from pathlib import Path

from bq_lineage import LineagePayloadBuilder, read_dataform, read_stored
from tests import history
from tests.spec import validate_events

FIXTURES = Path(__file__).parents[1] / "fixtures"
NOON = datetime(2026, 3, 2, 12, tzinfo=UTC)
SHOP_ARGUMENTS = (FIXTURES / "graph.json", "--results", FIXTURES / "run.log", "--project", "acme-billing")


def make_target(name):
    return {"database": "p", "schema": "d", "name": name}


def make_action(name, dependencies=(), **fields):
    return {
        "target": make_target(name),
        "dependencyTargets": [make_target(dependency) for dependency in dependencies],
        **fields,
    }


def make_table(name, query, dependencies=(), type="table", **fields):
    return make_action(name, dependencies, type=type, query=query, **fields)


def write_graph(directory, variables=None, **actions):
    config = {"defaultDatabase": "p", "defaultSchema": "d", "defaultLocation": "US", "vars": variables or {}}
    path = directory / "graph.json"
    path.write_text(json.dumps({"projectConfig": config, "dataformCoreVersion": "3.0.62", **actions}))
    return path


def build_events(runs, **builder_options):
    builder = LineagePayloadBuilder(**builder_options)
    return validate_events(event for run in runs for event in builder.build(run))


def build_declared_events(directory, **actions):
    """Return the final events, by job name, of a graph of `actions` that has no run results."""
    return get_final_events(build_events(read_dataform(write_graph(directory, **actions), event_time=NOON)))


def replay_jobs(directory, *jobs, record_format="resource", **options):
    return build_events(read_stored(history.write_jobs(directory / "jobs.json", jobs, record_format), **options))


def get_final_events(events):
    return {event["job"]["name"]: event for event in events if event["eventType"] != "START"}


def get_table_edges(events):
    return {
        (source["name"], output["name"])
        for event in events
        for source in event["inputs"]
        for output in event["outputs"]
    }


def get_output_names(events):
    return {output["name"] for event in events for output in event["outputs"]}


def get_column_sources(event):
    """Return the sources of each output column of `event`, formatted as `table.column`."""
    fields = event["outputs"][0].get("facets", {}).get("columnLineage", {}).get("fields", {})
    return {
        name: {f"{source['name']}.{source['field']}" for source in field["inputFields"]}
        for name, field in fields.items()
    }


def get_evidence(event):
    return event["run"]["facets"]["bq_lineage"]["evidence"]


def get_unresolved_messages(event):
    return "; ".join(error["errorMessage"] for error in event["run"]["facets"]["extractionError"]["errors"])
