"""Derive the flows of one Dataform action from its code."""

from collections.abc import Mapping, Set
from dataclasses import replace
from typing import NamedTuple

from bq_lineage.analysis.catalog import Catalog, CatalogEntries
from bq_lineage.analysis.result import AnalysisResult, all_tables_resolved, get_script_flows, merge_flows_by_output
from bq_lineage.flows import merge_flows
from bq_lineage.model import Action, ActionQuery, Dataset, Flow, Run, UnresolvedItem
from bq_lineage.sql.context import ScriptLineage

_VIEW_KEYWORDS = {"view": "VIEW", "materialized view": "MATERIALIZED VIEW"}


class ActionInput(NamedTuple):
    """Everything that the analysis of an action needs, except schemas and routines."""

    action: Action
    project: str | None
    executed_statements: tuple[str, ...]
    """The SQL that ran. It is set only for an action that has no compiled SQL."""
    is_incremental: bool | None
    declared_inputs: tuple[Dataset, ...]


class AnalyzedAction(NamedTuple):
    """The analysis of `input`, with the catalog entries that it depends on and those that it changes."""

    input: ActionInput
    analysis: AnalysisResult
    is_exact: bool
    """The code has no branches, unresolved tables or unknown routines, so its jobs cannot add lineage."""
    lookups: CatalogEntries
    updates: CatalogEntries
    proven_paths: tuple[Mapping[Dataset, Set[str]], ...]
    """For each of the action's scripts, the column paths that it reads from tables of unknown schema."""


def build_action_input(run: Run, project: str | None, declared_inputs: tuple[Dataset, ...]) -> ActionInput:
    assert run.action is not None
    has_compiled_sql = run.action.full_query or run.action.statements
    executed_statements = () if has_compiled_sql else run.statements
    return ActionInput(run.action, project, executed_statements, run.is_incremental, declared_inputs)


def analyze_action(action_input: ActionInput, entries: CatalogEntries) -> AnalyzedAction:
    """Analyze the code of `action_input` with the schemas and routines in `entries`."""
    action = action_input.action
    catalog = Catalog(entries)
    queries = _get_candidate_queries(action_input)
    scripts = _analyze_action_sql(queries, action_input, catalog)
    flows = merge_flows_by_output(flow for script in scripts for flow in get_script_flows(script))
    # A pre-operation may also write the target, so only an OVERWRITE shows that the main query was resolved.
    is_query_unresolved = bool(queries) and not any(
        flow.output == action.target and flow.lifecycle_change == "OVERWRITE" for flow in flows
    )
    if len(scripts) > 1:
        flows = _mark_uncertain_writes(flows, scripts, action.target)
    elif queries and queries[0] is action.incremental_query:
        # The incremental query appends by column name. It was wrapped in a CREATE only to match columns that way.
        flows = tuple(replace(flow, lifecycle_change=None) if flow.output == action.target else flow for flow in flows)
    unresolved = tuple(dict.fromkeys(item for script in scripts for item in script.unresolved))
    if not scripts and action.type in ("table", "operation", "assertion"):
        unresolved = (UnresolvedItem("the action's SQL is generated at run time, and is not in the input"),)
    if not scripts or not all_tables_resolved(unresolved):
        flows = _add_declared_flows(flows, action_input, catalog, is_query_unresolved)
    if action.type == "dataPreparation":
        flows = _add_error_table_flow(flows, action)
    is_exact = (
        len(scripts) == 1
        and not (scripts[0].has_branches or scripts[0].unknown_routines)
        and all_tables_resolved(unresolved)
    )
    statement_count = max((script.statement_count for script in scripts), default=0)
    reads = [script.other_reads for script in scripts if script.other_reads]
    other_reads = merge_flows(reads) if reads else None
    analysis = AnalysisResult(
        remove_assertion_output(flows, action), unresolved, statement_count, other_reads=other_reads
    )
    proven_paths = tuple(script.proven_paths for script in scripts)
    return AnalyzedAction(action_input, analysis, is_exact, catalog.lookups, catalog.updates, proven_paths)


