"""Resolve the names in an expression. A name that may belong to several tables is reported as unresolved."""

from __future__ import annotations

from typing import NamedTuple

from bq_lineage.model import ColumnSource, Dataset, Schema
from bq_lineage.sql.parsing.tree import (
    PARENTHESIS_FREE_FUNCTIONS,
    Expression,
    NamePath,
    Select,
    WindowSpec,
    find_name_refs,
)
from bq_lineage.sql.resolving import correlation
from bq_lineage.sql.resolving.session import ScriptVariable, SqlSession
from bq_lineage.sql.resolving.values import (
    SCALAR_TYPE,
    UNRESOLVED_VALUE,
    KnownColumn,
    Relation,
    RowEntry,
    SourceSet,
    SqlRow,
    SqlValue,
    UnknownColumns,
    add_sources,
    derive_value,
    get_all_sources,
    get_untyped_field,
    make_array,
)

_MAX_UNBUDGETED_TABLES = 100
"""A name lookup in a scope with more tables than this is charged to the session's token budget."""

PSEUDO_COLUMN_TYPES = {
    "_table_suffix": "STRING",
    "_file_name": "STRING",
    "_partitiontime": "TIMESTAMP",
    "_partitiondate": "DATE",
    **PARENTHESIS_FREE_FUNCTIONS,
}
"""The types of pseudo-columns, and of the functions that can be called without parentheses."""

_CandidatesByScope = list[tuple["QueryScope", list[UnknownColumns]]]
"""The tables of unknown schema that may contain a column, grouped by scope with the innermost first."""


class UnresolvedReference(NamedTuple):
    """A part of a statement that could not be resolved."""

    message: str
    affects_tables: bool = False
    """Table lineage may be incomplete, and not only column lineage."""
    column: str | None = None
    is_pass_through: bool = False
    is_error: bool = False
    """BigQuery rejects the statement, provided that the known schemas are current."""
    is_unreferenced: bool = False
    """This copy of an error was added at the definition of its CTE, and not at a reference to the CTE."""


class StatementContext:
    """The state that is collected while one statement is resolved."""

    def __init__(self, session: SqlSession) -> None:
        self.session = session
        self.inputs: set[Dataset] = set()
        self.unresolved: dict[UnresolvedReference, int | None] = {}
        """Maps each reference to the line of the name or star that caused it, if known."""
        self.star_lines: dict[tuple[Dataset, str], int | None] = {}
        """The line of the last star over each table or struct of unknown schema."""
        self.assumed_schemas: dict[Dataset, Schema] = {}
        """The published schemas that were selected by table name. They cannot prove that a statement is invalid."""
        self.in_external_routine = False
        """A routine from another script is being resolved, so its line numbers do not refer to this script."""
        self.proven_columns = session.proven_columns
        self.scalar_sources: set[SourceSet] = set()
        """The sources of untyped values that are compared with a scalar, and so have no fields."""
        self.function_results: dict[object, tuple[SqlValue, set[Dataset]]] = {}
        """A cache of the value and inputs of each call to a SQL function."""
        self.aggregate_count = 0
        self.variables = session.state.variables
        """The script variables in scope. It is empty inside a function body."""

    def add_unresolved(
        self,
        message: str,
        *,
        affects_tables: bool = False,
        column: str | None = None,
        line: int | None = None,
        is_pass_through: bool = False,
        is_error: bool = False,
    ) -> None:
        is_error &= not self.session.in_string_literal  # Parts of dynamic SQL may be missing.
        reference = UnresolvedReference(message, affects_tables, column, is_pass_through, is_error)
        self.unresolved.setdefault(reference, None if self.in_external_routine else line)

    def is_scalar_element(self, entry: UnknownColumns, key: str) -> bool:
        """Return whether `entry` is an array element that is proven to be a scalar, under an alias other than `key`."""
        return entry.alias not in (None, key) and entry.value.untyped_sources in self.scalar_sources

    def mask_name(self, name: str) -> str:
        """Return `name` for use in a message, or `?` if it comes from a string literal."""
        return "?" if self.session.in_string_literal else name

    def add_missing_column(
        self,
        name: str,
        message_prefix: str = "No table in scope has the column",
        line: int | None = None,
        *,
        is_certain: bool = True,
    ) -> None:
        column = None if self.session.in_string_literal else name
        # Schemas omit pseudo-columns, whose names start with an underscore, and BigQuery keeps adding new ones.
        is_error = is_certain and not name.rpartition(".")[2].startswith("_")
        self.add_unresolved(f"{message_prefix} {self.mask_name(name)}", column=column, line=line, is_error=is_error)

    def is_assumed_column(self, name: str) -> bool:
        fields = (field for schema in self.assumed_schemas.values() for field in schema.fields)
        return any(field.name.lower() == name.lower() for field in fields)

    def add_marker(self, node: object, value: SqlValue) -> SqlValue:
        """Return `value`, the result of `node`, with the source that `ScriptContext.value_markers` has for `node`."""
        markers = self.session.script_context.value_markers
        return add_sources(value, [markers[id(node)]]) if markers and id(node) in markers else value

    def read_variable(self, variable: ScriptVariable) -> SqlValue:
        """Return the value of `variable`, and add its inputs to the statement's inputs."""
        self.inputs |= variable.inputs
        return variable.value


