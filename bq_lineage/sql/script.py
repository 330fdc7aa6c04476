"""Compute the lineage of a GoogleSQL script."""

from dataclasses import replace

from bq_lineage import names
from bq_lineage.flows import iter_flow_sources, merge_flows
from bq_lineage.model import Dataset, Flow, UnresolvedItem
from bq_lineage.sql.column_evidence import ColumnEvidence, expand_script_stars
from bq_lineage.sql.context import ScriptContext, ScriptLineage, StoredRoutine, TableContents
from bq_lineage.sql.interpreting.interpreter import ScriptInterpreter
from bq_lineage.sql.limits import MAX_SCRIPT_CHARACTERS, STACK_OVERFLOW_MESSAGE, SqlAnalysisError, get_error_message
from bq_lineage.sql.parsing.scripts import parse_script
from bq_lineage.sql.parsing.statements import CreateStatement, QueryStatement, Statement
from bq_lineage.sql.parsing.tokens import TokenCursor
from bq_lineage.sql.recursion import run_with_deep_stack
from bq_lineage.sql.resolving.session import SqlSession
from bq_lineage.sql.staging import find_staging_candidates

_MAX_STAGING_PASSES = 3
"""Each pass excludes the staging table candidates that still exist at the end of the script."""

_UNMATCHED_FIELDS_MESSAGE = "Some sources were omitted, because the fields of a struct are unknown: supply the schemas"


def analyze_script(sql: str, context: ScriptContext) -> ScriptLineage:
    """Return the lineage of `sql` in `context`. Analysis errors are listed in `unresolved` instead of raised.

    >>> sql = "CREATE TABLE ds.totals AS SELECT SUM(amount) AS total FROM ds.orders"
    >>> lineage = analyze_script(sql, ScriptContext("acme"))
    >>> [(column.name, column.sources[0].field) for column in lineage.flows[0].columns]
    [('total', 'amount')]
    """
    return run_with_deep_stack(lambda: _try_analyze(sql, context), _has_stack_overflow)


def _has_stack_overflow(lineage: ScriptLineage) -> bool:
    return any(item.message == STACK_OVERFLOW_MESSAGE for item in lineage.unresolved)


def _try_analyze(sql: str, context: ScriptContext) -> ScriptLineage:
    try:
        if len(sql) > MAX_SCRIPT_CHARACTERS:
            raise SqlAnalysisError(f"The script is longer than {MAX_SCRIPT_CHARACTERS:,} characters")
        cursor = TokenCursor(sql)
        return interpret_statements(*parse_script(cursor), context, in_string_literal=cursor.has_unclosed_quote)
    except (SqlAnalysisError, RecursionError) as error:
        return ScriptLineage(unresolved=(UnresolvedItem(get_error_message(error), 1, 0),), statement_count=1)


def _apply_job_destination(statements: list[Statement], context: ScriptContext) -> list[Statement]:
    """Return `statements` with a final query replaced by a write to `context.destination`, if that is set.

    A job's destination receives the result of its last statement, which only temporary functions may precede.
    """
    destination = context.destination
    if destination is None or not statements:
        return statements
    *preceding_statements, last_statement = statements
    if not isinstance(last_statement.node, QueryStatement):
        return statements
    path = names.split_table_name(destination)
    create = CreateStatement(path, "table", "RESULT", queries=(last_statement.node.query,))
    return [*preceding_statements, last_statement._replace(node=create)]


def _merge_read_flows(reads: list[Flow]) -> Flow | None:
    """Return one flow with the inputs and row sources of all `reads`, and the columns of the last query."""
    if not reads:
        return None
    last_query = next((flow for flow in reversed(reads) if flow.columns or flow.pass_throughs), reads[-1])
    inputs = {dataset for flow in reads for dataset in flow.inputs}
    sources = {source for flow in reads for source in flow.row_sources}
    return replace(last_query, inputs=tuple(sorted(inputs)), row_sources=tuple(sorted(sources)))


def interpret_statements(
    statements: list[Statement], statement_count: int, context: ScriptContext, *, in_string_literal: bool = False
) -> ScriptLineage:
    """Return the lineage of parsed `statements`. With `in_string_literal`, messages do not include their names."""
    statements = _apply_job_destination(statements, context)

    def run_script(run_context: ScriptContext) -> ScriptInterpreter:
        session = SqlSession(run_context)
        session.in_string_literal = in_string_literal
        interpreter = ScriptInterpreter(session)
        interpreter.control_flow.run_routine_body(lambda: interpreter.run_statements(statements))
        return interpreter

    interpreter = run_script(context)
    if context_with_evidence := _add_later_evidence(context, interpreter):
        context = context_with_evidence
        interpreter = run_script(context)
    # An unresolved statement may read any table, so hiding one could lose the only known edge to it.
    if all(item.level == "column" for item in interpreter.unresolved):
        candidates = find_staging_candidates(interpreter.outputs.flows)
        for _ in range(_MAX_STAGING_PASSES):
            if not candidates:
                break
            rerun = run_script(_add_staging_tables(context, candidates))
            remaining_keys = rerun.session.state.temporary_tables
            removed_tables = frozenset(table for table in candidates if table.name not in remaining_keys)
            if removed_tables == candidates:
                return _build_lineage(rerun, statement_count, candidates)
            candidates = removed_tables
    return _build_lineage(interpreter, statement_count, frozenset())


