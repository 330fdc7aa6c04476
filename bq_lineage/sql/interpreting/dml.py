"""Interpret INSERT, UPDATE, DELETE and MERGE. The target table is an input only if the statement also reads it."""

from bq_lineage.model import ColumnSource, Dataset
from bq_lineage.sql.interpreting.ddl import clear_sources, map_to_target_columns, resolve_target
from bq_lineage.sql.interpreting.empty_queries import is_empty_query
from bq_lineage.sql.interpreting.outputs import OutputCollector
from bq_lineage.sql.parsing.statements import DmlClause, InsertStatement, ModifyStatement
from bq_lineage.sql.parsing.tokens import PLACEHOLDER
from bq_lineage.sql.parsing.tree import FALSE, TRUE, Expression, NamePath, Query, find_name_refs
from bq_lineage.sql.resolving import queries, tables
from bq_lineage.sql.resolving.collector import ColumnCollector
from bq_lineage.sql.resolving.expressions import evaluate_expression, get_indirect_sources
from bq_lineage.sql.resolving.schemas import build_table_row
from bq_lineage.sql.resolving.scope import PSEUDO_COLUMN_TYPES, QueryScope, StatementContext, find_column
from bq_lineage.sql.resolving.session import TemporaryTable
from bq_lineage.sql.resolving.values import (
    SCALAR_TYPE,
    UNKNOWN_VALUE,
    KnownColumn,
    Relation,
    SqlRow,
    SqlValue,
    UnknownColumns,
    add_sources,
    coerce_value,
    get_all_sources,
    make_struct,
    merge_rows_by_position,
    merge_values,
)


class _DmlTarget:
    """The table that a DML statement changes, and the values assigned to its columns so far."""

    def __init__(self, path: NamePath, context: StatementContext) -> None:
        session = context.session
        self.context = context
        self.table_ref = table_ref = resolve_target(path, context)
        self.previous_content = TemporaryTable()
        if isinstance(table_ref, Dataset):
            self.previous_content = TemporaryTable(Relation(build_table_row(table_ref, session.get_schema(table_ref))))
        elif table_ref is not None:
            self.previous_content = session.state.temporary_tables.get(table_ref, self.previous_content)
        self.row = self.previous_content.relation.row
        self.assignments: list[tuple[NamePath, SqlValue]] = []
        self.inserted_unknown_columns: list[UnknownColumns] = []
        self.row_sources: set[ColumnSource] = set()
        self.has_partial_update = False
        """An array element or JSON member was assigned, so the column keeps the rest of its previous value."""
        self._spellings_by_row_id: dict[int, dict[str, str]] = {}

    def delete_all_rows(self) -> None:
        self.row = clear_sources(self.row)
        self.previous_content = TemporaryTable(Relation(self.row))

    def _get_spellings(self, row: SqlRow) -> dict[str, str]:
        """Return the column names of `row`, keyed by lower-case name."""
        if id(row) not in self._spellings_by_row_id:
            self._spellings_by_row_id[id(row)] = {name.lower(): name for name, _ in row.known_columns if name}
        return self._spellings_by_row_id[id(row)]

    def _resolve_column(self, path: NamePath) -> tuple[NamePath, SqlValue]:
        """Return `path` as the table's schema spells it, and a value of the type of that column or field."""
        row: SqlRow | None = self.row
        resolved_path = []
        value = UNKNOWN_VALUE
        for name in path:
            if value.type == "JSON":  # A JSON column is a single leaf column.
                break
            if row is None and value.type not in (None, "NULL", SCALAR_TYPE):
                self.context.add_missing_column(".".join(path), "The target table has no column")
            key = name.lower()
            value = (row.values_by_name.get(key) if row else None) or UNKNOWN_VALUE
            if row and key in row.values_by_name:
                name = self._get_spellings(row)[key]
            elif row and not row.unknown_columns and key not in PSEUDO_COLUMN_TYPES:
                self.context.add_missing_column(".".join(path), "The target table has no column")
            resolved_path.append(name)
            row = value.row
        return tuple(resolved_path), value

    def assign_column(self, path: NamePath, value: SqlValue, *, is_partial: bool) -> None:
        resolved_path, column_value = self._resolve_column(path)
        self.has_partial_update |= is_partial or len(resolved_path) < len(path)
        self.assignments.append((resolved_path, coerce_value(value, column_value)))

    def insert_row(self, column_names: list[str] | tuple[str, ...], row: SqlRow) -> None:
        """Assign the values of `row` to `column_names`, or to all columns if `column_names` is empty."""
        if PLACEHOLDER in column_names:
            return
        target_row = self.row
        if column_names:
            columns = (self._resolve_column((name,)) for name in column_names)
            target_row = SqlRow(KnownColumn(path[0], value) for path, value in columns)
        inserted_row = map_to_target_columns(row, target_row, self.context)
        self.assignments += [((name,), value) for name, value in inserted_row.known_columns if name]
        self.inserted_unknown_columns += inserted_row.unknown_columns
        if inserted_row.unknown_columns and isinstance(self.table_ref, str):
            self.row = SqlRow(
                entry._replace(value=merge_values([entry.value, inserted_entry.value]))
                if isinstance(entry, UnknownColumns)
                else entry
                for entry, inserted_entry in zip(self.row.entries, inserted_row.entries, strict=True)
            )
            self._spellings_by_row_id.clear()

    def write_output(self, outputs: OutputCollector, *, affects_all_rows: bool = False) -> None:
        """Record the write. With `affects_all_rows`, assigned columns of a temporary table lose their old sources."""
        table_ref = self.table_ref
        context = self.context
        if isinstance(table_ref, Dataset):
            collector = ColumnCollector()
            collector.add_row(SqlRow(self.inserted_unknown_columns))
            for path, value in self.assignments:
                if value.row and value.row.known_columns and self._resolve_column(path)[1].row is None:
                    value = SqlValue(get_all_sources(value))  # The fields take the target's names, which are unknown.
                collector.add_column(".".join(path), value)
            schema = context.session.get_schema(table_ref)
            outputs.add_flow(table_ref, context, collector, frozenset(self.row_sources), schema=schema)
        elif table_ref is not None:
            overwrite = affects_all_rows and not self.has_partial_update
            row = _apply_assignments(self.row, self.assignments, context, overwrite)
            relation = Relation(row, self.previous_content.relation.row_sources | self.row_sources)
            outputs.write_temporary_table(table_ref, relation, context, self.previous_content.inputs)


