"""Derive the flows of a script job from its SQL and from its child jobs, which show what was executed."""

import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import accumulate

from bq_lineage import names
from bq_lineage.analysis.catalog import Catalog
from bq_lineage.analysis.effects import (
    all_statements_succeeded,
    get_committed_statements,
    has_missing_children,
    iterate_statement_jobs,
)
from bq_lineage.analysis.jobs.indirect_inputs import add_indirect_inputs, filter_column_sources, iterate_column_sources
from bq_lineage.analysis.jobs.routines import (
    ROUTINE_INPUTS_ADDED,
    ROUTINE_INPUTS_UNKNOWN,
    find_routine_callers,
    make_column_verifier,
)
from bq_lineage.analysis.jobs.scope import JobScope
from bq_lineage.analysis.jobs.statistics import TemporaryTableTracker, get_listed_outputs
from bq_lineage.analysis.result import AnalysisResult, all_tables_resolved, build_script_result, merge_flows_by_output
from bq_lineage.flows import merge_flows
from bq_lineage.model import BigQueryJob, Dataset, Flow, UnresolvedItem
from bq_lineage.sql.context import ScriptLineage
from bq_lineage.sql.limits import MAX_SCRIPT_CHARACTERS

JobSqlAnalyzer = Callable[[BigQueryJob, JobScope], ScriptLineage]

_STATEMENT_SEPARATOR = "\n;"
_SOURCE_TABLE_KEYWORD_PATTERN = re.compile(r"\b(?:like|copy|clone)\b", re.IGNORECASE)
_CHILDREN_MISSING = UnresolvedItem("some of the script's child jobs are not in the input")
_SCRIPT_MISSING = UnresolvedItem("the script's own SQL is not in the input, so it may have other statements")
_CHILD_SQL_MISSING = UnresolvedItem("the SQL of some child jobs is missing, truncated or too long")
_VARIABLES_UNKNOWN = UnresolvedItem(
    "the script's variables are unknown, so unqualified columns need table schemas", level="column"
)


def analyze_script_job(
    job: BigQueryJob, scope: JobScope, analyze_sql: JobSqlAnalyzer, catalog: Catalog
) -> AnalysisResult:
    """Return the lineage of the script `job`.

    The script's SQL is sufficient if it has no branches, is fully resolved, calls no unknown routine, and every
    statement succeeded. Otherwise the child jobs determine the lineage.
    """
    script = analyze_sql(_add_tables_of_children(job, iterate_statement_jobs(job)), scope)
    all_succeeded = all_statements_succeeded(job)
    is_linear = not script.has_branches
    is_exact = is_linear and all_tables_resolved(script.unresolved) and not script.unknown_routines
    if all_succeeded and (not job.children or is_exact):
        result = build_script_result(script)._replace(planned_flows=script.flows)
        if is_exact or not script.flows or not all_tables_resolved(script.unresolved):
            return result
        item = ROUTINE_INPUTS_UNKNOWN if is_linear else _CHILDREN_MISSING
        return result._replace(unresolved=(*result.unresolved, item))

    statements = get_committed_statements(job)
    scope = scope._replace(variables=script.variables, staging_tables=script.staging_tables)
    executed, scope = _analyze_executed_statements(job, statements, script, scope, analyze_sql, catalog)
    executed_flows = add_indirect_inputs(executed.flows, script, statements, TemporaryTableTracker(scope))
    flows_by_output = {flow.output: flow for flow in executed_flows}
    unresolved = executed.unresolved if job.children else script.unresolved
    if is_incomplete := has_missing_children(job):
        unresolved = (*script.unresolved, _CHILDREN_MISSING)
    elif not job.sql and job.children and any(flows_by_output):
        unresolved = (*unresolved, _SCRIPT_MISSING)
    # INFORMATION_SCHEMA rows and audit logs have no child count, so their scripts may also have missing children.
    if all_succeeded and (is_incomplete or job.child_count is None):
        for planned_flow in script.flows:
            if not scope.staging_tables.isdisjoint((planned_flow.output, *planned_flow.inputs)):
                continue
            flow = flows_by_output.get(planned_flow.output)
            if flow is None:
                if is_incomplete or planned_flow.evidence == "sql":
                    flows_by_output[planned_flow.output] = planned_flow
            elif (is_incomplete or is_linear) and not set(planned_flow.inputs) <= set(flow.inputs):
                merged_flow = merge_flows([flow, planned_flow])
                flows_by_output[planned_flow.output] = replace(merged_flow, evidence="sql" if is_linear else "possible")
    flows = tuple(flows_by_output.values()) or ((script.result,) if script.result and not script.flows else ())
    statement_count = max(script.statement_count, executed.statement_count)
    return executed._replace(
        flows=flows, unresolved=unresolved, statement_count=statement_count, planned_flows=script.flows
    )


