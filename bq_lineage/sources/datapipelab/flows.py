"""Trace lineage through the nodes of a datapipelab pipeline, between persistent tables and files."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset, Flow, Schema, UnresolvedItem
from bq_lineage.sources.datapipelab.config import PipelineNode
from bq_lineage.sql.context import ScriptContext, StoredRoutine
from bq_lineage.sql.script import analyze_script
from bq_lineage.sql.spark import RowSources, SparkSqlSession, merge_row_sources

_PLACEHOLDER_PATTERN = re.compile(r"\{\{\{([A-Za-z_]\w*)\}\}\}|\$?\{([A-Za-z_]\w*)\}")
_ENCODED_PLACEHOLDER_PATTERN = re.compile(r"unfilled_(\w+?)_unfilled")
_TABLE_NAME_PATTERN = re.compile(r"(?:([^\s`]+)[.:])?(\w+)\.([^.`]+)")
_QUERY_START_PATTERN = re.compile(r"\s*(?:select|with)\s", re.IGNORECASE)


class NodeLineage(NamedTuple):
    """A node's writes, or its reads if it writes nothing. There is always at least one flow, which may be empty."""

    flows: tuple[Flow, ...] = (Flow(None),)
    unresolved: tuple[UnresolvedItem, ...] = ()


class _FrameLineage(NamedTuple):
    """The lineage of the DataFrame that a node returns. Unless `is_complete`, it also has unknown sources."""

    flow: Flow = Flow(None)
    is_complete: bool = False

    @classmethod
    def from_row_sources(cls, sources: RowSources) -> "_FrameLineage":
        return cls(sources.apply_to_flow(Flow(None)), sources.is_complete)

    def to_row_sources(self) -> RowSources:
        return RowSources(frozenset(self.flow.inputs), self.is_complete, self.flow.evidence == "declared")


class _NodeResult(NamedTuple):
    """The lineage of a node, before the names that contain placeholders are removed."""

    frame: _FrameLineage = _FrameLineage()
    write_flows: tuple[Flow, ...] = ()
    unresolved: tuple[UnresolvedItem, ...] = ()


