"""Read inputs that may mix graphs, project directories, SQL, stored jobs and events."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from bq_lineage import names
from bq_lineage.model import Dataset, Event, Run, Schema
from bq_lineage.pipeline.readers import Paths, list_paths, read_dataform, read_sql, read_stored
from bq_lineage.pipeline.stages import OnDemandSchemas, Schemas, create_bigquery_client, load_schemas
from bq_lineage.storage import StrPath
from bq_lineage.tally import Tally

_PathsByKind = dict[str, list[StrPath]]


def read_events(
    inputs: Paths,
    *,
    project: str | None = None,
    schemas: Schemas = None,
    fetch: bool = False,
    workers: int = 0,
    tally: Tally | None = None,
) -> Iterator[Event]:
    """Return the events for `inputs`."""
    from bq_lineage.pipeline.explore_events import build_explore_events

    paths_by_kind = _group_paths(inputs)
    items = _read_items(
        paths_by_kind,
        workers,
        project=project,
        schemas=load_schemas(schemas, project),
        fetch=fetch,
        credentials=_read_project_credentials(paths_by_kind) if fetch else None,
        tally=tally,
    )
    return build_explore_events(items)


def fetch_schemas(
    inputs: Paths, *, project: str | None = None, credentials: Any = None, workers: int = 0, tally: Tally | None = None
) -> dict[Dataset, Schema]:
    """Fetch the schema of each source table of `inputs`, for the `schemas` argument of the `read_*` functions.

    `tally` counts a table as invalid if it does not exist or cannot be read, unless `inputs` write it.
    """
    from bq_lineage.sources.bigquery.client import is_fetchable_table

    tally = tally or Tally()
    paths_by_kind = _group_paths(inputs)
    bigquery = create_bigquery_client(project, None, credentials or _read_project_credentials(paths_by_kind))
    schemas = OnDemandSchemas(bigquery)
    input_tables: set[Dataset] = set()
    output_tables: set[Dataset | None] = set()
    derived_tables: set[Dataset] = set()
    for item in _read_items(paths_by_kind, workers, project=project, schemas=schemas, tally=tally):
        if not isinstance(item, Run):
            input_tables.update(Dataset(dataset["namespace"], dataset["name"]) for dataset in item.get("inputs", ()))
            continue
        for flow in item.flows:
            input_tables.update(flow.inputs)
            output_tables.add(flow.output)
            is_table_action = item.action and item.action.type == "table" and flow.output == item.action.target
            if is_table_action and flow.output and flow.schema and flow.schema.is_complete:
                derived_tables.add(flow.output)  # A stored schema would become stale when the action changes.
    # An input that analysis did not request may be a model, so it is not an error if it has no schema.
    schemas.update(bigquery.fetch_schemas(sorted(input_tables - output_tables)))
    for table in sorted(filter(is_fetchable_table, schemas.missing_tables - output_tables)):
        project_id = names.split_table_name(table)[0]
        reason = f"no schema was returned. Check the name, or grant roles/bigquery.metadataViewer in {project_id}."
        tally.record_invalid(table.name, reason)
    return {table: schema for table, schema in schemas.items() if table not in derived_tables}


def _group_paths(inputs: Paths) -> _PathsByKind:
    from bq_lineage.pipeline.input_detection import detect_input_kind

    paths_by_kind: _PathsByKind = defaultdict(list)
    for path in list_paths(inputs):
        kind, paths = detect_input_kind(path)
        paths_by_kind[kind] += paths
    return paths_by_kind


def _read_project_credentials(paths_by_kind: _PathsByKind) -> Any:
    """Return the first credentials that a Dataform input has in `.df-credentials.json`, or None."""
    from bq_lineage.sources.dataform.credentials import read_credentials

    return next(filter(None, map(read_credentials, paths_by_kind["dataform"])), None)


def _read_items(paths_by_kind: _PathsByKind, workers: int, **reader_arguments: Any) -> Iterator[Run | Event]:
    iterators: list[Iterable[Run | Event]] = [
        read_dataform(path, workers=workers, **reader_arguments) for path in paths_by_kind["dataform"]
    ]
    if paths_by_kind["sql"]:
        iterators.append(read_sql(paths_by_kind["sql"], **reader_arguments))
    if paths_by_kind["stored"]:
        iterators.append(read_stored(paths_by_kind["stored"], **reader_arguments))
    return chain(*iterators)