def _add_tables_of_children(job: BigQueryJob, children: Iterable[BigQueryJob]) -> BigQueryJob:
    """Return `job` with the tables that `children` list, because a script's own record lists none.

    Temporary tables whose CREATE statement is among `children` are excluded.
    """
    listed_tables: dict[Dataset, None] = {}
    created_tables: list[Dataset] = []
    for child in children:
        listed_tables.update(dict.fromkeys((*child.input_datasets, *child.referenced_views, *child.output_datasets)))
        if _get_complete_sql(child) and (child.statement_type or "").startswith("CREATE"):
            created_tables += child.output_datasets
    own_temporary_tables = set(filter(names.is_temporary_table, created_tables))
    input_datasets = tuple([table for table in listed_tables if table not in own_temporary_tables])
    # In a session, an unqualified name may be an earlier job's temporary table, which only the children would show.
    default_dataset = None if job.session_id and not job.children else job.default_dataset
    return job._replace(input_datasets=input_datasets, default_dataset=default_dataset)


def _get_complete_sql(job: BigQueryJob) -> str:
    """Return the SQL of `job`, or an empty string if it is missing or truncated."""
    return job.sql if job.sql and not job.sql_truncated else ""


def _analyze_executed_statements(
    job: BigQueryJob,
    statements: list[BigQueryJob],
    script: ScriptLineage,
    scope: JobScope,
    analyze_sql: JobSqlAnalyzer,
    catalog: Catalog,
) -> tuple[AnalysisResult, JobScope]:
    """Analyze the committed `statements` of `job` as one script, which has no branches and no dynamic SQL.

    Returns the result, and `scope` with the staging tables that the statements created and dropped.
    """
    write_jobs = [
        child for child in statements if child.statement_type != "SELECT" and not _is_ignorable_skipped_job(child)
    ]
    end_offsets = accumulate(len(_get_complete_sql(child)) + len(_STATEMENT_SEPARATOR) for child in write_jobs)
    sql_texts = [
        _get_complete_sql(child) if end_offset <= MAX_SCRIPT_CHARACTERS else ""
        for child, end_offset in zip(write_jobs, end_offsets, strict=True)
    ]
    # A statement that sets the default dataset has no child job, so the default is inferred from the listed tables.
    default_datasets = {child.default_dataset or job.default_dataset for child in write_jobs}
    has_fixed_default = len(default_datasets) == 1 and "@@dataset" not in (job.sql or "").lower()
    combined_job = job._replace(
        sql=_STATEMENT_SEPARATOR.join(filter(None, sql_texts)) or ";",
        sql_truncated=False,
        default_dataset=default_datasets.pop() if has_fixed_default else None,
    )
    executed_script = analyze_sql(_add_tables_of_children(combined_job, write_jobs), scope)
    scope = scope._replace(staging_tables=scope.staging_tables | executed_script.staging_tables)

    unresolved = [item._replace(line=None) for item in executed_script.unresolved]
    if not all(sql_texts):
        unresolved.append(_CHILD_SQL_MISSING)
    flows = list(_remove_skipped_writes(executed_script.flows, write_jobs))
    temporary_tables = executed_script.temporary_tables
    if not _get_complete_sql(job) or (script.unknown_routines and not all_tables_resolved(script.unresolved)):
        is_column = make_column_verifier(job, statements, flows, catalog)
        verified_flows = [filter_column_sources(flow, is_column) for flow in flows]
        if not all(map(is_column, (source for flow in flows for source in iterate_column_sources(flow)))):
            unresolved.append(_VARIABLES_UNKNOWN)
            flows = verified_flows
        temporary_tables = {key: contents._replace(relations=()) for key, contents in temporary_tables.items()}
    unresolved_indexes = _find_unresolved_indexes(sql_texts, executed_script)
    routine_names = script.unknown_routines | executed_script.unknown_routines
    caller_indexes = find_routine_callers(job, write_jobs, routine_names)
    if executed_script.unknown_routines and not caller_indexes:  # A routine with a known body calls them.
        caller_indexes = set(range(len(write_jobs)))
    statistics_flows = _build_statistics_flows(write_jobs, unresolved_indexes, caller_indexes, scope)
    merged_flows = merge_flows_by_output([*flows, *statistics_flows])
    if not unresolved_indexes and [flow.inputs for flow in merged_flows] != [flow.inputs for flow in flows]:
        unresolved.append(ROUTINE_INPUTS_ADDED)
    queries = [child for child in statements[:-1] if child.statement_type == "SELECT" and child.input_datasets]
    if flows and script.variables and find_routine_callers(job, queries, routine_names):
        unresolved.append(ROUTINE_INPUTS_UNKNOWN)  # The routine's result may reach a write through a variable.
    result = AnalysisResult(
        merged_flows,
        tuple(unresolved),
        executed_script.statement_count,
        temporary_tables=temporary_tables,
        variables=script.variables,
        calls_unknown_routine=bool(caller_indexes),
    )
    return result, scope