class PipelineAnalyzer:
    """Analyzes nodes in execution order, keeping the DataFrames, views and schemas that earlier nodes created."""

    def __init__(self, project: str | None, schemas: Mapping[Dataset, Schema] | None = None) -> None:
        self._project = project
        self._schemas: dict[Dataset, Schema | None] = dict(schemas or {})
        self._routines: dict[str, StoredRoutine | None] = {}
        self._spark = SparkSqlSession()
        self._frames: dict[str, _FrameLineage] = {}
        self._custom_node_names: set[str] = set()

    def get_node_project(self, node: PipelineNode) -> str | None:
        """Return the project in which the BigQuery jobs of `node` run."""
        project = self._get_default_project(node)
        return self._project if _ENCODED_PLACEHOLDER_PATTERN.search(project or "") else project

    def _get_default_project(self, node: PipelineNode) -> str | None:
        return _encode_placeholders(node.options.project_name or node.options.parent_project or "") or self._project

    def analyze_node(self, node: PipelineNode) -> NodeLineage:
        """Return the lineage of `node`, and record its DataFrame for later nodes."""
        result = self._analyze_sink(node) if node.role == "sink" else self._analyze_source_or_processor(node)
        unresolved = list(result.unresolved)
        write_flows = [_remove_placeholder_names(flow, unresolved) for flow in result.write_flows]
        read_flow = _remove_placeholder_names(result.frame.flow, unresolved)
        if node.role != "sink":
            frame = _FrameLineage(read_flow, result.frame.is_complete and read_flow.inputs == result.frame.flow.inputs)
            self._frames[node.name] = frame
            if node.kind != "effect" and (node.kind != "bigquery_api" or node.options.return_as_spark_df):
                self._spark.views[node.name.lower()] = frame.to_row_sources()
        if node.kind in ("custom", None):
            self._custom_node_names.add(node.name)
        flows = tuple(flow for flow in write_flows if flow.output) or (read_flow,)
        return NodeLineage(flows, tuple(dict.fromkeys(unresolved)))

    def _analyze_source_or_processor(self, node: PipelineNode) -> _NodeResult:
        options = node.options
        if node.kind in ("custom", "effect", None):
            return _NodeResult()
        if node.kind == "spark_sql" and options.query:
            return self._analyze_spark_sql(node, _encode_placeholders(options.query))
        if node.kind in ("bigquery_api", "bigquery_spark") and options.query:
            return self._analyze_bigquery_sql(node, _encode_placeholders(options.query))
        if node.kind == "spark_api" and _uses_bigquery_connector(node):
            # datapipelab never passes this node's `query` option to the connector, which accepts a query as `table`.
            table_or_query = _encode_placeholders(options.table or options.path or "")
            if _QUERY_START_PATTERN.match(table_or_query):
                return self._analyze_bigquery_sql(node, table_or_query)
            if table := self._parse_bigquery_table(node, table_or_query):
                result = self._analyze_bigquery_sql(node, f"SELECT * FROM `{table.name}`")
                unresolved = tuple(item for item in result.unresolved if item.level == "statement")
                return result._replace(unresolved=unresolved)
        elif node.kind in ("files", "spark_api") and options.path:
            source = names.make_file_dataset(_encode_placeholders(options.path))
            return _NodeResult(_FrameLineage(Flow(None, (source,)), is_complete=True))
        return _NodeResult(unresolved=(UnresolvedItem("the node's options do not identify its input"),))

    def _analyze_spark_sql(self, node: PipelineNode, sql: str) -> _NodeResult:
        # A custom parent can register views with any name, which must not be mistaken for tables.
        has_custom_parent = not self._custom_node_names.isdisjoint(node.options.parents)
        lineage = self._spark.analyze_sql(sql, has_unknown_views=has_custom_parent)
        sources = lineage.result
        if not lineage.is_result_known:
            parent_frames = (self._frames.get(name, _FrameLineage()) for name in node.options.parents)
            parent_sources = merge_row_sources(frame.to_row_sources() for frame in parent_frames)
            sources = RowSources(parent_sources.inputs, is_complete=False, declared=True)
        return _NodeResult(_FrameLineage.from_row_sources(sources), lineage.flows, lineage.unresolved)

    def _analyze_bigquery_sql(self, node: PipelineNode, sql: str) -> _NodeResult:
        context = ScriptContext(
            project=self._get_default_project(node), get_schema=self._schemas.get, get_routine=self._routines.get
        )
        script = analyze_script(sql, context)
        self._schemas.update(script.schemas)
        self._routines.update(script.routines)
        is_complete = all(item.level == "column" for item in script.unresolved)
        return _NodeResult(_FrameLineage(script.result or Flow(None), is_complete), script.flows, script.unresolved)

    def _parse_bigquery_table(self, node: PipelineNode, table_name: str) -> Dataset | None:
        match = _TABLE_NAME_PATTERN.fullmatch(table_name.strip().strip("`"))
        project = match and (match[1] or self._get_default_project(node))
        return names.make_table_dataset(project, match[2], match[3]) if match and project else None

    def _analyze_sink(self, node: PipelineNode) -> _NodeResult:
        options = node.options
        if node.kind in ("custom", "effect", None):
            return _NodeResult()
        # datapipelab writes only the first parent, however many are listed.
        frame = self._frames.get(options.parents[0], _FrameLineage()) if options.parents else _FrameLineage()
        flow = frame.flow
        output = None
        if node.kind == "table" and options.table:
            name = _encode_placeholders(f"{options.database}.{options.table}" if options.database else options.table)
            output = self._spark.resolve_table(*name.replace("`", "").split("."))
            # `insertInto` matches columns by position, so their names in the table are unknown.
            flow = Flow(None, flow.inputs, flow.evidence)
        elif node.kind == "files" and options.path:
            output = names.make_file_dataset(_encode_placeholders(options.path))
            flow = replace(flow, kind="file")
        elif node.kind == "spark_api" and _uses_bigquery_connector(node):
            output = self._parse_bigquery_table(node, _encode_placeholders(options.table or ""))
        if output is None:
            return _NodeResult(frame, unresolved=(UnresolvedItem("the node's options do not identify its output"),))
        if options.overwrite is True or (options.mode or "").lower() == "overwrite":
            flow = replace(flow, output=output, lifecycle_change="OVERWRITE")
        else:  # Appended rows need not have all of the table's columns.
            flow = replace(flow, output=output, lifecycle_change=None, schema=None)
        unresolved = () if frame.is_complete else (UnresolvedItem("the sources of the parent node are not all known"),)
        return _NodeResult(frame, (flow,), unresolved)


def _uses_bigquery_connector(node: PipelineNode) -> bool:
    return "bigquery" in (node.options.format or "").lower()


def _encode_placeholders(text: str) -> str:
    """Replace each placeholder in `text` with a valid identifier, so that only the edges that use it are lost."""
    return _PLACEHOLDER_PATTERN.sub(lambda match: f"unfilled_{match[1] or match[2]}_unfilled", text)


def _remove_placeholder_names(flow: Flow, unresolved: list[UnresolvedItem]) -> Flow:
    """Return `flow` without the names that contain a placeholder, and append an item to `unresolved` for each."""

    def check_resolved(value: object) -> bool:
        """Return whether `value` has no placeholder. If it has one, append an item to `unresolved`."""
        match = _ENCODED_PLACEHOLDER_PATTERN.search(str(value))
        if match:
            message = f"a name contains {{{match[1]}}}, a parameter that is missing or named like a secret"
            unresolved.append(UnresolvedItem(message))
        return match is None

    output = flow.output if check_resolved(flow.output) else None
    flow = replace(flow, output=output, inputs=tuple(filter(check_resolved, flow.inputs)))
    if _ENCODED_PLACEHOLDER_PATTERN.search(flow.description or ""):
        flow = replace(flow, description=None)
    if check_resolved((flow.columns, flow.row_sources, flow.schema, flow.renamed_from, flow.pass_throughs)):
        return flow
    return replace(flow, columns=(), row_sources=(), schema=None, renamed_from=None, pass_throughs=())
