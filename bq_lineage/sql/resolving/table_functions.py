"""Resolve a call to a built-in table function, or to a user-defined one by resolving its body."""

from __future__ import annotations

import re
from typing import NamedTuple

from bq_lineage.model import ColumnSource, SchemaField
from bq_lineage.sql.parsing.tokens import has_placeholder
from bq_lineage.sql.parsing.tree import ModelPath, Query, Subquery, TableFunctionCall, TablePath
from bq_lineage.sql.resolving import builtins, calls, constant_folding, expressions, queries, tables
from bq_lineage.sql.resolving.schemas import build_typed_value
from bq_lineage.sql.resolving.scope import DerivedTable, QueryScope, StatementContext, find_column, resolve_column
from bq_lineage.sql.resolving.session import ResolvedRoutine
from bq_lineage.sql.resolving.values import (
    SCALAR_TYPE,
    UNKNOWN_ROW,
    UNKNOWN_VALUE,
    UNRESOLVED_VALUE,
    KnownColumn,
    Relation,
    RowEntry,
    SqlRow,
    SqlValue,
    UnknownColumns,
    coerce_value,
    derive_value,
    make_struct,
)


class _AddedColumns(NamedTuple):
    """The columns that a table function adds to those of its input table."""

    names: tuple[str, ...] = ()
    pattern: str | None = None
    """Matches the added columns whose names depend on the model or on options."""
    source_column: str | None = None
    """The input column from which the columns that match `pattern` are computed."""
    prepend: bool = False


_PASS_THROUGH_FUNCTIONS = {
    "APPENDS": _AddedColumns(("_CHANGE_TYPE", "_CHANGE_TIMESTAMP")),
    "CHANGES": _AddedColumns(("_CHANGE_TYPE", "_CHANGE_TIMESTAMP", "_CHANGE_IS_FOR_UPDATE")),
    "GAP_FILL": _AddedColumns(),
    "EXTERNAL_OBJECT_TRANSFORM": _AddedColumns(pattern="signed_url"),
    "RANGE_SESSIONIZE": _AddedColumns(("session_range",)),
    "ML.FEATURES_AT_TIME": _AddedColumns(),
    "ML.PREDICT": _AddedColumns(
        pattern=r"predicted_\w+|centroid_id|nearest_centroids_distance|principal_component_\d+|latent_col_\d+",
        prepend=True,
    ),
    "ML.EXPLAIN_PREDICT": _AddedColumns(
        pattern=r"predicted_\w+|probability|top_feature_attributions|\w*prediction_value|approximation_error",
        prepend=True,
    ),
    "ML.DETECT_ANOMALIES": _AddedColumns(
        pattern="is_anomaly|anomaly_probability|(lower|upper)_bound|normalized_distance|centroid_id|mean_squared_error",
        prepend=True,
    ),
    "ML.GENERATE_TEXT": _AddedColumns(pattern=r"ml_generate_text_\w+", source_column="prompt", prepend=True),
    "AI.GENERATE_TEXT": _AddedColumns(
        pattern=r"result|rai_result|grounding_result|statistics|full_response|status",
        source_column="prompt",
        prepend=True,
    ),
    "ML.GENERATE_EMBEDDING": _AddedColumns(pattern=r"ml_generate_embedding_\w+", source_column="content", prepend=True),
    "ML.GENERATE_TEXT_EMBEDDING": _AddedColumns(
        pattern=r"text_embedding|statistics|ml_embed_\w+", source_column="content", prepend=True
    ),
    "AI.GENERATE_EMBEDDING": _AddedColumns(
        pattern="embedding|statistics|status", source_column="content", prepend=True
    ),
    "AI.GENERATE_TABLE": _AddedColumns(pattern=r".*", prepend=True),
    "ML.TRANSLATE": _AddedColumns(pattern=r"ml_translate_\w+", source_column="text_content", prepend=True),
    "ML.UNDERSTAND_TEXT": _AddedColumns(pattern=r"ml_understand_text_\w+", source_column="text_content", prepend=True),
    "ML.ANNOTATE_IMAGE": _AddedColumns(pattern=r"ml_annotate_image_\w+", prepend=True),
    "ML.PROCESS_DOCUMENT": _AddedColumns(pattern=r".*", prepend=True),
    "ML.TRANSCRIBE": _AddedColumns(pattern=r"transcripts|ml_transcribe_\w+", prepend=True),
}
"""The functions whose result includes the columns of their input table."""
_COLUMN_NAME_PARAMETERS = {
    "GAP_FILL": {"ts_column": 1, "partitioning_columns": 3, "value_columns": 4},
    "RANGE_SESSIONIZE": {"range_column": 1},
}
"""The parameters that take column names as strings, with their positions. They apply only if the last one is set."""
_SEARCH_FUNCTIONS = ("VECTOR_SEARCH", "AI.SEARCH")


