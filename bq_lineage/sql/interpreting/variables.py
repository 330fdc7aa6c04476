"""Evaluate and assign script variables.

INFORMATION_SCHEMA views that are read only by a variable or a script condition are omitted from lineage.
"""

from collections.abc import Callable

from bq_lineage.model import Flow, SchemaField
from bq_lineage.sql.interpreting.outputs import OutputCollector
from bq_lineage.sql.parsing.statements import DeclareStatement
from bq_lineage.sql.parsing.tree import Expression, Query, TupleExpression
from bq_lineage.sql.resolving import queries
from bq_lineage.sql.resolving.collector import ColumnCollector
from bq_lineage.sql.resolving.constant_folding import fold_expression, fold_query_rows
from bq_lineage.sql.resolving.expressions import evaluate_expression
from bq_lineage.sql.resolving.schemas import build_typed_value
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext
from bq_lineage.sql.resolving.session import ScriptVariable, is_metadata_view
from bq_lineage.sql.resolving.values import (
    NO_SOURCES,
    UNKNOWN_VALUE,
    SourceSet,
    SqlRow,
    SqlValue,
    add_sources,
    coerce_value,
    make_indirect_sources,
    make_struct,
)


def _remove_metadata_sources(value: SqlValue) -> SqlValue:
    sources = frozenset(source for source in value.sources if not is_metadata_view(source.dataset))
    untyped_sources = frozenset(source for source in value.untyped_sources if not is_metadata_view(source.dataset))
    row = value.row and SqlRow(
        entry._replace(value=_remove_metadata_sources(entry.value)) for entry in value.row.entries
    )
    return value._replace(sources=sources, untyped_sources=untyped_sources, row=row)


def _resolve_variable(resolve_value: Callable[[QueryScope], SqlValue], context: StatementContext) -> ScriptVariable:
    """Call `resolve_value` in a new context, so that its inputs belong to the variable and not to the statement."""
    variable_context = StatementContext(context.session)
    value = resolve_value(QueryScope(variable_context))
    inputs = frozenset(dataset for dataset in variable_context.inputs if not is_metadata_view(dataset))
    for reference, line in variable_context.unresolved.items():
        if inputs or reference.affects_tables:
            context.unresolved[reference] = line
    if len(inputs) != len(variable_context.inputs):
        value = _remove_metadata_sources(value)
    if inputs:
        sources = ColumnCollector().normalize_sources(make_indirect_sources(value, "CONDITIONAL"))
        context.session.variable_reads.append(Flow(None, tuple(inputs), row_sources=sources))
    return ScriptVariable(value, inputs)


def evaluate_as_variable(expression: Expression, context: StatementContext) -> ScriptVariable:
    """Return the value, inputs and constant strings of `expression`."""
    variable = _resolve_variable(lambda scope: evaluate_expression(expression, scope), context)
    return variable._replace(strings=fold_expression(expression, context.session))


def resolve_loop_variable(query: Query, context: StatementContext) -> tuple[ScriptVariable, SourceSet]:
    """Return the variable of a FOR loop over `query`, with the strings of all rows, and the query's row sources."""

    def resolve_row(scope: QueryScope) -> SqlValue:
        relation = queries.resolve_query(query, scope)
        return add_sources(make_struct(relation.row), relation.row_sources)

    value, inputs, _ = _resolve_variable(resolve_row, context)
    strings = fold_query_rows(query, context.session)
    context.session.consume_budget(2 * len(strings))
    return ScriptVariable(value._replace(sources=NO_SOURCES), inputs, strings), value.sources


def create_null_variable(declared_type: SchemaField | None) -> ScriptVariable:
    return ScriptVariable(build_typed_value(declared_type) if declared_type else UNKNOWN_VALUE, strings=frozenset())


def coerce_variable(variable: ScriptVariable, declared_type: SchemaField | None) -> ScriptVariable:
    if declared_type is None:
        return variable
    return variable._replace(value=coerce_value(variable.value, build_typed_value(declared_type)))


def filter_system_variables(variables: dict[str, ScriptVariable]) -> dict[str, ScriptVariable]:
    return {name: variable for name, variable in variables.items() if name.startswith("@@")}


def set_variable(name: str, variable: ScriptVariable, context: StatementContext, outputs: OutputCollector) -> None:
    """Assign `variable` to `name`, coerced to its current type and with the current control dependency added."""
    session = context.session
    dependency = outputs.dependency
    outputs.has_conditional_writes |= dependency.is_conditional
    session.is_literal_dependent |= name in ("@@dataset_id", "@@dataset_project_id")
    value = coerce_value(variable.value, session.state.variables.get(name, ScriptVariable()).value)
    session.state.variables[name] = ScriptVariable(
        add_sources(value, dependency.sources), variable.inputs | dependency.inputs, variable.strings
    )


def run_declare(statement: DeclareStatement, context: StatementContext, outputs: OutputCollector) -> None:
    variable = create_null_variable(statement.type)
    if statement.default is not None:
        variable = coerce_variable(evaluate_as_variable(statement.default, context), statement.type)
        outputs.has_conditional_writes |= outputs.dependency.is_conditional and bool(variable.inputs)
    context.session.state.variables.update(dict.fromkeys(statement.names, variable))


def run_set(names: list[str], expression: Expression, context: StatementContext, outputs: OutputCollector) -> None:
    """Assign `expression` to the variables `names`. Several variables take its fields by position."""
    if len(names) == 1:
        variables = [evaluate_as_variable(expression, context)]
    elif isinstance(expression, TupleExpression):
        variables = [evaluate_as_variable(field, context) for field in expression.values]
    else:
        value, inputs, _ = evaluate_as_variable(expression, context)
        fields = value.row.known_columns if value.row and not value.row.unknown_columns else []
        variables = [ScriptVariable(add_sources(field.value, value.sources), inputs) for field in fields]
        if len(variables) != len(names):
            context.add_unresolved("The fields that SET assigns cannot be matched with its variables: some are unknown")
            variables = [ScriptVariable(UNKNOWN_VALUE, inputs)] * len(names)
    for name, variable in zip(names, variables, strict=False):
        set_variable(name, variable, context, outputs)
