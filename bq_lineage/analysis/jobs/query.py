"""Analyze the SQL of one job, and reconcile it with the tables that the job's record lists."""

from dataclasses import replace
from functools import lru_cache

from bq_lineage import names
from bq_lineage.analysis.catalog import Catalog
from bq_lineage.analysis.jobs.listed_names import ListedNames
from bq_lineage.analysis.jobs.routines import ROUTINE_INPUTS_ADDED, add_routine_inputs
from bq_lineage.analysis.jobs.scope import JobScope, get_session_table_name
from bq_lineage.analysis.jobs.statistics import TemporaryTableTracker, filter_persistent_tables, get_listed_outputs
from bq_lineage.analysis.result import AnalysisResult, all_tables_resolved, build_script_result, merge_flows_by_output
from bq_lineage.model import BigQueryJob, Dataset, Flow, UnresolvedItem
from bq_lineage.sql.context import ScriptLineage

_MAX_DEFAULT_DATASET_CANDIDATES = 8

RESULT_TABLE = names.make_table_dataset("result", "_SESSION", "query result")
"""Replaces a query's temporary destination during analysis, because the real name differs in each run."""


def analyze_job_sql(job: BigQueryJob, scope: JobScope, catalog: Catalog) -> ScriptLineage:
    """Analyze the complete GoogleSQL statements of `job`."""
    if not job.sql or job.legacy_sql:
        message = "legacy SQL is not analyzed" if job.sql else "the job's record contains no SQL"
        return ScriptLineage(unresolved=(UnresolvedItem(message),), statement_count=1)
    if not job.sql_truncated:
        return _analyze_with_inferred_defaults(job, job.sql, scope, catalog)
    # A truncated statement can still parse, and would then name the wrong table.
    complete_sql = job.sql.rpartition(";")[0] if job.statement_type == "SCRIPT" else ""
    script = _analyze_with_inferred_defaults(job, complete_sql, scope, catalog)
    line = complete_sql.count("\n") + 1
    truncation = UnresolvedItem("the SQL is truncated in the job's record", line, script.statement_count)
    return replace(script, unresolved=(*script.unresolved, truncation), statement_count=script.statement_count + 1)


@lru_cache(maxsize=2**12)
def split_temporary_tables(tables: tuple[Dataset, ...]) -> tuple[tuple[Dataset, ...], frozenset[str]]:
    """Split `tables` into the persistent tables and the unqualified names that SQL uses for the temporary ones.

    Those names shadow the tables of the default dataset.
    """
    return filter_persistent_tables(tables), frozenset(filter(None, map(get_session_table_name, tables)))


def _analyze_with_inferred_defaults(job: BigQueryJob, sql: str, scope: JobScope, catalog: Catalog) -> ScriptLineage:
    """Analyze `sql`, inferring the default dataset, which most record formats omit.

    A default dataset is inferred only if all candidates that match the tables listed by `job` give the same result.
    """
    outputs = filter_persistent_tables(job.output_datasets)
    destinations = (table for table in job.output_datasets if table == RESULT_TABLE or not scope.is_temporary(table))
    destination = next(destinations, None) if job.statement_type in (None, "SELECT") else None
    _, temporary_names = split_temporary_tables(job.input_datasets + job.output_datasets)
    session_tables = {name: (names.make_table_dataset(job.project, "_SESSION", name),) for name in temporary_names}
    listed_datasets = filter_persistent_tables((*job.input_datasets, *job.referenced_views, *outputs))
    listed_tables = {table for table in listed_datasets if table.namespace == names.BIGQUERY_NAMESPACE}
    listed_names = ListedNames(listed_tables, [job.project])

    def analyze(default_dataset: tuple[str, str] | None, project: str | None = job.project) -> ScriptLineage:
        return catalog.analyze_sql(
            sql,
            project=default_dataset[0] if default_dataset else project,
            dataset=default_dataset,
            destination=destination,
            tables=dict(job.external_tables) | session_tables,
            variables=scope.variables,
            temporary_tables=scope.get_tables_by_key(sql),
            is_staging_table=scope.is_staging,
            correct_table_name=listed_names.correct_name,
            max_routine_time=scope.max_routine_time,
        )

    script = analyze(job.default_dataset)
    two_part_names = {names.get_short_name(table).lower() for table in listed_tables}
    # The tables that earlier jobs read are not in the record of this job.
    earlier_tables = set(scope.temporary_tables).union(*(table.inputs for table in scope.temporary_tables.values()))

    def find_unlisted_tables(candidate: ScriptLineage) -> set[Dataset]:
        return _get_script_tables(candidate) - listed_tables - earlier_tables

    def has_wrong_project(candidate: ScriptLineage) -> bool:
        return any(names.get_short_name(table).lower() in two_part_names for table in find_unlisted_tables(candidate))

    if job.default_dataset or (all_tables_resolved(script.unresolved) and not has_wrong_project(script)):
        return script
    default_datasets = sorted({names.split_table_name(table)[:2] for table in listed_tables})
    candidates = map(analyze, default_datasets if len(default_datasets) <= _MAX_DEFAULT_DATASET_CANDIDATES else ())
    matches = [
        candidate
        for candidate in candidates
        if all_tables_resolved(candidate.unresolved)
        and find_unlisted_tables(candidate) <= _get_script_tables(script)
        and not has_wrong_project(candidate)
    ]
    if matches and all(match == matches[0] for match in matches):
        return matches[0]
    if has_wrong_project(script):
        # The job's own project does not match either, so names without a project are resolved from the statistics.
        script_without_project = analyze(None, None)
        if not has_wrong_project(script_without_project):
            return script_without_project
    return script


def _get_script_tables(script: ScriptLineage) -> set[Dataset]:
    flows = (*script.flows, script.result)
    tables = {table for flow in flows if flow for table in (flow.output, *flow.inputs) if table}
    for key, contents in script.temporary_tables.items():
        tables.update(contents.inputs)
        if "." in key and not names.is_temporary_table(staging_table := Dataset(names.BIGQUERY_NAMESPACE, key)):
            tables.add(staging_table)
    return tables


def build_statement_result(job: BigQueryJob, script: ScriptLineage, scope: JobScope) -> AnalysisResult:
    """Return the lineage of the single-statement `job`, adding its statistics where `script` is incomplete."""
    result = build_script_result(script)
    change = job.lifecycle_change
    is_resolved = all_tables_resolved(script.unresolved)
    if is_resolved:
        flows = tuple(
            replace(flow, lifecycle_change=change) if change and flow.output and not flow.lifecycle_change else flow
            for flow in result.flows
        )
        result = result._replace(flows=flows)
        if not script.unknown_routines:
            return result
    inputs = TemporaryTableTracker(scope).add_job(job, calls_unknown_routine=bool(script.unknown_routines))
    if is_resolved:
        flows = tuple(add_routine_inputs(flow, inputs) for flow in result.flows)
        if flows == result.flows:
            return result
        return result._replace(
            flows=flows, unresolved=(*result.unresolved, ROUTINE_INPUTS_ADDED), planned_flows=result.flows
        )
    outputs: list[Dataset | None] = [flow.output for flow in script.flows] or [*get_listed_outputs(job, scope)]
    if not outputs and job.statement_type in (None, "SELECT") and inputs:
        outputs = [None]
    job_flows = [Flow(output, tuple(sorted(inputs)), "job", lifecycle_change=change) for output in outputs]
    return result._replace(flows=merge_flows_by_output([*result.flows, *job_flows]))