def resolve_table_function(call: TableFunctionCall, scope: QueryScope, pipe_input: Relation | None = None) -> Relation:
    """Resolve `call`. With the pipe operator CALL, `pipe_input` is the first table argument."""
    context = scope.context
    name = ".".join(call.path).upper()
    has_table_argument = pipe_input is not None or any(
        isinstance(argument.value, TablePath | ModelPath | Subquery) for argument in call.arguments
    )
    is_builtin = name in _PASS_THROUGH_FUNCTIONS or name in (*_SEARCH_FUNCTIONS, "EXTERNAL_QUERY")
    is_builtin |= len(call.path) == 2 and call.path[0].upper() in builtins.NAMESPACES and has_table_argument
    routine = context.session.find_routine(call.path, is_builtin=is_builtin)
    if routine and isinstance(routine.definition.body, Query):
        if context.session.count_active_calls(routine):
            return Relation(UNKNOWN_ROW)
        return _resolve_function_body(routine, routine.definition.body, call, scope, pipe_input)
    input_tables = [pipe_input] if pipe_input else []
    row_sources = set[ColumnSource]()
    for keyword, argument in call.arguments:
        if isinstance(argument, ModelPath):
            if argument.path:
                tables.read_table(argument.path, context)
        elif isinstance(argument, TablePath | Subquery) and keyword != "query_value":
            index = 0 if keyword == "base_table" else len(input_tables)
            input_tables.insert(index, _resolve_table_argument(argument, scope))
        elif not isinstance(argument, TablePath):
            row_sources |= expressions.get_indirect_sources(argument, scope, "FILTER")
    row = UNKNOWN_ROW
    if (
        name in _COLUMN_NAME_PARAMETERS
        and input_tables
        and (column_names := _get_column_names(name, call, bool(pipe_input), context))
    ):
        row = _build_row_from_column_names(input_tables[0].row, name, column_names, context)
    elif name in _PASS_THROUGH_FUNCTIONS and input_tables:
        row = _build_pass_through_row(input_tables[0].row, name, context)
    elif name in _SEARCH_FUNCTIONS and input_tables:
        struct_columns = [
            KnownColumn(column_name, make_struct(table.row))
            for column_name, table in zip(("base", "query"), input_tables, strict=False)
        ]
        row = SqlRow([*reversed(struct_columns), KnownColumn("distance", SqlValue(type="FLOAT64"))])
    elif name == "EXTERNAL_QUERY":
        # sqlglot's parsers are slow to import, and few scripts need them.
        from bq_lineage.sql.resolving.external_query import resolve_external_query

        row, external_sources, _ = resolve_external_query(call, context)
        row_sources |= external_sources
    elif is_builtin:
        context.add_unresolved(f"The sources of the columns that {context.mask_name(name)} returns are not known")
    else:
        masked_name = context.mask_name(".".join(call.path))
        context.add_unresolved(f"The body of the table function {masked_name} is not known", affects_tables=True)
    return Relation(row, frozenset(row_sources).union(*(table.row_sources for table in input_tables)))


def _resolve_table_argument(argument: TablePath | Subquery, scope: QueryScope) -> Relation:
    return tables.resolve_table_source(argument if isinstance(argument, TablePath) else argument.query, scope)