def _apply_assignments(
    row: SqlRow, assignments: list[tuple[NamePath, SqlValue]], context: StatementContext, overwrite: bool
) -> SqlRow:
    """Apply `assignments` to the `row` of a temporary table or struct.

    Unless `overwrite` is set, each assigned column keeps its previous sources too.
    """
    replacements: dict[str, KnownColumn] = {}
    for (name, *field_names), value in assignments:
        key = name.lower()
        previous = replacements[key].value if key in replacements else find_column(row, name, context) or UNKNOWN_VALUE
        if not field_names:
            value = value if overwrite else merge_values([previous, value])
        elif previous.row or previous.untyped_sources:
            struct_row = previous.row or SqlRow([UnknownColumns(previous)])
            struct_row = _apply_assignments(struct_row, [(tuple(field_names), value)], context, overwrite)
            value = SqlValue(previous.sources, type="STRUCT", repeated=previous.repeated, row=struct_row)
        else:
            continue
        replacements[key] = KnownColumn(name, value)
    return row.replace_columns(replacements)


def _evaluate_value(expression: Expression, scope: QueryScope) -> SqlValue:
    return scope.context.add_marker(expression, evaluate_expression(expression, scope))


def _evaluate_values_row(expressions: list[Expression], scope: QueryScope) -> SqlRow:
    return SqlRow(KnownColumn(None, _evaluate_value(expression, scope)) for expression in expressions)


def run_insert(statement: InsertStatement, context: StatementContext, outputs: OutputCollector) -> None:
    target = _DmlTarget(statement.path, context)
    scope = QueryScope(context)
    if isinstance(statement.source, Query):
        row, row_sources, _ = queries.resolve_query(statement.source, scope)
        if isinstance(target.table_ref, str) and is_empty_query(statement.source, context.session):
            return
        target.row_sources |= row_sources
    else:
        row, all_matched = merge_rows_by_position([_evaluate_values_row(values, scope) for values in statement.source])
        if not all_matched:
            context.add_unresolved("The rows of VALUES cannot be matched: the column counts differ", is_error=True)
    # Constants and COUNT(*) have no sources, so no edge is lost if the table's schema is unknown.
    has_sources = row.unknown_columns or get_all_sources(make_struct(row))
    if statement.columns or not target.row.unknown_columns or (context.inputs and has_sources):
        target.insert_row(statement.columns, row)
    target.write_output(outputs)