class DerivedTable(NamedTuple):
    """A CTE or a table parameter. Its `inputs` and `unresolved` are added to the statement only if it is referenced."""

    relation: Relation
    inputs: frozenset[Dataset] = frozenset()
    unresolved: tuple[tuple[UnresolvedReference, int | None], ...] = ()


class QueryScope:
    """The tables of one FROM clause, nested in the scopes of the enclosing queries."""

    def __init__(self, context: StatementContext, parent: QueryScope | None = None) -> None:
        self.context = context
        self.parent = parent
        self.ctes: dict[str, DerivedTable] = parent.ctes if parent else {}
        self.range_variables: dict[str, SqlValue] = {}
        """Table aliases, or a function's parameters, by lower-case name."""
        self.weak_aliases: set[str] = set()
        """Table aliases that a column of the same name shadows.

        These are the implicit aliases that BigQuery does not define, and aliases that are also listed in USING.
        """
        self.table_rows: list[SqlRow] = []
        """The columns of each joined table."""
        self.row_sources: set[ColumnSource] = set()
        self.value: SqlValue | None = None
        """The value of each row, if the scope consists of one value table."""
        self.value_tables: list[tuple[KnownColumn, SqlRow]] = []
        """Each value table in the scope as one column, with the entries that its fields add to `table_rows`."""
        self.select_aliases: dict[str, SqlValue] = {}
        """The columns of the select list, for the clauses that can reference them."""
        self.windows: dict[str, WindowSpec] = {}
        self.active_select: Select | None = None
        """The query whose select list is being resolved."""
        self.unscanned_select: Select | None = None
        """The scope's query, until `_scan_qualified_columns` has processed it."""
        self.current_expression: Expression | None = None
        """The select item that is being resolved."""
        self.using_names: set[str] = set()
        """The lower-case names in the USING clauses of the scope's joins."""
        self.is_from_subquery = False
        """The table operators of a subquery in a FROM clause are being applied to the scope."""
        self.is_map_lookup = False
        """The scope's only table is an array of `key` and `value` pairs."""
        self._outer_references_cache: tuple[Expression | None, set[int]] = (None, set())
        self._aggregated_paths: set[NamePath] | None = None

    def create_child(self) -> QueryScope:
        return QueryScope(self.context, self)

    @property
    def row(self) -> SqlRow:
        """The columns of all tables in the scope, concatenated."""
        if len(self.table_rows) != 1:
            self.table_rows = [SqlRow(entry for row in self.table_rows for entry in row.entries)]
        return self.table_rows[0]

    @property
    def relation(self) -> Relation:
        """The result of a query that ends with this scope. A value table beside other columns is one column."""
        row = self.row
        if self.value is not None and self.value.row is None and self.value.type is not None:
            row = SqlRow([KnownColumn(None, self.value)])
        elif self.value is None and self.value_tables:
            row = _collapse_value_tables(row, self.value_tables)
        return Relation(row, frozenset(self.row_sources), self.value)

    def add_aliases(self, other: QueryScope) -> None:
        """Add the table aliases of `other`. An alias that BigQuery does not define never replaces another one."""
        skipped_names = {key for key in other.weak_aliases - other.using_names if key in self.range_variables}
        skipped_names -= self.weak_aliases
        aliases = {key: value for key, value in other.range_variables.items() if key not in skipped_names}
        self.range_variables.update(aliases)
        self.using_names |= other.using_names
        self.weak_aliases = self.weak_aliases - aliases.keys() | other.weak_aliases - skipped_names

    def find_alias_scope(self, key: str) -> QueryScope | None:
        """Return the innermost scope that has a range variable with the lower-case name `key`."""
        scope: QueryScope | None = self
        while scope and key not in scope.range_variables:
            scope = scope.parent
        return scope

    def find_known_column(self, key: str) -> SqlValue | None:
        """Return the innermost known column with the lower-case name `key`."""
        scope: QueryScope | None = self
        while scope and not any(key in row.values_by_name for row in scope.table_rows):
            scope = scope.parent
        if scope is None:
            return None
        return next(row.values_by_name[key] for row in scope.table_rows if key in row.values_by_name)

    def resolve_path(self, path: NamePath, line: int | None = None) -> SqlValue:
        """Return the value of the dotted name `path`."""
        value = self._resolve_first_part(path, line)
        if len(path) == 1:
            return value
        for index in range(1, len(path)):
            value = resolve_field(value, path[index], self.context, path[: index + 1], line)
        return value

    def resolve_star_operand(self, path: NamePath, line: int | None) -> SqlValue:
        """Return the value of `path` in `path.*`."""
        return self.resolve_path(path, line) if len(path) > 1 else self._resolve_first_part((*path, "*"), line)

    def _resolve_first_part(self, path: NamePath, line: int | None) -> SqlValue:
        """Resolve `path[0]` to a range variable, select alias, column, script variable or pseudo-column."""
        context = self.context
        name = path[0]
        key = name.lower()
        if key in self.range_variables:  # Fast paths: most names are `table.column` or a column of the only table.
            if path[1:] and key not in self.weak_aliases:
                return self.range_variables[key]
        elif (
            len(self.table_rows) == 1
            and not self.select_aliases
            and (column := self.table_rows[0].values_by_name.get(key))
        ):
            return column
        if "." in name and (alias_scope := self.find_alias_scope(table_name := key.rpartition(".")[2])):
            return alias_scope.range_variables[table_name]  # The name is a quoted table path.
        candidates_by_scope: _CandidatesByScope = []
        matches: list[SqlValue | None] = []
        scope: QueryScope | None = self
        while scope and not matches:
            if key in scope.range_variables and scope._prefers_range_variable(key, is_qualifier=len(path) > 1):
                if not (candidates_by_scope and self._may_be_column(path, candidates_by_scope)):
                    return scope.range_variables[key]
                matches = [scope.range_variables[key]]
                break
            table_rows = scope.table_rows
            if not (table_rows or scope.select_aliases):
                scope = scope.parent
                continue
            if len(table_rows) > _MAX_UNBUDGETED_TABLES:
                context.session.consume_budget(len(table_rows))
            if key in scope.select_aliases:
                matches = [scope.select_aliases[key]]
                break
            candidates: list[UnknownColumns] = []
            for row in table_rows:
                if key in row.values_by_name:
                    matches.append(row.values_by_name[key])
                elif row.unknown_columns:
                    candidates += row.find_candidates(key)
            if not matches:
                if context.scalar_sources:
                    candidates = [entry for entry in candidates if not context.is_scalar_element(entry, key)]
                if candidates:
                    candidates_by_scope.append((scope, candidates))
            scope = scope.parent
        if not matches:
            if key in context.variables:
                if not (candidates_by_scope and self._may_be_column(path, candidates_by_scope)):
                    return context.read_variable(context.variables[key])
                matches = [context.variables[key].value]
            elif key in PSEUDO_COLUMN_TYPES:
                return SqlValue(type=PSEUDO_COLUMN_TYPES[key])
        if candidates_by_scope:
            is_ambiguous = matches or candidates_by_scope[1:]
            if is_ambiguous and candidates_by_scope[0][0] is self and self.parent and self._is_outer_reference(path):
                return self.parent._resolve_first_part(path, line)
            if candidate := self._select_candidate(key, candidates_by_scope, bool(matches)):
                return _resolve_unknown_column(candidate, name, context)
            return _report_ambiguous_column(name, context, line)
        if not matches:
            if alias_scope := self.find_alias_scope(key):
                return alias_scope.range_variables[key]
            context.add_missing_column(".".join(part for part in path if part != "*"), line=line)
            return UNRESOLVED_VALUE
        if len(matches) == 1 and matches[0] is not None:
            return matches[0]
        return _report_duplicate_column(name, context, line)

    def _prefers_range_variable(self, key: str, *, is_qualifier: bool) -> bool:
        """Return whether the range variable `key` takes precedence over a column of the same name."""
        if key not in self.weak_aliases:
            return is_qualifier or key not in self.select_aliases
        if not is_qualifier:
            return False
        columns = [row.values_by_name[key] for row in self.table_rows if key in row.values_by_name]
        if key in self.using_names:
            return not any(column and column.row for column in columns)
        # BigQuery does not define this alias. It is accepted beside a scalar column, or if nothing else matches.
        return bool(columns) and not any(column and (column.row or column.type in (None, "JSON")) for column in columns)

    def _may_be_column(self, path: NamePath, candidates_by_scope: _CandidatesByScope) -> bool:
        """Return whether `path`, the name of a variable, parameter or outer alias, may be a column that shadows it.

        That is so if a table of unknown schema is proven to have the column or is itself named so, or if the name is
        aggregated by itself.
        """
        key = path[0].lower()
        candidates = [entry for _, entries in candidates_by_scope for entry in entries]
        if self._has_proven_column(candidates, key):
            return True
        if path[1:]:
            sources = (source for entry in candidates for source in entry.value.untyped_sources if not source.field)
            return any(source.dataset.name.lower().endswith(f".{key}") for source in sources)
        if self.active_select is None:
            return False
        if self._aggregated_paths is None:
            self._aggregated_paths = correlation.find_aggregated_paths(self.active_select)
        return path in self._aggregated_paths

    def _scan_qualified_columns(self) -> None:
        """Add each `alias.column` in the query to `proven_columns`, including those in clauses not yet resolved."""
        select = self.unscanned_select
        self.unscanned_select = None
        for expression in select.iter_expressions() if select else ():
            for name in find_name_refs(expression):
                key = name.path[0].lower()
                if name.path[1:] and key in self.range_variables and key not in self.weak_aliases:
                    resolve_field(self.range_variables[key], name.path[1], self.context, name.path[:2], name.line)

    def _select_candidate(
        self, key: str, candidates_by_scope: _CandidatesByScope, has_outer_match: bool
    ) -> UnknownColumns | None:
        """Return the table of unknown schema that must contain the column `key`, or None if it is ambiguous.

        `has_outer_match` is True if an enclosing query has a known column of that name, or a variable has the name.
        """
        scope, candidates = candidates_by_scope[0]
        if len(candidates) == 1 and not has_outer_match:
            if len(candidates_by_scope) == 1:
                return candidates[0]
            # If an outer table has the same columns, the inner one has the column too, and takes precedence.
            sources = candidates[0].value.untyped_sources
            outer_candidates = (entry for _, entries in candidates_by_scope[1:] for entry in entries)
            if all(sources and entry.value.untyped_sources == sources for entry in outer_candidates):
                return candidates[0]
        if scope.is_map_lookup and key in ("key", "value"):
            return candidates[0]
        scope._scan_qualified_columns()
        confirmed = [
            entry
            for entry in candidates
            if entry.name_pattern or key == entry.alias or self._has_proven_column([entry], key)
        ]
        return confirmed[0] if len(confirmed) == 1 else None

    def _has_proven_column(self, candidates: list[UnknownColumns], key: str) -> bool:
        return any((entry.value.untyped_sources, key) in self.context.proven_columns for entry in candidates)

    def _is_outer_reference(self, path: NamePath) -> bool:
        """Return whether the name `path` in the current select item is valid only as an outer reference."""
        expression = self.current_expression
        if not (expression and self.active_select):
            return False
        if self._outer_references_cache[0] is not expression:
            references = correlation.find_outer_references(expression, self.active_select)
            self._outer_references_cache = (expression, references)
        return id(path) in self._outer_references_cache[1]


