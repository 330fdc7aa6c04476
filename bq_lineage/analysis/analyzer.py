"""Add flows to each run, using the best evidence available for it."""

from collections import ChainMap
from collections.abc import Iterable, Sequence, Set
from dataclasses import replace
from typing import Any

from bq_lineage.analysis.catalog import Catalog, CatalogEntries, CatalogKey, find_missing_keys
from bq_lineage.analysis.dataform.action import (
    ActionInput,
    AnalyzedAction,
    analyze_action,
    build_action_input,
    remove_assertion_output,
)
from bq_lineage.analysis.dataform.graph import analyze_actions, collect_action_evidence
from bq_lineage.analysis.effects import all_statements_succeeded
from bq_lineage.analysis.jobs.analyzer import JobAnalyzer
from bq_lineage.analysis.result import AnalysisResult, all_tables_resolved, build_script_result, merge_flows_by_output
from bq_lineage.analysis.schema_loader import RoutineFetcher, SchemaFetcher, SchemaLoader, SchemasByTable
from bq_lineage.analysis.shared_evidence import (
    MAX_EVIDENCE_PASSES,
    collect_evidence,
    expand_run_stars,
    find_proven_columns,
)
from bq_lineage.model import DataformGraph, Dataset, Flow, Run
from bq_lineage.sql.column_evidence import ColumnEvidence
from bq_lineage.sql.context import TableContents
from bq_lineage.temporary_tables.patterns import DEFAULT_MATCHER, TemporaryTableMatcher