def run_modify(statement: ModifyStatement, context: StatementContext, outputs: OutputCollector) -> None:
    """Interpret an UPDATE, DELETE or MERGE."""
    target = _DmlTarget(statement.table.path, context)
    is_temporary = isinstance(target.table_ref, str)
    alias = statement.alias or statement.table.path[-1]
    if is_temporary and _deletes_all_rows(statement, context):
        target.delete_all_rows()
    root_scope = QueryScope(context)
    target_scope = tables.create_table_scope(Relation(target.row), alias, root_scope)
    if statement.table.is_quoted_as_whole and not statement.alias:
        target_scope.weak_aliases.add(alias.lower())
        if alias.lower() in target.row.values_by_name or target.row.find_candidates(alias.lower()):
            alias = ""  # A SET path that starts with the table's name refers to a column.
    if statement.source:
        source_scope = tables.resolve_from_clause(statement.source, root_scope)
    else:
        source_scope = root_scope.create_child()
    joined_scope = root_scope.create_child()
    joined_scope.table_rows = [*target_scope.table_rows, *source_scope.table_rows]
    joined_scope.add_aliases(target_scope)
    joined_scope.add_aliases(source_scope)
    # A written column must exist in the target. Looking it up records that, which resolves its unqualified uses.
    for clause in statement.clauses:
        for name in (*clause.columns, *(_strip_alias(path, alias)[0] for path, _, _ in clause.assignments)):
            find_column(target.row, name, context)
    target.row_sources |= source_scope.row_sources | get_indirect_sources(statement.on, joined_scope, "JOIN")
    for clause in statement.clauses:
        scope = {"both": joined_scope, "source": source_scope, "target": target_scope}[clause.visible_tables]
        # The condition of a MERGE's WHEN selects the values of the columns that it sets. A WHERE selects rows.
        selects_values = statement.on is not None and bool(clause.assignments or clause.values)
        subtype = "CONDITIONAL" if selects_values else "FILTER"
        target.row_sources |= get_indirect_sources(clause.condition, scope, subtype)
        _apply_clause(clause, target, scope, alias)
    target.write_output(outputs, affects_all_rows=is_temporary and _affects_all_rows(statement, context))


def _equals_constant(condition: Expression | None, constant: Expression, context: StatementContext) -> bool:
    if condition is not None and not any(find_name_refs(condition)):
        context.session.is_literal_dependent = True  # The parser folds `1 = 1` to TRUE.
    return condition == constant


def _affects_all_rows(statement: ModifyStatement, context: StatementContext) -> bool:
    return not statement.source and _equals_constant(statement.clauses[0].condition, TRUE, context)


def _deletes_all_rows(statement: ModifyStatement, context: StatementContext) -> bool:
    if statement.on is None:
        return statement.clauses[0].is_delete and _affects_all_rows(statement, context)
    # With `ON FALSE`, every existing row is handled by the first WHEN NOT MATCHED BY SOURCE.
    clause = next((clause for clause in statement.clauses if clause.visible_tables == "target"), None)
    is_unconditional_delete = bool(clause and clause.is_delete and clause.condition in (None, TRUE))
    return is_unconditional_delete and _equals_constant(statement.on, FALSE, context)


def _strip_alias(path: NamePath, alias: str) -> NamePath:
    return path[1:] if len(path) > 1 and path[0].lower() == alias.lower() else path


def _apply_clause(clause: DmlClause, target: _DmlTarget, scope: QueryScope, alias: str) -> None:
    for path, expression, subscripts in clause.assignments:
        subscript_sources = [
            source for subscript in subscripts for source in get_indirect_sources(subscript, scope, "CONDITIONAL")
        ]
        value = add_sources(_evaluate_value(expression, scope), subscript_sources)
        target.assign_column(_strip_alias(path, alias), value, is_partial=bool(subscripts))
    if clause.values is not None:
        row = scope.row if clause.values == "ROW" else _evaluate_values_row(clause.values, scope)
        target.insert_row(clause.columns, row)
