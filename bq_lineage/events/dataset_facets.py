"""Build the facets of a dataset."""

from collections.abc import Iterable, Mapping

from bq_lineage.masking.credentials import mask_credentials
from bq_lineage.model import (
    Action,
    ColumnSource,
    Dataset,
    DatasetKind,
    Flow,
    OutputStatistics,
    Run,
    Schema,
    SchemaField,
)
from bq_lineage.spec import Facet, build_standard_facet_header, drop_none_values

_COLUMN_LINEAGE_HEADER = build_standard_facet_header("ColumnLineageDatasetFacet", "1-2-0")
_SCHEMA_HEADER = build_standard_facet_header("SchemaDatasetFacet", "1-2-0")
_DOCUMENTATION_HEADER = build_standard_facet_header("DocumentationDatasetFacet", "1-1-0")
_DATASET_TYPE_HEADER = build_standard_facet_header("DatasetTypeDatasetFacet", "1-0-1")
_LIFECYCLE_HEADER = build_standard_facet_header("LifecycleStateChangeDatasetFacet", "1-0-1")
_STATISTICS_HEADER = build_standard_facet_header("OutputStatisticsOutputDatasetFacet", "1-0-2")
_ASSERTIONS_HEADER = build_standard_facet_header("DataQualityAssertionsDatasetFacet", "1-1-0")

_TYPE_MEMBERS_BY_KIND: dict[DatasetKind, Facet] = {
    "table": {"datasetType": "TABLE"},
    "view": {"datasetType": "VIEW"},
    "materialized view": {"datasetType": "VIEW", "subType": "MATERIALIZED"},
    "external table": {"datasetType": "TABLE", "subType": "EXTERNAL"},
    "snapshot": {"datasetType": "TABLE", "subType": "SNAPSHOT"},
    "model": {"datasetType": "MODEL"},
    "file": {"datasetType": "FILE"},
}


def build_dataset_reference(dataset: Dataset) -> Facet:
    return {"namespace": dataset.namespace, "name": dataset.name}


def build_column_lineage_facet(flow: Flow) -> Facet | None:
    """Return the column lineage of `flow`, or None if it has none.

    A column that may have more sources than it lists is marked `unresolved`, which distinguishes it from a constant.
    """
    fields: dict[str, Facet] = {name: {"inputFields": _build_input_fields(sources)} for name, sources in flow.columns}
    unresolved_names = fields.keys() & flow.unresolved_columns
    for name in unresolved_names:
        fields[name]["unresolved"] = True
    if flow.row_sources:
        return {**_COLUMN_LINEAGE_HEADER, "fields": fields, "dataset": _build_input_fields(flow.row_sources)}
    has_lineage = unresolved_names or any(column.sources for column in flow.columns)
    return {**_COLUMN_LINEAGE_HEADER, "fields": fields} if has_lineage else None


def _build_input_fields(sources: Iterable[ColumnSource]) -> list[Facet]:
    """Return one input field for each column in `sources`. They are sorted, so a column's entries are adjacent."""
    input_fields: list[Facet] = []
    previous_column = None
    for dataset, field, transformation_type, subtype, masking in sources:
        transformation = {"type": transformation_type, "subtype": subtype, "masking": masking}
        if previous_column == (dataset, field):
            input_fields[-1]["transformations"].append(transformation)
        else:
            previous_column = (dataset, field)
            input_fields.append(
                {"namespace": dataset[0], "name": dataset[1], "field": field, "transformations": [transformation]}
            )
    return input_fields


def build_schema_facet(table_schema: Schema, action: Action | None) -> Facet:
    descriptions = {path.lower(): text for path, text in action.column_descriptions} if action else {}
    return {**_SCHEMA_HEADER, "fields": _build_schema_fields(table_schema.fields, "", descriptions)}


def _build_schema_fields(
    fields: Iterable[SchemaField], path_prefix: str, descriptions: Mapping[str, str]
) -> list[Facet]:
    entries = []
    for field in fields:
        entry: Facet = {"name": field.name}
        if field.type or field.repeated:
            entry["type"] = ("ARRAY" + (f"<{field.type}>" if field.type else "")) if field.repeated else field.type
        path = path_prefix + field.name.lower()
        if description := descriptions.get(path, field.description):
            entry["description"] = mask_credentials(description)
        if field.fields:
            entry["fields"] = _build_schema_fields(field.fields, path + ".", descriptions)
        entries.append(entry)
    return entries


def build_documentation_facet(description: str) -> Facet:
    return {**_DOCUMENTATION_HEADER, "description": mask_credentials(description)}


def build_dataset_type_facet(kind: DatasetKind) -> Facet:
    return {**_DATASET_TYPE_HEADER, **_TYPE_MEMBERS_BY_KIND[kind]}


def build_lifecycle_facet(flow: Flow) -> Facet:
    previous_identifier = build_dataset_reference(flow.renamed_from) if flow.renamed_from else None
    return {
        **_LIFECYCLE_HEADER,
        **drop_none_values(lifecycleStateChange=flow.lifecycle_change, previousIdentifier=previous_identifier),
    }


def build_output_statistics_facet(statistics: OutputStatistics) -> Facet:
    return {
        **_STATISTICS_HEADER,
        **drop_none_values(rowCount=statistics.row_count, size=statistics.size_bytes, fileCount=statistics.file_count),
    }


def build_assertions_facet(run: Run, assertion_name: str) -> Facet | None:
    """Return the result of the assertion `run`, or None if it did not run or its query failed to execute."""
    has_failing_rows = run.status == "FAIL" and (not run.error or "assertion failed" in run.error.lower())
    if run.declared or not run.has_assertion_result or not (run.status == "COMPLETE" or has_failing_rows):
        return None
    return {
        **_ASSERTIONS_HEADER,
        "assertions": [{"assertion": assertion_name, "name": assertion_name, "success": not has_failing_rows}],
    }