class RunAnalyzer:
    """Analyzes runs, and caches schemas and job results between calls.

    Args:
        schemas: The schemas of source tables.
        fetch_schemas: Fetches the schemas of other tables.
        worker_count: The maximum number of extra processes for a large graph. They are spawned, which imports
            `__main__` again.
        fetch_routines: Fetches the definitions of the stored routines that jobs and scripts call.
        matcher: Selects the staging tables.
    """

    def __init__(
        self,
        schemas: SchemasByTable,
        fetch_schemas: SchemaFetcher | None = None,
        worker_count: int = 0,
        *,
        fetch_routines: RoutineFetcher | None = None,
        matcher: TemporaryTableMatcher = DEFAULT_MATCHER,
    ) -> None:
        self._loader = SchemaLoader(schemas, fetch_schemas, fetch_routines)
        self._matcher = matcher
        self._worker_count = worker_count
        self._job_analyzer = self._create_job_analyzer(self._loader.schemas)
        self._action_results: dict[Dataset, AnalyzedAction] = {}

    def _create_job_analyzer(self, entries: dict[Any, Any]) -> JobAnalyzer:
        return JobAnalyzer(Catalog(entries, self._loader.routines), self._matcher)

    def analyze_graph(
        self,
        graph: DataformGraph,
        runs: Sequence[Run],
        earlier_runs: Sequence[Run] = (),
        pending_tables: Set[Dataset] = frozenset(),
    ) -> list[Run]:
        """Return `runs`, which belong to the actions and invocations of `graph`, with their flows.

        For an invocation in progress, `earlier_runs` are the runs of earlier calls, and `pending_tables` are the tables
        that it may still rebuild, whose schemas are therefore not fetched yet.
        """
        self._loader.deferred_tables = pending_tables
        results_by_target, entries = analyze_actions(
            graph, [*earlier_runs, *runs], self._loader, self._worker_count, self._action_results
        )
        self._action_results = results_by_target
        evidence = collect_action_evidence(results_by_target)
        results_by_input: dict[ActionInput, AnalyzedAction] = {}

        def analyze_run(run: Run, job_analyzer: JobAnalyzer) -> Run:
            if run.action is None:
                return run
            result = results_by_target[run.action.target]
            action_input = build_action_input(run, result.input.project, result.input.declared_inputs)
            # Job history has many runs of one action, including runs of its other query and of older code.
            if action_input != result.input:
                result = results_by_input.get(action_input) or analyze_action(action_input, entries)
                results_by_input[action_input] = result
            run = expand_run_stars(_select_action_result(run, result, job_analyzer).apply_to_run(run), evidence)
            return _add_input_schemas(run, result.lookups, entries)

        # More schemas may be needed here, because dynamic SQL reads tables that only its jobs name.
        def analyze_runs(new_schemas: SchemasByTable) -> tuple[list[Run], set[CatalogKey]]:
            entries.update(new_schemas.items())
            job_analyzer = self._create_job_analyzer(entries)
            analyzed_runs = [analyze_run(run, job_analyzer) for run in runs]
            return analyzed_runs, find_missing_keys(job_analyzer.catalog.lookups)

        return self._loader.run_analysis(analyze_runs)

    def analyze_jobs(self, runs: Sequence[Run]) -> list[Run]:
        """Return `runs`, each of which is one job, with their flows. Missing schemas are fetched for all at once."""

        def analyze_runs(new_schemas: SchemasByTable) -> tuple[list[AnalysisResult], set[CatalogKey]]:
            has_new_routines = len(self._loader.routines) > len(self._job_analyzer.catalog.fetched_routines)
            if new_schemas or has_new_routines:  # The cached results were computed without them.
                self._job_analyzer = self._create_job_analyzer(self._loader.schemas)
            lookups = self._job_analyzer.catalog.lookups
            lookups.clear()
            results = [self._job_analyzer.analyze_job(run.jobs[0]) for run in runs]
            return results, find_missing_keys(lookups)

        results = self._loader.run_analysis(analyze_runs)
        runs = [result.apply_to_run(run) for result, run in zip(results, runs, strict=True)]
        return [_add_input_schemas(run, self._loader.schemas) for run in runs]

    def analyze_scripts(self, runs: Sequence[Run], dataset: tuple[str, str] | None = None) -> list[Run]:
        """Return `runs` with the flows of their SQL statements. `dataset` is the default project and dataset.

        Each run is analyzed with the tables and routines that the earlier runs created, and with the columns that any
        run proves. A staging table is passed through if one statement writes it and a later one reads it.
        """

        def analyze_with_evidence(staging_tables: Set[Dataset]) -> tuple[list[Run], set[CatalogKey]]:
            proven_columns: CatalogEntries = {}
            for _ in range(1 + MAX_EVIDENCE_PASSES):
                catalog = Catalog(ChainMap[Any, Any](self._loader.schemas, proven_columns), self._loader.routines)
                analyzed_runs, evidence = analyze_in_order(catalog, staging_tables)
                new_columns = find_proven_columns(evidence, [catalog.lookups]) if len(runs) > 1 else None
                if not new_columns:
                    break
                proven_columns.update(new_columns)
            return [expand_run_stars(run, evidence) for run in analyzed_runs], find_missing_keys(catalog.lookups)

        def analyze_in_order(catalog: Catalog, staging_tables: Set[Dataset]) -> tuple[list[Run], ColumnEvidence]:
            results = []
            proven_paths = []
            staging_contents: dict[str, TableContents] = {}
            analyzed_runs = []
            for run in runs:
                script = catalog.analyze_sql(
                    "\n;".join(run.statements),
                    project=dataset[0] if dataset else run.project,
                    dataset=dataset,
                    temporary_tables=staging_contents,
                    is_staging_table=staging_tables.__contains__,
                )
                catalog.apply_updates(script)
                staging_contents = {
                    table.name: contents
                    for table in staging_tables
                    if (contents := script.temporary_tables.get(table.name))
                }
                results.append(build_script_result(script))
                proven_paths.append(script.proven_paths)
                analyzed_run = results[-1].apply_to_run(run)
                analyzed_runs.append(_add_input_schemas(analyzed_run, catalog.updates, self._loader.schemas))
            return analyzed_runs, collect_evidence(results, proven_paths)

        def analyze_runs(_new_schemas: SchemasByTable) -> tuple[list[Run], set[CatalogKey]]:
            analyzed_runs, missing_keys = analyze_with_evidence(frozenset())
            staging_tables = _find_passed_staging_tables(analyzed_runs, self._matcher)
            return analyze_with_evidence(staging_tables) if staging_tables else (analyzed_runs, missing_keys)

        return self._loader.run_analysis(analyze_runs)


