"""Compute the expected lineage of a short script with the analyzer."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from tests.googlesql.analyzer import PSEUDO_COLUMNS, Catalog, build_user_function, get_analyzer
from tests.googlesql.tracer import Tracer
from tests.googlesql.values import StatementLineage


class ScriptCase(NamedTuple):
    """A script and the tables that it may read."""

    statements: Sequence[str]
    """The statement to check, after any CREATE FUNCTION and CREATE TEMP TABLE ... AS statements."""
    schemas: Mapping[str, Mapping[str, str]]
    """The column types of each table, keyed by `project.dataset.table`."""
    hidden_functions: Sequence[str] = ()
    """CREATE FUNCTION statements that only the analyzer receives."""

    @property
    def sql(self) -> str:
        return ";\n".join(self.statements)


def list_table_paths(table: str) -> list[tuple[str, ...]]:
    """Return the usual spellings of `table`. Each part of a path is one identifier."""
    project, dataset, name = table.split(".")
    return [(table,), (f"{dataset}.{name}",), (project, dataset, name), (dataset, name)]


def trace_script(case: ScriptCase) -> StatementLineage:
    """Return the lineage of the last statement of `case`. Raise `InvalidSqlError` or `UnsupportedNodeError`."""
    analyzer = get_analyzer()
    catalog = Catalog(
        {
            table: [(name, analyzer.parse_type(type_name)) for name, type_name in columns.items()]
            for table, columns in case.schemas.items()
        },
        pseudo_columns=[name for name in PSEUDO_COLUMNS if name in case.sql.upper()],
    )
    statements = [*case.hidden_functions, *case.statements]
    # With every table in `paths`, consecutive cases share one registered catalog.
    paths = [path for table in case.schemas for path in (*list_table_paths(table), table.split(".")[-1:])]
    for index, sql in enumerate(statements):
        catalog_id = analyzer.register_catalog(catalog, paths)
        node = analyzer.analyze_statement(sql, catalog_id)
        if node.kind == "CreateFunctionStmt" and index < len(statements) - 1:
            function = build_user_function(node, node.name_path, trace_body=index >= len(case.hidden_functions))
            catalog.functions[".".join(node.name_path).lower()] = function
            continue
        lineage = Tracer(analyzer, catalog, catalog_id).trace_statement(node)
        if index < len(statements) - 1:
            catalog.tables[lineage.target] = [(column.name, column.type) for column in lineage.columns]
            catalog.temporary_tables[lineage.target] = lineage
            paths.append(node.name_path)
    return lineage
