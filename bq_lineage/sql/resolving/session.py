"""The tables, temporary tables, variables and routines that are defined at one point in a script."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import lru_cache, reduce
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset, Flow, Schema
from bq_lineage.sql.context import ScriptContext, StoredRoutine, TableContents
from bq_lineage.sql.limits import MAX_CALL_DEPTH, MAX_REPEATED_TOKENS, SqlAnalysisError
from bq_lineage.sql.parsing.scripts import parse_script
from bq_lineage.sql.parsing.statements import CreateRoutineStatement
from bq_lineage.sql.parsing.tokens import TokenCursor, has_placeholder, split_path
from bq_lineage.sql.parsing.tree import NamePath
from bq_lineage.sql.resolving.proven_columns import ProvenColumns
from bq_lineage.sql.resolving.schemas import build_typed_value
from bq_lineage.sql.resolving.string_values import (
    UNKNOWN_STRING,
    LoopUnrolling,
    StringValues,
    get_distinct_texts,
    merge_strings,
    widen_strings,
)
from bq_lineage.sql.resolving.values import (
    UNKNOWN_ROW,
    UNKNOWN_VALUE,
    KnownColumn,
    Relation,
    SqlRow,
    SqlValue,
    UnknownColumns,
    get_untyped_field,
    merge_rows_by_position,
    merge_values,
)

_NO_INPUTS: frozenset[Dataset] = frozenset()


class ScriptVariable(NamedTuple):
    """A variable's value, the datasets that were read to compute it, and the constant strings that it may contain."""

    value: SqlValue = UNKNOWN_VALUE
    inputs: frozenset[Dataset] = _NO_INPUTS
    strings: StringValues = UNKNOWN_STRING


class TemporaryTable(NamedTuple):
    """A table that does not appear in lineage: a statement that reads it gets its `inputs` instead."""

    relation: Relation = Relation(UNKNOWN_ROW)
    inputs: frozenset[Dataset] = _NO_INPUTS


class ResolvedRoutine(NamedTuple):
    """A routine whose definition is available."""

    definition: CreateRoutineStatement
    project: str | None
    is_local: bool
    """The routine is defined in this script, so its line numbers refer to this script."""
    in_string_literal: bool = False


@dataclass
class SessionState:
    """The part of a session that a branch of a script can change."""

    temporary_tables: dict[str, TemporaryTable] = field(default_factory=dict)
    variables: dict[str, ScriptVariable] = field(default_factory=dict)
    schemas: dict[Dataset, Schema | None] = field(default_factory=dict)
    routines: dict[str, ResolvedRoutine | None] = field(default_factory=dict)
    """The routines that the script creates or drops. The key of a temporary routine is its lower-case name."""

    def copy(self) -> SessionState:
        return SessionState(
            self.temporary_tables.copy(), self.variables.copy(), self.schemas.copy(), self.routines.copy()
        )

    @property
    def entry_count(self) -> int:
        return len(self.temporary_tables) + len(self.variables) + len(self.schemas) + len(self.routines)


def is_metadata_view(dataset: Dataset) -> bool:
    return ".INFORMATION_SCHEMA." in dataset.name or dataset.name.endswith((".__TABLES__", "_SUMMARY__"))


def is_template_path(path: NamePath) -> bool:
    """Return whether `path` contains a template placeholder, or an empty part that a placeholder produced."""
    return not all(path) or "{" in "".join(path)


