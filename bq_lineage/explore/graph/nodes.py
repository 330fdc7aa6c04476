"""The elements of the lineage graph: nodes, which are mostly tables, and the transformations that write them."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.explore.graph.column_paths import get_root_column, list_path_prefixes
from bq_lineage.explore.graph.facets import (
    JsonObject,
    get_list,
    get_object,
    get_string,
    parse_input_fields,
    parse_schema_fields,
    parse_tagged_columns,
    truncate_path,
)
from bq_lineage.explore.graph.jobs import JobSummary
from bq_lineage.flows import map_to_source
from bq_lineage.model import Dataset, PassThrough, SchemaField

ROW_SET = "*"
"""The pseudo-column for a table's set of rows, which filters and joins affect. No BigQuery column has this name."""

_FILE_NAMESPACE_PREFIXES = ("gs:", "s3", "file", "abfs", "wasb", "hdfs")


class ColumnEdge(NamedTuple):
    """An edge from an input column of a transformation to an output column.

    Paths are lowercase, because BigQuery column names are case-insensitive.
    """

    input_node: LineageNode
    input_path: str
    output_path: str
    """The output column, or `ROW_SET`."""
    is_direct: bool
    subtype: str
    is_masked: bool = False
    """Whether a hash, a count or encryption hides the input's values."""


class NodeSchema(NamedTuple):
    """The columns of a node by lowercase path, and whether the node is known to have no others."""

    columns: dict[str, SchemaField]
    is_complete: bool


@dataclass(eq=False)
class Transformation:
    """One job's write of one output node from its inputs.

    Column lineage is parsed lazily, because most commands need it for only a few transformations.
    """

    job: JobSummary
    output: LineageNode
    inputs: dict[Dataset, LineageNode]
    output_facets: JsonObject = field(default_factory=dict)
    read_fields: list[JsonObject] = field(default_factory=list)
    """The input fields of a job that writes no table, and so has no `columnLineage` facet."""
    is_schema_complete: bool = True
    is_wildcard: bool = False
    """Whether `output` is a wildcard table, which has the columns of `inputs` under the same names."""
    pass_throughs: tuple[PassThrough, ...] = ()
    """The stars over tables of unknown schema. The source of each is one of `inputs`."""
    is_pass_through_complete: bool = False
    """Whether each top-level column that has no column lineage comes from one of `pass_throughs`."""

    @property
    def lifecycle_change(self) -> str | None:
        return get_string(self.output_facets, "lifecycleStateChange", "lifecycleStateChange")

    @property
    def replaces_output(self) -> bool:
        return self.lifecycle_change in ("CREATE", "OVERWRITE")

    @cached_property
    def columns_with_lineage(self) -> dict[str, str]:
        """The original spelling of each output column that has column lineage, by lowercase path."""
        fields = get_object(self.output_facets, "columnLineage", "fields")
        return {name.lower(): name for name in map(truncate_path, fields)}

    @cached_property
    def schema_paths(self) -> set[str]:
        """The lowercase paths of the columns that the output has after this write."""
        return {column.name.lower() for column in parse_schema_fields(self.output_facets.get("schema"))}

    @cached_property
    def unresolved_columns(self) -> set[str]:
        """The lowercase paths of the output columns that may have more sources than their lineage lists."""
        fields = get_object(self.output_facets, "columnLineage", "fields")
        return {truncate_path(name).lower() for name in fields if get_object(fields, name).get("unresolved") is True}

    @cached_property
    def has_lineage_for_all_columns(self) -> bool:
        schema_columns = set(map(get_root_column, self.output.schema.columns))
        return schema_columns <= set(map(get_root_column, self.columns_with_lineage))

    @cached_property
    def column_edges(self) -> list[ColumnEdge]:
        lineage_facet = get_object(self.output_facets, "columnLineage")
        fields_by_output = [
            (truncate_path(name).lower(), get_list(entry, "inputFields"))
            for name, entry in get_object(lineage_facet, "fields").items()
        ]
        fields_by_output += [(ROW_SET, get_list(lineage_facet, "dataset")), (ROW_SET, self.read_fields)]
        edges = []
        for output_path, input_fields in fields_by_output:
            for source in parse_input_fields(input_fields, "INDIRECT" if output_path == ROW_SET else "DIRECT"):
                if node := self._find_node(source.dataset):
                    input_path = source.field.lower()
                    node.column_spellings.setdefault(input_path, source.field)
                    is_direct = source.type == "DIRECT" and output_path != ROW_SET
                    edges.append(ColumnEdge(node, input_path, output_path, is_direct, source.subtype, source.masking))
        return edges

    def _find_node(self, dataset: Dataset) -> LineageNode | None:
        return self.inputs.get(dataset) or (self.output if dataset == self.output.dataset else None)

    @cached_property
    def edges_by_input(self) -> dict[LineageNode, dict[str, list[ColumnEdge]]]:
        """`column_edges` by input node and top-level input column."""
        edges: dict[LineageNode, dict[str, list[ColumnEdge]]] = {}
        for edge in self.column_edges:
            edges.setdefault(edge.input_node, {}).setdefault(get_root_column(edge.input_path), []).append(edge)
        return edges

    @cached_property
    def edges_by_output(self) -> dict[str, list[ColumnEdge]]:
        """`column_edges` by top-level output column."""
        edges: dict[str, list[ColumnEdge]] = {}
        for edge in self.column_edges:
            edges.setdefault(get_root_column(edge.output_path), []).append(edge)
        return edges