def _get_entry_identity(entry: RowEntry) -> int:
    """Return an id for `entry` that stays the same when columns are excluded from its row."""
    return id(entry if isinstance(entry, KnownColumn) else entry.value)


def _collapse_value_tables(row: SqlRow, value_tables: list[tuple[KnownColumn, SqlRow]]) -> SqlRow:
    """Return `row` with the fields of each of `value_tables` replaced by the table's single column."""
    columns_by_field = {
        _get_entry_identity(entry): column if index == 0 else None
        for column, fields in value_tables
        for index, entry in enumerate(fields.entries)
    }
    return SqlRow(filter(None, [columns_by_field.pop(_get_entry_identity(entry), entry) for entry in row.entries]))


def _report_ambiguous_column(name: str, context: StatementContext, line: int | None) -> SqlValue:
    context.add_unresolved(
        f"The column {context.mask_name(name)} may belong to more than one table: qualify it, or supply their schemas",
        line=line,
    )
    return UNRESOLVED_VALUE


def _report_duplicate_column(name: str, context: StatementContext, line: int | None) -> SqlValue:
    message = f"The column {context.mask_name(name)} is ambiguous: several columns in scope have that name"
    context.add_unresolved(message, line=line, is_error=not context.is_assumed_column(name))
    return UNRESOLVED_VALUE


