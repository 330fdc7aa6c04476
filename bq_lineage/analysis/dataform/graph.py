"""Analyze a Dataform graph's actions in dependency order, propagating schemas and routines downstream."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from bq_lineage.analysis.catalog import CatalogEntries, find_missing_tables, is_cache_valid
from bq_lineage.analysis.dataform.action import ActionInput, AnalyzedAction, analyze_action, build_action_input
from bq_lineage.analysis.schema_loader import SchemaLoader, SchemasByTable
from bq_lineage.analysis.shared_evidence import MAX_EVIDENCE_PASSES, collect_evidence, find_proven_columns
from bq_lineage.model import DataformGraph, Dataset, Run, Schema
from bq_lineage.sql.column_evidence import ColumnEvidence


def analyze_actions(
    graph: DataformGraph,
    runs: Sequence[Run],
    loader: SchemaLoader,
    worker_count: int,
    previous_results: Mapping[Dataset, AnalyzedAction],
) -> tuple[dict[Dataset, AnalyzedAction], CatalogEntries]:
    """Return each action's result by target, and the schemas and routines that exist after all actions have run.

    Actions that are not in `runs` are analyzed too, because the others may read their tables. Each of
    `previous_results` is reused while its action and the schemas that it looked up are unchanged.
    """
    inputs = _build_action_inputs(graph, runs)
    dependencies = {
        target: [dependency for dependency in action_input.action.dependencies if dependency in inputs]
        for target, action_input in inputs.items()
    }
    initial_entries: CatalogEntries = dict(loader.schemas.items())
    order = _sort_topologically(dependencies)
    results = {target: result for target, result in previous_results.items() if result.input == inputs.get(target)}
    if worker_count and not results:
        from bq_lineage.analysis.dataform.parallel import analyze_in_parallel

        results = analyze_in_parallel({target: inputs[target] for target in order}, initial_entries, worker_count)
    entries = _update_results(order, inputs, initial_entries, results)

    # Only the analysis shows what each action reads, and so which other actions must precede it.
    undeclared_dependencies = _find_undeclared_dependencies(order, results)
    if undeclared_dependencies:
        for target, dependency in undeclared_dependencies:
            dependencies[target].append(dependency)
        order = _sort_topologically(dependencies)
        entries = _update_results(order, inputs, initial_entries, results)

    def apply_schemas(new_schemas: SchemasByTable) -> tuple[CatalogEntries, Iterator[Dataset]]:
        initial_entries.update(new_schemas.items())
        final_entries = _update_results(order, inputs, initial_entries, results) if new_schemas else entries
        missing_tables = (table for result in results.values() for table in find_missing_tables(result.lookups))
        return final_entries, (table for table in missing_tables if final_entries.get(table) is None)

    entries = loader.run_analysis(apply_schemas)
    for _ in range(MAX_EVIDENCE_PASSES):
        lookups = (result.lookups for result in results.values())
        proven_columns = find_proven_columns(collect_action_evidence(results), lookups)
        if not proven_columns:
            break
        initial_entries.update(proven_columns)
        entries = _update_results(order, inputs, initial_entries, results)
    return results, entries


def collect_action_evidence(results: Mapping[Dataset, AnalyzedAction]) -> ColumnEvidence:
    """Return what `results` prove about the columns of tables of unknown schema."""
    sorted_results = [results[target] for target in sorted(results)]  # Workers return results in any order.
    proven_paths = (paths for result in sorted_results for paths in result.proven_paths)
    return collect_evidence([result.analysis for result in sorted_results], proven_paths)


def _build_action_inputs(graph: DataformGraph, runs: Sequence[Run]) -> dict[Dataset, ActionInput]:
    latest_runs = {run.action.target: run for run in sorted(runs, key=lambda run: run.end_time) if run.action}
    # BigQuery resolves `dataset.table` in the project where the job runs.
    project = next((run.project for run in runs if run.project), graph.default_project)
    actions = {action.target: action for action in graph.actions}
    actions |= {target: run.action for target, run in latest_runs.items() if run.action}
    targets_without_data = {target for target, action in actions.items() if target not in action.outputs}
    inputs = {}
    for target, action in actions.items():
        declared_inputs = tuple(sorted(set(action.dependencies) - targets_without_data))
        run = latest_runs.get(target)
        if run:
            inputs[target] = build_action_input(run, project, declared_inputs)
        elif action.disabled and action.type == "operation":
            inputs[target] = ActionInput(replace(action, statements=()), project, (), None, declared_inputs)
        else:
            inputs[target] = ActionInput(action, project, (), False, declared_inputs)
    return inputs


def _sort_topologically(dependencies: Mapping[Dataset, list[Dataset]]) -> list[Dataset]:
    """Return each target after its `dependencies`. Unlike graphlib, this tolerates the cycles of undeclared reads."""
    order = []
    visited = set()
    for root in dependencies:
        stack = [] if root in visited else [(root, iter(dependencies[root]))]
        visited.add(root)
        while stack:
            dependency = next((target for target in stack[-1][1] if target not in visited), None)
            if dependency is None:
                order.append(stack.pop()[0])
            else:
                visited.add(dependency)
                stack.append((dependency, iter(dependencies[dependency])))
    return order


def _find_undeclared_dependencies(
    order: list[Dataset], results: Mapping[Dataset, AnalyzedAction]
) -> list[tuple[Dataset, Dataset]]:
    """Return `(target, dependency)` for each failed lookup of a table or routine that another action creates."""
    producers = {key: target for target in reversed(order) for key in results[target].updates}
    failed_lookups = {
        (target, key) for target in order for key, value in results[target].lookups.items() if value is None
    }
    return sorted((target, producers[key]) for target, key in failed_lookups if producers.get(key, target) != target)


def _update_results(
    order: list[Dataset],
    inputs: Mapping[Dataset, ActionInput],
    initial_entries: CatalogEntries,
    results: dict[Dataset, AnalyzedAction],
) -> CatalogEntries:
    """Analyze each action whose entry in `results` is missing or stale, and return the final catalog entries."""
    entries = dict(initial_entries)
    for target in order:
        if target not in results or not is_cache_valid(results[target].lookups, entries):
            results[target] = analyze_action(inputs[target], entries)
        for key, value in results[target].updates.items():
            is_partial_schema = isinstance(key, Dataset) and not (isinstance(value, Schema) and value.is_complete)
            entries[key] = initial_entries.get(key, value) if is_partial_schema else value
    return entries