class SqlSession:
    """Resolves table and routine names for one script, and limits the work spent on it."""

    def __init__(self, script_context: ScriptContext) -> None:
        self.script_context = script_context
        self.project = script_context.project
        self.state = SessionState(variables=dict.fromkeys(script_context.variables, ScriptVariable()))
        for key, contents in script_context.temporary_tables.items():
            self.state.temporary_tables[key] = _build_temporary_table(contents)
        self.call_stack: list[CreateRoutineStatement] = []
        self.unrolled_loops: list[LoopUnrolling] = []
        self.opaque_routines: set[str] = set()
        """The persistent routines that the script calls and whose bodies are unknown."""
        self.proven_columns = ProvenColumns(script_context.has_column)
        self.variable_reads: list[Flow] = []
        """The tables and columns that each variable assignment or script condition reads."""
        self.is_literal_dependent = False
        self.has_unknown_temporary_tables = False
        """Unavailable SQL has run, so an unqualified name may refer to a temporary table that it created."""
        self.in_string_literal = False
        """The current SQL is, or may be, the content of a string literal, so any name in it may be a data value."""
        self._token_budget = MAX_REPEATED_TOKENS

    def consume_budget(self, token_count: int) -> None:
        """Subtract `token_count` from the budget. Raise `SqlAnalysisError` past the budget or `MAX_CALL_DEPTH`."""
        self._token_budget -= token_count
        if token_count and (self._token_budget < 0 or len(self.call_stack) > MAX_CALL_DEPTH):
            raise SqlAnalysisError("The script exceeds the analysis limit: it has too many calls, loops or joins")

    @contextmanager
    def enter_string_literal(self, enabled: bool) -> Iterator[None]:
        """Set `in_string_literal` for the duration of the block, if `enabled`."""
        was_in_string_literal = self.in_string_literal
        self.in_string_literal = was_in_string_literal or enabled
        try:
            yield
        finally:
            self.in_string_literal = was_in_string_literal

    @contextmanager
    def enter_routine(self, routine: ResolvedRoutine) -> Iterator[None]:
        """Push `routine` on the call stack and use its default project for the duration of the block."""
        self.consume_budget(routine.definition.token_count)
        outer_project = self.project
        self.project = routine.project
        self.call_stack.append(routine.definition)
        try:
            with self.enter_string_literal(routine.in_string_literal):
                yield
        finally:
            self.call_stack.pop()
            self.project = outer_project

    def count_active_calls(self, routine: ResolvedRoutine) -> int:
        """Return how many times `routine` is on the call stack."""
        return sum(routine.definition is definition for definition in self.call_stack)

    def _get_system_variable(self, name: str, default: str | None) -> str | None:
        """Return the value of the variable `name`, `default` if it is unset or NULL, or None if it is not constant."""
        variable = self.state.variables.get(name)
        if variable is None or not variable.strings:
            return default
        text, *other_texts = get_distinct_texts(variable.strings)
        return None if other_texts or has_placeholder(text) else text

    def _get_defaults(self) -> tuple[str | None, tuple[str, ...] | None]:
        """Return the default project for `dataset.table`, and the default `(project, dataset)` for `table`."""
        project = self._get_system_variable("@@dataset_project_id", self.project)
        if "@@dataset_id" in self.state.variables:
            dataset_path = split_path(self._get_system_variable("@@dataset_id", None) or "")
            if len(dataset_path) == 2:
                return project, dataset_path
            return project, (project, *dataset_path) if project and dataset_path[0] else None
        dataset = self.script_context.dataset
        if dataset and "@@dataset_project_id" in self.state.variables:
            return project, (project, dataset[1]) if project else None
        return project, dataset

    def qualify_path(self, path: NamePath) -> Dataset | None:
        """Return the fully qualified table or routine `path`, or None if a required default is unknown."""
        if is_template_path(path):
            return None
        if len(path) > 1 and path[-2].upper() == "INFORMATION_SCHEMA":
            return self._qualify_metadata_view(path[:-2], path[-1].upper())
        if len(path) < 3:
            project, dataset = self._get_defaults()
            prefix = dataset if len(path) == 1 else project and (project,)
            if not prefix:
                return None
            path = (*prefix, *path)
        return names.make_table_dataset(path[0], path[1], ".".join(path[2:]))

    def _qualify_metadata_view(self, prefix: NamePath, view_name: str) -> Dataset | None:
        """Qualify `prefix.INFORMATION_SCHEMA.view_name`. A one-part `prefix` is a project, a dataset or a region."""
        project, dataset = self._get_defaults()
        is_project_level = view_name.startswith("SCHEMATA")
        if not prefix and dataset and not is_project_level:
            prefix = dataset
        elif len(prefix) < 2:
            qualifier = prefix[0] if prefix else ""
            if not qualifier or qualifier.lower().startswith("region-") or not (is_project_level or "-" in qualifier):
                if project is None:
                    return None
                prefix = (project, *prefix)
        return Dataset(names.BIGQUERY_NAMESPACE, ".".join((*prefix, "INFORMATION_SCHEMA", view_name)))

    def resolve_table_ref(self, path: NamePath, *, temporary: bool = False) -> Dataset | str | None:
        """Return the persistent table `path`, the key of the temporary table `path`, or None if it is unqualified."""
        if len(path) > 1 and path[-2].upper() == "_SESSION":
            return path[-1]
        if len(path) == 1 and (temporary or path[0] in self.state.temporary_tables):
            return path[0]
        mapped_datasets = self.script_context.tables.get(path[0], ()) if len(path) == 1 else ()
        if len(mapped_datasets) == 1 and mapped_datasets[0].namespace == names.BIGQUERY_NAMESPACE:
            dataset: Dataset | None = mapped_datasets[0]
        else:
            dataset = self.qualify_path(path)
            if dataset and len(path) == 1 and self.has_unknown_temporary_tables and self.get_schema(dataset) is None:
                return path[0]
        if dataset is None:
            return None
        if correct_table_name := self.script_context.correct_table_name:
            dataset = correct_table_name(dataset, len(path))
        is_temporary = names.is_temporary_table(dataset) or self.script_context.is_staging_table(dataset)
        return dataset.name if is_temporary else dataset

    def get_schema(self, dataset: Dataset) -> Schema | None:
        schemas = self.state.schemas
        return schemas[dataset] if dataset in schemas else self.script_context.get_schema(dataset)

    def get_routine_key(self, path: NamePath, *, temporary: bool = False) -> str | None:
        """Return the key of the routine `path` in `SessionState.routines`, or None if it cannot be qualified."""
        if len(path) == 1 and (temporary or path[0].lower() in self.state.routines):
            return path[0].lower()
        dataset = self.qualify_path(path)
        return dataset and dataset.name

    def find_routine(self, path: NamePath, *, is_builtin: bool = False) -> ResolvedRoutine | None:
        """Return the routine `path`. If it is unknown, add it to `opaque_routines` unless `is_builtin` is set."""
        key = self.get_routine_key(path)
        if key is None or key in self.state.routines:
            return self.state.routines.get(key or "")
        stored_routine = self.script_context.get_routine(key)
        routine = stored_routine and _parse_routine(stored_routine)
        if routine is None and not is_builtin:
            self.opaque_routines.add(key)
        return routine

    def merge_states(self, states: Sequence[SessionState], *, widen: bool = False) -> SessionState:
        """Return the state after any one of `states`.

        With `widen`, string values that differ become unknown, so that a loop reaches a fixed point.
        """
        result = states[0].copy()
        self.consume_budget(sum(state.entry_count for state in states[1:]) // 25)
        for state in states[1:]:
            branch_point = None if widen else object()
            for key, table in state.temporary_tables.items():
                if (previous_table := result.temporary_tables.setdefault(key, table)) is not table:
                    result.temporary_tables[key] = _merge_temporary_tables(previous_table, table)
            for key, variable in state.variables.items():
                default = ScriptVariable() if key.startswith("@@") else variable
                if (previous_variable := result.variables.setdefault(key, default)) is not variable:
                    result.variables[key] = _merge_variables(previous_variable, variable, branch_point)
            for key in result.variables.keys() - state.variables.keys():
                if key.startswith("@@"):
                    result.variables[key] = ScriptVariable()
            for key, routine in state.routines.items():
                other_routine = result.routines.get(key)
                is_conflict = other_routine and routine and other_routine.definition.sql != routine.definition.sql
                result.routines[key] = None if is_conflict else other_routine or routine
            for dataset in {**result.schemas, **state.schemas}:
                first_schema, second_schema = (
                    side.schemas[dataset] if dataset in side.schemas else self.script_context.get_schema(dataset)
                    for side in (result, state)
                )
                result.schemas[dataset] = _merge_schemas(first_schema, second_schema)
        return result


@lru_cache(maxsize=256)
def _parse_routine(routine: StoredRoutine) -> ResolvedRoutine | None:
    statements, _ = parse_script(TokenCursor(routine.sql))
    node = statements[0].node if statements else None
    if not isinstance(node, CreateRoutineStatement):
        return None
    return ResolvedRoutine(node, routine.project, is_local=False, in_string_literal=routine.from_dynamic_sql)


def _build_temporary_table(contents: TableContents) -> TemporaryTable:
    """Return the table with the `contents` that earlier scripts wrote."""
    tables = []
    for relation in contents.relations:
        if isinstance(relation, Schema):
            relation = Relation(SqlRow(KnownColumn(field.name, build_typed_value(field)) for field in relation.fields))
        assert isinstance(relation, Relation)
        tables.append(TemporaryTable(relation))
    return reduce(_merge_temporary_tables, tables or [TemporaryTable()])._replace(inputs=contents.inputs)


def _merge_temporary_tables(first: TemporaryTable, second: TemporaryTable) -> TemporaryTable:
    row = _merge_table_rows(first.relation.row, second.relation.row)
    row_sources = first.relation.row_sources | second.relation.row_sources
    return TemporaryTable(Relation(row, row_sources), first.inputs | second.inputs)


def _merge_table_rows(first: SqlRow, second: SqlRow) -> SqlRow:
    """Merge two versions of a table's row: by position if their columns are the same, and otherwise by name."""
    if list(first.values_by_name) == list(second.values_by_name):
        row, all_matched = merge_rows_by_position([first, second])
        if all_matched:
            return row
    columns: dict[str, tuple[str, list[SqlValue]]] = {}
    for name, value in (*first.known_columns, *second.known_columns):
        if name is not None:
            columns.setdefault(name.lower(), (name, []))[1].append(value)
    for row in (first, second):  # a column that only one row lists may be among the other row's unknown columns
        for key, (name, values) in columns.items():
            if key not in row.values_by_name and (candidates := row.find_candidates(key)):
                values.append(get_untyped_field(candidates[0].value, name) if len(candidates) == 1 else UNKNOWN_VALUE)
    # Columns are read by name, so the unknown columns of both rows are sources of any other name.
    unknown_values = [entry.value for entry in (*first.unknown_columns, *second.unknown_columns)]
    unknown_value = merge_values(unknown_values or [UNKNOWN_VALUE])
    known_columns = [KnownColumn(name, merge_values(values)) for name, values in columns.values()]
    return SqlRow([*known_columns, UnknownColumns(unknown_value, frozenset(columns), is_interleaved=True)])


def _merge_variables(first: ScriptVariable, second: ScriptVariable, branch_point: object | None) -> ScriptVariable:
    """Merge two values of a variable. Without a `branch_point`, their strings are widened."""
    if branch_point:
        strings = merge_strings(first.strings, second.strings, branch_point)
    else:
        strings = widen_strings(first.strings, second.strings)
    return ScriptVariable(merge_values([first.value, second.value]), first.inputs | second.inputs, strings)


def _merge_schemas(first: Schema | None, second: Schema | None) -> Schema | None:
    if first == second:
        return first
    if first and second:
        second_fields = set(second.fields)
        return Schema(tuple(field for field in first.fields if field in second_fields), is_complete=False)
    return Schema((first or second or Schema(())).fields, is_complete=False)