def _is_ignorable_skipped_job(child: BigQueryJob) -> bool:
    """Return whether `child` was skipped and can be ignored.

    A skipped CREATE TABLE with only a column list is kept, because it gives later statements the table's schema.
    """
    return child.skipped and (
        child.statement_type != "CREATE_TABLE"
        or _SOURCE_TABLE_KEYWORD_PATTERN.search(_get_complete_sql(child)) is not None
    )


def _remove_skipped_writes(flows: tuple[Flow, ...], write_jobs: list[BigQueryJob]) -> Iterator[Flow]:
    """Yield `flows` with the evidence `job`, omitting what only a skipped CREATE contributed."""
    existing_tables = {table for child in write_jobs if child.skipped for table in child.output_datasets}
    changed_tables = {table for child in write_jobs if not child.skipped for table in child.output_datasets}
    for flow in flows:
        if flow.output not in existing_tables:
            yield replace(flow, evidence="job")
        elif flow.output in changed_tables:
            change = None if flow.lifecycle_change == "CREATE" else flow.lifecycle_change
            yield replace(flow, evidence="job", lifecycle_change=change)


def _find_unresolved_indexes(sql_texts: list[str], script: ScriptLineage) -> set[int]:
    """Return the indexes of the `sql_texts` that are empty or have an unresolved statement in `script`."""
    start_lines = list(accumulate((sql.count("\n") + 1 if sql else 0 for sql in sql_texts), initial=1))
    unresolved_lines = [item.line for item in script.unresolved if item.level == "statement" and item.line]
    empty_indexes = {index for index, sql in enumerate(sql_texts) if not sql}
    return {bisect_right(start_lines, line) - 1 for line in unresolved_lines} | empty_indexes


def _build_statistics_flows(
    write_jobs: list[BigQueryJob], unresolved_indexes: set[int], caller_indexes: set[int], scope: JobScope
) -> Iterator[Flow]:
    """Yield flows from job statistics for some `write_jobs`, and for the readers of their temporary tables.

    Those jobs are the ones that are unresolved, and the ones at `caller_indexes`, which call an unknown routine.
    """
    if not (incomplete_indexes := unresolved_indexes | caller_indexes):
        return
    tracker = TemporaryTableTracker(scope)
    unresolved_tables: set[Dataset] = set()  # temporary tables whose sources SQL analysis does not know
    for index, child in enumerate(write_jobs):
        inputs = tracker.add_job(child, calls_unknown_routine=index in caller_indexes)
        if index not in incomplete_indexes:
            temporary_inputs = unresolved_tables.intersection(child.input_datasets).difference(child.output_datasets)
            inputs = {table for temporary in temporary_inputs for table in tracker.upstream_tables[temporary]}
        if not child.skipped and (inputs or index in unresolved_indexes):
            unresolved_tables.update(filter(scope.is_temporary, child.output_datasets))
            for output in get_listed_outputs(child, scope):
                yield Flow(output, tuple(sorted(inputs)), "job", lifecycle_change=child.lifecycle_change)