def _find_passed_staging_tables(runs: Sequence[Run], matcher: TemporaryTableMatcher) -> set[Dataset]:
    """Return the staging tables that `runs` write and then read. Hiding any other would lose an edge."""
    written_tables: set[Dataset | None] = set()
    passed_tables: set[Dataset] = set()
    kept_tables: set[Dataset] = set()
    for run in runs:
        written_tables.update(flow.output for flow in run.flows if flow.lifecycle_change != "DROP" or flow.inputs)
        for flow in run.flows:
            for table in filter(matcher.is_staging, flow.inputs):
                if flow.output not in (None, table):
                    (passed_tables if table in written_tables else kept_tables).add(table)
    return passed_tables - kept_tables


def _add_input_schemas(run: Run, *catalogs: dict[Any, Any]) -> Run:
    """Return `run` with the schema of each input, from the first of `catalogs` that has an entry for it.

    For a table that `run` also writes, the schema after the write is used, so that an event has one schema per table.
    """
    if len(run.flows) < 2 and not any(catalogs):
        return run
    written_schemas = {flow.output: flow.schema for flow in run.flows if flow.schema or flow.lifecycle_change}
    schemas = ChainMap(written_schemas, *catalogs)
    input_schemas = {table: schema for flow in run.flows for table in flow.inputs if (schema := schemas.get(table))}
    return run.replace(input_schemas=input_schemas) if input_schemas else run


def _select_action_result(run: Run, action_result: AnalyzedAction, job_analyzer: JobAnalyzer) -> AnalysisResult:
    """Return the result from the action's code, unless it is inexact and the jobs of `run` give a better one."""
    assert run.action is not None
    code_result = action_result.analysis
    is_exact = action_result.is_exact and all(map(all_statements_succeeded, run.jobs))
    if run.status != "COMPLETE":
        return _mark_committed_flows(code_result, map(job_analyzer.analyze_job, run.jobs))
    if is_exact or not run.jobs or len(run.jobs) < len(run.job_ids):
        return code_result

    job_results = [job_analyzer.analyze_job(job) for job in run.jobs]
    flows = merge_flows_by_output(flow for result in job_results for flow in result.flows)
    flows = remove_assertion_output(flows, run.action)
    unresolved = tuple(item._replace(line=None) for result in job_results for item in result.unresolved)
    target = run.action.target
    lacks_target = run.action.type not in ("operation", "assertion") and all(flow.output != target for flow in flows)
    is_improvement = all_tables_resolved(unresolved) or (flows and not all_tables_resolved(code_result.unresolved))
    if lacks_target or not is_improvement or any(flow.evidence == "possible" for flow in flows):
        return code_result

    code_flows = {flow.output: flow for flow in code_result.flows}
    flows = tuple(replace(flow, schema=flow.schema or code_flows.get(flow.output, flow).schema) for flow in flows)
    statement_count = sum(result.statement_count for result in job_results)
    return AnalysisResult(flows, unresolved, statement_count, code_result.flows, other_reads=code_result.other_reads)


def _mark_committed_flows(code_result: AnalysisResult, job_results: Iterable[AnalysisResult]) -> AnalysisResult:
    """Give the evidence `job` to those flows of a failed action that its `job_results` show as committed."""
    job_flows = merge_flows_by_output(flow for result in job_results for flow in result.flows)
    committed_flows: dict[tuple[Dataset | None, tuple[Dataset, ...]], Flow] = {
        (flow.output, flow.inputs): flow for flow in job_flows if flow.output and flow.evidence != "possible"
    }
    flows = tuple(
        replace(flow, evidence="job", columns=committed_flow.columns)
        if (committed_flow := committed_flows.get((flow.output, flow.inputs)))
        else flow
        for flow in code_result.flows
    )
    return code_result._replace(flows=flows)