def remove_assertion_output(flows: tuple[Flow, ...], action: Action) -> tuple[Flow, ...]:
    """If `action` is an assertion, remove its target from the outputs: the view that Dataform creates is not data."""
    if action.type != "assertion":
        return flows
    target_flows = [flow for flow in flows if flow.output == action.target]
    query_flows = target_flows or [flow for flow in flows if flow.output is None]
    read_flows = [replace(flow, output=None, schema=None, kind=None, lifecycle_change=None) for flow in query_flows]
    return (*read_flows, *(flow for flow in flows if flow.output not in (None, action.target)))


def _get_candidate_queries(action_input: ActionInput) -> list[ActionQuery]:
    """Return the full query, the incremental query, or both if it is unknown which one ran."""
    action = action_input.action
    queries = [query for query in (action.full_query, action.incremental_query) if query]
    if len(queries) == 2 and action_input.is_incremental is not None:
        return [queries[action_input.is_incremental]]
    return queries


def _analyze_action_sql(queries: list[ActionQuery], action_input: ActionInput, catalog: Catalog) -> list[ScriptLineage]:
    """Analyze each of `queries`, or the action's statements if it has no query."""
    action = action_input.action
    sql_texts = [_build_create_script(query, action) for query in queries]
    statements = action.statements or action_input.executed_statements
    if not sql_texts and statements and not action.sources and action.type != "propertyGraph":
        sql_texts = [_join_statements(statements)]
    scripts = []
    for sql in sql_texts:
        script = catalog.analyze_sql(sql, project=action_input.project)
        catalog.apply_updates(script)
        scripts.append(script)
    return scripts


def _build_create_script(query: ActionQuery, action: Action) -> str:
    keyword = "VIEW" if action.type == "assertion" else _VIEW_KEYWORDS.get(action.kind or "", "TABLE")
    escaped_target = action.target.name.replace("\\", "\\\\").replace("`", "\\`")
    create_statement = f"CREATE OR REPLACE {keyword} `{escaped_target}` AS {query.query}"
    return _join_statements((*query.pre_operations, create_statement, *query.post_operations))


def _join_statements(statements: tuple[str, ...]) -> str:
    """Join `statements` with the line numbers of the `sql` facet, keeping each `;` out of a trailing comment."""
    return "\n;".join(statements)


def _mark_uncertain_writes(flows: tuple[Flow, ...], scripts: list[ScriptLineage], target: Dataset) -> tuple[Flow, ...]:
    """Mark a write as `possible` unless both `scripts`, the full and the incremental one, make it."""
    certain_outputs = set.intersection(*({flow.output for flow in script.flows} for script in scripts)) | {target}
    return tuple(
        replace(flow, lifecycle_change=None) if flow.output in certain_outputs else replace(flow, evidence="possible")
        for flow in flows
    )


def _add_declared_flows(
    flows: tuple[Flow, ...], action_input: ActionInput, catalog: Catalog, is_query_unresolved: bool
) -> tuple[Flow, ...]:
    """Use the declared dependencies as the inputs of each declared output that no resolved statement writes.

    An operation that defines a routine declares it as its output. Routines are excluded, because they are not datasets.
    """
    action = action_input.action
    declared_tables = (table for table in action_input.declared_inputs if catalog.get_routine(table.name) is None)
    inputs = tuple(sorted(action.sources or declared_tables))
    resolved_outputs = {flow.output for flow in flows if flow.lifecycle_change != "DROP"}
    if is_query_unresolved:
        resolved_outputs.discard(action.target)
    missing_outputs = [
        output for output in action.outputs if output not in resolved_outputs and output.name not in catalog.updates
    ]
    if not missing_outputs:
        return flows or ((Flow(None, inputs, "declared"),) if inputs else ())
    declared_flows = [Flow(output, inputs, kind=action.kind) for output in missing_outputs]
    return tuple(
        replace(flow, evidence="declared", lifecycle_change=None) if flow.output in missing_outputs else flow
        for flow in merge_flows_by_output([*flows, *declared_flows])
    )


def _add_error_table_flow(flows: tuple[Flow, ...], action: Action) -> tuple[Flow, ...]:
    """Add the table that receives a data preparation's invalid rows, which its query does not name."""
    inputs = next((flow.inputs for flow in flows if flow.output == action.target), ())
    error_tables = [output for output in action.outputs if all(flow.output != output for flow in flows)]
    return (*flows, *(Flow(table, inputs, "declared", kind=action.kind) for table in error_tables))