@dataclass(eq=False)
class LineageNode:
    """A table, a file, a routine, or a job that has no output, such as an assertion."""

    dataset: Dataset
    is_job: bool = False
    label: str = ""
    """`dataset.table` if that is unique in the graph, otherwise the full name."""
    writers: list[Transformation] = field(default_factory=list, repr=False)
    readers: list[Transformation] = field(default_factory=list, repr=False)
    is_declared: bool = False
    """Whether a Dataform project declares the table as a source."""
    is_routine: bool = False
    declared_tags: list[JsonObject] = field(default_factory=list, repr=False)
    """The entries of a tags facet from the table's declaration."""
    input_facets: JsonObject = field(default_factory=dict, repr=False)
    """The merged facets from the events that have this node as an input."""
    column_spellings: dict[str, str] = field(default_factory=dict, repr=False)
    """The spelling that readers use for each column, by lowercase path."""

    @cached_property
    def name(self) -> str:
        return self.dataset.name if self.is_job else names.format_dataset(self.dataset)

    @cached_property
    def data_writers(self) -> list[Transformation]:
        """`writers` without wildcard matches and DROP statements."""
        return [writer for writer in self.writers if not writer.is_wildcard and writer.lifecycle_change != "DROP"]

    def _get_facet_string(self, *keys: str) -> str | None:
        """Return the string at `keys` in the facets of the latest writer that has one, or else in `input_facets`."""
        all_facets = (*(writer.output_facets for writer in reversed(self.writers)), self.input_facets)
        return next(filter(None, (get_string(facets, *keys) for facets in all_facets)), None)

    @cached_property
    def kind(self) -> str:
        if self.is_job:
            return self.writers[0].job.type or "job"
        if self.is_routine:
            return "routine"
        if dataset_type := self._get_facet_string("datasetType", "datasetType"):
            subtype = self._get_facet_string("datasetType", "subType") or ""
            return f"{subtype} {dataset_type}".strip().lower().replace("_", " ")
        if self.dataset.namespace == names.BIGQUERY_NAMESPACE:
            return "table" if self.data_writers else "source"
        return "file" if self.dataset.namespace.startswith(_FILE_NAMESPACE_PREFIXES) else "table"

    @property
    def description(self) -> str | None:
        job_descriptions = (
            writer.job.description for writer in self.writers if self.is_job or writer.job.target == self.dataset.name
        )
        return self._get_facet_string("documentation", "description") or next(filter(None, job_descriptions), None)

    @cached_property
    def schema(self) -> NodeSchema:
        """The columns that the writers report since the table was last replaced, or else those in `input_facets`."""
        replace_indexes = [index for index, writer in enumerate(self.data_writers) if writer.replaces_output]
        writers = self.data_writers[max(replace_indexes, default=0) :]
        schema_writers = [writer for writer in writers if get_list(writer.output_facets, "schema", "fields")]
        complete_writers = [writer for writer in schema_writers if writer.is_schema_complete]
        schema_facets = [writer.output_facets["schema"] for writer in complete_writers[-1:] or schema_writers]
        columns = {
            column.name.lower(): column
            for schema_facet in schema_facets or [self.input_facets.get("schema")]
            for column in parse_schema_fields(schema_facet)
        }
        is_complete = bool(columns and (complete_writers or not schema_writers))
        if not is_complete:
            for writer in writers:
                for path, name in writer.columns_with_lineage.items():
                    columns.setdefault(path, SchemaField(name))
        return NodeSchema(columns, is_complete)

    @cached_property
    def columns(self) -> dict[str, SchemaField]:
        """All known columns by lowercase path, including those that appear only in column lineage."""
        columns = dict(self.schema.columns)
        referenced = {path: name for writer in self.writers for path, name in writer.columns_with_lineage.items()}
        for reader in self.column_readers:
            if reader.is_wildcard:
                referenced |= {path: column.name for path, column in reader.output.columns.items()}
            for edges in reader.edges_by_input.get(self, {}).values():
                referenced |= {edge.input_path: self.column_spellings[edge.input_path] for edge in edges}
        for path in sorted(referenced.keys() - columns.keys()):
            for name in list_path_prefixes(referenced[path]):
                columns.setdefault(name.lower(), SchemaField(name))
        return columns

    @cached_property
    def tagged_columns(self) -> set[str]:
        """The lowercase paths of the columns that have a BigQuery policy tag."""
        tags = [tag for writer in self.writers for tag in get_list(writer.output_facets, "tags", "tags")]
        return parse_tagged_columns(tags + self.declared_tags)

    @cached_property
    def column_readers(self) -> list[Transformation]:
        """`readers`, plus the DML writers that read this node's columns without listing it as an input."""
        return self.readers + [
            writer for writer in self.writers if self.dataset not in writer.inputs and self in writer.edges_by_input
        ]

    def is_column_absent(self, path: str) -> bool:
        """Return whether the column `path` is known not to exist.

        The result is False if the schema is incomplete, or if the fields of the enclosing struct are unknown.
        """
        columns, is_complete = self.schema
        if path in columns:
            return False
        ancestor = next((prefix for prefix in reversed(list_path_prefixes(path)) if prefix in columns), None)
        if not ancestor:
            return is_complete or self._is_excluded_from_stars(path)
        ancestor_type = (columns[ancestor].type or "STRUCT").upper()
        if "STRUCT" in ancestor_type or "RECORD" in ancestor_type or ancestor_type.startswith(("JSON", "ARRAY")):
            return any(other_path.startswith(ancestor + ".") for other_path in columns)
        return True

    def _is_excluded_from_stars(self, path: str) -> bool:
        """Return whether the table's only unlisted columns come from stars, and all of those exclude `path`."""
        return bool(self.data_writers) and all(
            writer.replaces_output
            and writer.is_pass_through_complete
            and not any(map_to_source(pass_through, path) for pass_through in writer.pass_throughs)
            for writer in self.data_writers
        )

    def get_column_name(self, path: str) -> str:
        """Return the original spelling of the lowercase column `path`."""
        return self.columns[path].name if path in self.columns else path

    def format_label(self, path: str | None = None) -> str:
        """Return `label`, followed by the column name if `path` is a column."""
        return self.label if path is None or path == ROW_SET else f"{self.label}.{self.get_column_name(path)}"

    @property
    def group_name(self) -> str:
        """The BigQuery dataset, bucket or namespace that contains the node."""
        return self._name_parts[0]

    @property
    def short_name(self) -> str:
        """The node's name within `group_name`."""
        return self._name_parts[1]

    @cached_property
    def _name_parts(self) -> tuple[str, str]:
        is_bigquery = self.dataset.namespace == names.BIGQUERY_NAMESPACE
        if is_bigquery or (self.is_job and self.writers[0].job.target):
            project, dataset_id, table = names.split_table_name(self.dataset)
            if table and not (self.is_job and is_bigquery):
                return f"{project}.{dataset_id}", table
        return self.dataset.namespace, self.dataset.name