def _add_later_evidence(context: ScriptContext, interpreter: ScriptInterpreter) -> ScriptContext | None:
    """Return `context` with the columns that `interpreter` looked up before they were proven, if there are any."""
    proven = interpreter.session.proven_columns
    if not proven.failed_lookups:
        return None
    writes = (flow for flows in interpreter.outputs.flows.values() for flow in flows)
    evidence = ColumnEvidence(writes, [proven.get_paths_by_table()], (), proven.unstable_tables)
    columns = set(filter(evidence.has_column, proven.failed_lookups))
    return replace(context, has_column=lambda key: key in columns or context.has_column(key)) if columns else None


def _build_write_flows(interpreter: ScriptInterpreter) -> tuple[Flow, ...]:
    """Return one flow per output, with edges for the columns that later statements read through its stars."""
    proven = interpreter.session.proven_columns
    flows = [merge_flows(writes) for writes in interpreter.outputs.flows.values()]
    for index, flow in enumerate(flows):
        if flow.pass_throughs and flow.output in proven.redefined_tables:
            pass_throughs = dict.fromkeys(entry._replace(is_ambiguous=True) for entry in flow.pass_throughs)
            flows[index] = replace(flow, pass_throughs=tuple(pass_throughs))
    return expand_script_stars(flows, interpreter.read_flows, proven.get_paths_by_table())


def _find_other_reads(interpreter: ScriptInterpreter, flows: tuple[Flow, ...]) -> Flow | None:
    """Return what the script's queries, assertions, conditions and variables read and `flows` do not list."""
    variable_reads = interpreter.session.variable_reads
    if not (interpreter.read_flows or variable_reads):
        return None
    listed_inputs = {table for flow in flows for table in flow.inputs}
    reads = [*interpreter.read_flows, *(flow for flow in variable_reads if not listed_inputs.issuperset(flow.inputs))]
    if not reads:
        return None
    listed_columns = {source[:2] for flow in flows for source in iter_flow_sources(flow)}
    sources = {source for flow in reads for source in iter_flow_sources(flow) if source[:2] not in listed_columns}
    inputs = {table for flow in reads for table in flow.inputs} - listed_inputs | {source.dataset for source in sources}
    return Flow(None, tuple(sorted(inputs)), row_sources=tuple(sorted(sources))) if inputs else None


def _add_staging_tables(context: ScriptContext, tables: frozenset[Dataset]) -> ScriptContext:
    return replace(context, is_staging_table=lambda table: table in tables or context.is_staging_table(table))


def _build_lineage(
    interpreter: ScriptInterpreter, statement_count: int, staging_tables: frozenset[Dataset]
) -> ScriptLineage:
    session = interpreter.session
    flows = _build_write_flows(interpreter)
    result = _merge_read_flows(interpreter.read_flows)
    if not interpreter.unresolved and any(flow.unresolved_columns for flow in flows):
        interpreter.unresolved[UnresolvedItem(_UNMATCHED_FIELDS_MESSAGE, level="column")] = None
    routines = {
        key: routine and StoredRoutine(routine.definition.sql, routine.project, routine.in_string_literal)
        for key, routine in session.state.routines.items()
        if "." in key
    }
    return ScriptLineage(
        flows=flows,
        result=result,
        other_reads=_find_other_reads(interpreter, flows or ((result,) if result else ())),
        proven_paths=session.proven_columns.get_paths_by_table(),
        unresolved=tuple(sorted(interpreter.unresolved, key=lambda unresolved: unresolved.statement_index or 0)),
        statement_count=statement_count,
        has_branches=interpreter.outputs.has_conditional_writes or any(flow.evidence == "possible" for flow in flows),
        unknown_routines=frozenset(session.opaque_routines),
        schemas={**session.state.schemas, **dict.fromkeys(staging_tables)},
        routines=routines,
        variables=frozenset(interpreter.declared_variables),
        literal_dependent=session.is_literal_dependent or any(routines.values()),
        temporary_tables={
            key: TableContents(table.inputs, (table.relation,)) for key, table in session.state.temporary_tables.items()
        },
        staging_tables=staging_tables,
    )