def _resolve_unknown_column(entry: UnknownColumns, name: str, context: StatementContext) -> SqlValue:
    """Return the column `name` of `entry`, and record that it exists."""
    key = name.lower()
    if key == entry.alias:
        return entry.value
    if entry.value.untyped_sources:
        context.proven_columns.add((entry.value.untyped_sources, key))
    return get_untyped_field(entry.value, name)


def find_column(row: SqlRow, name: str, context: StatementContext, line: int | None = None) -> SqlValue | None:
    """Return the column `name` of `row`, or None if `row` cannot have it."""
    key = name.lower()
    if key in row.values_by_name:
        return row.values_by_name[key] or _report_duplicate_column(name, context, line)
    candidates = row.find_candidates(key)
    if len(candidates) > 1:
        confirmed = [
            entry
            for entry in candidates
            if key == entry.alias or (entry.value.untyped_sources, key) in context.proven_columns
        ]
        candidates = confirmed or candidates
    if len(candidates) > 1:
        return _report_ambiguous_column(name, context, line)
    return _resolve_unknown_column(candidates[0], name, context) if candidates else None


def resolve_column(row: SqlRow, name: str, context: StatementContext) -> SqlValue:
    """Return the column `name` of `row`. If it is missing, report it and return `UNRESOLVED_VALUE`."""
    value = find_column(row, name, context)
    if value is None:
        context.add_missing_column(name)
    return value or UNRESOLVED_VALUE


def resolve_field(
    value: SqlValue, name: str, context: StatementContext, path: NamePath = (), line: int | None = None
) -> SqlValue:
    """Return the field `name` of a struct, table row or JSON `value`. `path` is the full name, for error messages."""
    if value.row is not None:
        if name[:1] == "_" and name.lower() in PSEUDO_COLUMN_TYPES and name.lower() not in value.row.values_by_name:
            return SqlValue(type=PSEUDO_COLUMN_TYPES[name.lower()])
        if field := find_column(value.row, name, context, line):
            return add_sources(make_array(field) if value.repeated else field, value.sources)
    elif value.type is None:
        return _resolve_unknown_column(UnknownColumns(value), name, context)
    elif value.type in ("JSON", SCALAR_TYPE, "NULL"):
        return derive_value([value], value.type)
    is_certain = context.assumed_schemas.keys().isdisjoint(source.dataset for source in get_all_sources(value))
    context.add_missing_column(
        ".".join(path or (name,)), "No table in scope has the column or field", line, is_certain=is_certain
    )
    return UNRESOLVED_VALUE
