"""Derive the lineage of load, copy and extract jobs."""

from dataclasses import replace
from functools import reduce

from bq_lineage.analysis.catalog import Catalog
from bq_lineage.analysis.jobs.scope import JobScope
from bq_lineage.analysis.jobs.statistics import TemporaryTableTracker
from bq_lineage.analysis.result import AnalysisResult
from bq_lineage.flows import build_copy_columns, merge_flows
from bq_lineage.model import BigQueryJob, ColumnSource, Dataset, DatasetKind, Flow, PassThrough, Schema, UnresolvedItem
from bq_lineage.sql.context import TableContents

_LISTS_TRUNCATED = UnresolvedItem("the job's record lacks some or all of its files or source tables")


def analyze_transfer_job(job: BigQueryJob, scope: JobScope, catalog: Catalog) -> AnalysisResult:
    """Return the lineage of the load, copy or extract `job`."""
    persistent_sources = [source for source in job.input_datasets if not scope.is_temporary(source)]
    inputs = tuple(sorted(TemporaryTableTracker(scope).add_job(job).union(persistent_sources)))
    kind: DatasetKind = "file" if job.type == "EXTRACT" else "snapshot" if job.statement_type == "SNAPSHOT" else "table"
    column_flows = [
        _build_copy_flow(source, catalog.get_schema(source))
        for source in (persistent_sources if job.type == "COPY" else ())
    ]
    for source in job.input_datasets:
        contents = scope.temporary_tables.get(source)
        if contents and contents.relations:
            script = catalog.analyze_sql("SELECT * FROM source", temporary_tables={"source": contents})
            column_flows += [replace(script.result, evidence="job")] if script.result else []
    table_flows = [
        Flow(output, inputs, "job", schema=job.schema, kind=kind, lifecycle_change=job.lifecycle_change)
        for output in job.output_datasets
        if not scope.is_temporary(output)
    ]
    flows = tuple(merge_flows([flow, *column_flows]) for flow in table_flows)
    unresolved = (_LISTS_TRUNCATED,) if job.lists_truncated else ()
    return AnalysisResult(flows if job.output_datasets else (Flow(None, inputs, "job"),), unresolved, 1)


def _build_copy_flow(source: Dataset, schema: Schema | None) -> Flow:
    """Return the column lineage of a copy of `source`. The columns that `schema` lacks are passed through."""
    columns = build_copy_columns(source, schema) if schema else ()
    pass_throughs = () if schema and schema.is_complete else (PassThrough(ColumnSource(source, "")),)
    return Flow(None, columns=columns, schema=schema, pass_throughs=pass_throughs)


def get_transferred_contents(job: BigQueryJob, scope: JobScope, catalog: Catalog) -> TableContents:
    """Return the rows that the load or copy `job` adds to its destination."""
    if job.type != "COPY":
        return TableContents(frozenset(job.input_datasets), (job.schema,) if job.schema else ())

    def read_source(source: Dataset) -> TableContents:
        if source in scope.temporary_tables:
            return scope.temporary_tables[source]
        script = catalog.analyze_sql("CREATE TEMP TABLE target AS SELECT * FROM source", tables={"source": (source,)})
        return script.temporary_tables["target"]

    return reduce(TableContents.append_rows, map(read_source, job.input_datasets), TableContents())
