"""Merge flows, build column lineage from schemas, and map column paths across a `PassThrough`."""

from collections.abc import Iterable, Iterator

from bq_lineage.model import (
    ColumnLineage,
    ColumnSource,
    Dataset,
    Evidence,
    Flow,
    LifecycleChange,
    PassThrough,
    Schema,
    SchemaField,
)

_EVIDENCE_STRONGEST_FIRST: tuple[Evidence, ...] = ("job", "sql", "possible", "declared")
_MAX_PATH_DEPTH = 15  # BigQuery's limit on nested structs. It also ends a cycle that nests a struct.


def merge_flows(flows: Iterable[Flow]) -> Flow:
    """Return the union of `flows`: one or more flows to the same output, in execution order."""
    flow_list = list(flows)
    if len(flow_list) == 1:
        return flow_list[0]
    columns: dict[str, tuple[str, set[ColumnSource]]] = {}
    schema = kind = change = renamed_from = None
    evidence = min((flow.evidence for flow in flow_list), key=_EVIDENCE_STRONGEST_FIRST.index)
    for flow in flow_list:
        for name, sources in flow.columns:
            columns.setdefault(name.lower(), (name, set()))[1].update(sources)
        if flow.lifecycle_change != "DROP":
            schema = flow.schema or schema
            kind = flow.kind or kind
        if flow.evidence != "possible" or evidence == "possible":
            change = _merge_changes(change, flow.lifecycle_change)
        renamed_from = flow.renamed_from or renamed_from
    return Flow(
        output=flow_list[0].output,
        inputs=tuple(sorted({dataset for flow in flow_list for dataset in flow.inputs})),
        evidence=evidence,
        columns=tuple(ColumnLineage(name, tuple(sorted(sources))) for name, sources in columns.values()),
        row_sources=tuple(sorted({source for flow in flow_list for source in flow.row_sources})),
        schema=None if change == "DROP" else schema,
        kind=kind or flow_list[0].kind,
        lifecycle_change=change,
        renamed_from=renamed_from,
        pass_throughs=_merge_pass_throughs(flow_list),
        unresolved_columns=tuple(
            dict.fromkeys(
                columns[name.lower()][0] if name.lower() in columns else name
                for flow in flow_list
                for name in flow.unresolved_columns
            )
        ),
        description=next((flow.description for flow in reversed(flow_list) if flow.description), None),
    )


def _merge_pass_throughs(flows: list[Flow]) -> tuple[PassThrough, ...]:
    """Return the pass-throughs of `flows`, without the columns that an ALTER among them adds or renames."""
    pass_throughs = dict.fromkeys(pass_through for flow in flows for pass_through in flow.pass_throughs)
    if not pass_throughs:
        return ()
    altered_names = get_altered_names(flows)
    return tuple(
        entry
        if entry.output_path
        else entry._replace(excluded_names=tuple(sorted({*entry.excluded_names, *altered_names})))
        for entry in pass_throughs
    )


def get_altered_names(flows: Iterable[Flow]) -> set[str]:
    """Return the lower-case names of the columns that are known after each ALTER in `flows`."""
    schemas = (flow.schema for flow in flows if flow.lifecycle_change == "ALTER" and flow.schema)
    return {field.name.lower() for schema in schemas for field in schema.fields}


def _merge_changes(earlier: LifecycleChange | None, later: LifecycleChange | None) -> LifecycleChange | None:
    """Return the net effect of the change `earlier` followed by the change `later`."""
    if earlier == "DROP":
        return "OVERWRITE" if later == "CREATE" else later
    if earlier in (None, "ALTER") or later in ("OVERWRITE", "RENAME", "DROP"):
        return later or earlier
    return earlier


def iter_flow_sources(flow: Flow) -> Iterator[ColumnSource]:
    """Yield the sources of each column of `flow`, and then its row sources."""
    for column in flow.columns:
        yield from column.sources
    yield from flow.row_sources


def build_copy_columns(source: Dataset, schema: Schema) -> tuple[ColumnLineage, ...]:
    """Return the column lineage of an exact copy of the table `source`, which has `schema`."""
    return tuple(ColumnLineage(path, (ColumnSource(source, path),)) for path in _iter_leaf_paths(schema.fields, ""))


def _iter_leaf_paths(fields: tuple[SchemaField, ...], prefix: str) -> Iterator[str]:
    for field in fields:
        if field.fields:
            yield from _iter_leaf_paths(field.fields, f"{prefix}{field.name}.")
        else:
            yield prefix + field.name


def map_to_source(pass_through: PassThrough, output_path: str) -> str | None:
    """Return the source's column that `pass_through` would copy to `output_path`, or None if there is none."""
    return _replace_prefix(output_path, pass_through.output_path, pass_through.source.field, pass_through)


def map_to_output(pass_through: PassThrough, source_path: str) -> str | None:
    """Return the output column to which `pass_through` copies `source_path`, or None if it does not copy it."""
    return _replace_prefix(source_path, pass_through.source.field, pass_through.output_path, pass_through)


def _replace_prefix(path: str, old_prefix: str, new_prefix: str, pass_through: PassThrough) -> str | None:
    if old_prefix:
        if not path.lower().startswith(old_prefix.lower() + "."):
            return None
        path = path[len(old_prefix) + 1 :]
    if path.partition(".")[0].lower() in pass_through.excluded_names:
        return None
    new_path = f"{new_prefix}.{path}" if new_prefix else path
    return new_path if new_path.count(".") < _MAX_PATH_DEPTH else None
