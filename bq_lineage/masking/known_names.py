"""List the object names that a run or an event is known to involve. In error text, any other name may be data."""

from collections.abc import Iterable, Iterator
from typing import Any

from bq_lineage.model import Dataset, Run, SchemaField

_NAME_MEMBERS = ("name", "field", "project", "location")


def iter_run_names(run: Run) -> Iterator[str]:
    """Yield the names of the project, location, actions, tables and columns of `run`."""
    yield from filter(None, (run.project, run.location))
    flows = (*run.flows, *run.planned_flows)
    datasets: list[Dataset | None] = [dataset for flow in flows for dataset in (flow.output, *flow.inputs)]
    datasets += (dataset for job in run.jobs for dataset in (*job.input_datasets, *job.output_datasets))
    if run.invocation:
        datasets += (action.target for action in ([run.action] if run.action else run.invocation.graph.actions))
    yield from (dataset.name for dataset in datasets if dataset)
    schemas = (*run.input_schemas.values(), *(flow.schema for flow in flows), *(job.schema for job in run.jobs))
    for schema in filter(None, schemas):
        yield from _iter_field_names(schema.fields)


def _iter_field_names(fields: Iterable[SchemaField]) -> Iterator[str]:
    for field in fields:
        yield field.name
        yield from _iter_field_names(field.fields)


def iter_json_names(value: Any) -> Iterator[str]:
    """Yield the names of jobs, tables and columns in `value`, which is a part of an event that is sent anyway."""
    if isinstance(value, dict):
        yield from (name for member in _NAME_MEMBERS if isinstance(name := value.get(member), str))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from iter_json_names(item)