def _get_column_names(
    function_name: str, call: TableFunctionCall, has_pipe_input: bool, context: StatementContext
) -> list[str]:
    """Return the column names that `call` passes as strings, or an empty list unless all of them are constants."""
    context.session.is_literal_dependent = True
    arguments = {keyword or index + has_pipe_input: value for index, (keyword, value) in enumerate(call.arguments)}
    name_arguments = [
        arguments.get(keyword, arguments.get(index))
        for keyword, index in _COLUMN_NAME_PARAMETERS[function_name].items()
    ]
    strings = [
        string
        for argument in (name_arguments if name_arguments[-1] else ())
        if argument is not None and not isinstance(argument, TablePath | ModelPath)
        for string in sorted(constant_folding.fold_expression(argument, context.session), key=lambda item: item.path)
        if not any(step.position for step in string.path[1:])  # Take only the column from a `(column, method)` pair.
    ]
    if any(string.choices or has_placeholder(string.text) for string in strings):
        return []
    return [string.text for string in strings]


def _build_row_from_column_names(
    input_row: SqlRow, function_name: str, column_names: list[str], context: StatementContext
) -> SqlRow:
    """Return the result row of GAP_FILL or RANGE_SESSIONIZE."""
    with context.session.enter_string_literal(True):
        columns = [KnownColumn(name, resolve_column(input_row, name, context)) for name in column_names]
    if function_name == "GAP_FILL":
        return SqlRow(columns)
    session_range = derive_value([columns[0].value], "RANGE", "AGGREGATION")
    return SqlRow([*input_row.entries, KnownColumn("session_range", session_range)])


def _build_pass_through_row(input_row: SqlRow, function_name: str, context: StatementContext) -> SqlRow:
    """Return `input_row` with the columns that `function_name` adds."""
    added = _PASS_THROUGH_FUNCTIONS[function_name]
    entries: list[RowEntry] = [KnownColumn(name, SqlValue(type=SCALAR_TYPE)) for name in added.names]
    if added.pattern:
        source_value = find_column(input_row, added.source_column, context) if added.source_column else None
        if source_value is None:
            context.add_unresolved(f"The sources of the columns that {function_name} adds are not known")
        value = derive_value([source_value or UNRESOLVED_VALUE], None)
        entries.append(UnknownColumns(value, name_pattern=re.compile(added.pattern)))
    return SqlRow([*entries, *input_row.entries] if added.prepend else [*input_row.entries, *entries])


def _resolve_function_body(
    routine: ResolvedRoutine, body: Query, call: TableFunctionCall, scope: QueryScope, pipe_input: Relation | None
) -> Relation:
    """Bind the arguments of `call` to the parameters of `routine`, and resolve its `body`."""
    parameters = {parameter.name: parameter for parameter in routine.definition.parameters}
    table_arguments: dict[str, Relation] = {}
    value_arguments = dict.fromkeys(parameters, UNKNOWN_VALUE)
    if pipe_input:
        table_parameter_names = [name for name, parameter in parameters.items() if parameter.mode == "TABLE"]
        table_arguments = dict.fromkeys(table_parameter_names[:1], pipe_input)
    positional_names = (name for name in parameters if name not in table_arguments)
    for keyword, argument in call.arguments:
        parameter = parameters.get(keyword or next(positional_names, ""))
        if parameter is None or isinstance(argument, ModelPath):
            continue
        if isinstance(argument, TablePath) or (parameter.mode == "TABLE" and isinstance(argument, Subquery)):
            table_arguments[parameter.name] = _resolve_table_argument(argument, scope)
        else:
            value = expressions.evaluate_expression(argument, scope)
            if parameter.type:
                value = coerce_value(value, build_typed_value(parameter.type))
            value_arguments[parameter.name] = value
    context = scope.context
    with calls.enter_function_body(routine, context) as body_scope:
        body_scope.ctes = {
            name: DerivedTable(_project_declared_columns(table, parameters[name].type, context))
            for name, table in table_arguments.items()
        }
        body_scope.range_variables = {
            name: value for name, value in value_arguments.items() if name not in table_arguments
        }
        return _project_declared_columns(queries.resolve_query(body, body_scope), routine.definition.returns, context)


def _project_declared_columns(
    relation: Relation, declared_type: SchemaField | None, context: StatementContext
) -> Relation:
    """Return only the columns of `relation` that the `TABLE<...>` type `declared_type` lists, matched by name."""
    if declared_type is None or not declared_type.fields:
        return relation
    columns = []
    for field in declared_type.fields:
        value = resolve_column(relation.row, field.name, context)
        columns.append(KnownColumn(field.name, coerce_value(value, build_typed_value(field))))
    return Relation(SqlRow(columns), relation.row_sources)
