"""Generate seeded random statements that the analyzer accepts."""

import random
from collections.abc import Iterator
from contextlib import suppress

from tests.googlesql.analyzer import InvalidSqlError
from tests.googlesql.comparison import ExpectedLineage, summarize_lineage
from tests.googlesql.expressions import expand_paths
from tests.googlesql.queries import GeneratedSource, QueryGenerator, join_names
from tests.googlesql.scripts import ScriptCase, trace_script
from tests.googlesql.tables import ALL_TYPES, SCHEMAS, TypedSql, format_struct_type, get_columns


def generate_valid_cases(seed: int | str) -> Iterator[tuple[ScriptCase, ExpectedLineage]]:
    """Yield an endless sequence of valid cases, each with the analyzer's lineage."""
    rng = random.Random(seed)
    while True:
        case = generate_case(rng)
        with suppress(InvalidSqlError):
            yield case, summarize_lineage(trace_script(case))


def generate_case(rng: random.Random) -> ScriptCase:
    """Return a script over the tables in `SCHEMAS`. It is usually valid."""
    generator = QueryGenerator(rng)
    statements = []
    if generator.flip_coin(0.02):
        statements.append(_generate_function(generator))
    if generator.flip_coin(0.02):
        sql, generator.named_tables["staged"] = generator.generate_query((), 1)
        statements.append(f"CREATE TEMP TABLE staged AS {sql}")
    generate_statement = rng.choice([_generate_create] * 7 + [_generate_insert, _generate_update, _generate_merge])
    return ScriptCase([*statements, generate_statement(generator)], SCHEMAS)


def _generate_function(generator: QueryGenerator) -> str:
    """Return a CREATE FUNCTION statement, and make later expressions call the function."""
    rng = generator.rng
    result_type = rng.choice(ALL_TYPES)
    parameters = [TypedSql("first_input", result_type), TypedSql("second_input", rng.choice(ALL_TYPES))]
    body = generator.expressions.generate_expression(result_type, expand_paths(parameters), 1)
    generator.expressions.user_functions[result_type] = [f"compute({{T}}, {{{parameters[1].type}}})"]
    declarations = ", ".join(f"{name} {type_name}" for name, type_name in parameters)
    return (
        f"CREATE TEMP FUNCTION compute({declarations}){f' RETURNS {result_type}' * generator.flip_coin()} AS ({body})"
    )


def _generate_create(generator: QueryGenerator) -> str:
    sql, columns = generator.generate_query((), generator.rng.choice([0, 0, 1, 1, 1, 2]))
    renamed_columns = [TypedSql(f"out{index}", type_name) for index, (_, type_name) in enumerate(columns)]
    prefixes = [
        "",
        "CREATE TABLE ds.result AS ",
        "CREATE OR REPLACE TABLE `acme.ds.result` OPTIONS (description = 'x') AS ",
        "CREATE VIEW IF NOT EXISTS acme.ds.result AS ",
        f"CREATE VIEW ds.result ({join_names(renamed_columns)}) AS ",
        f"CREATE TABLE ds.result ({', '.join(f'{name} {type_name}' for name, type_name in renamed_columns)}) AS ",
    ]
    return generator.rng.choice(prefixes) + sql


def _choose_target(generator: QueryGenerator) -> GeneratedSource:
    table = generator.rng.choice(list(SCHEMAS))
    columns = get_columns(table)
    return GeneratedSource(generator.spell_table(table), columns, [TypedSql("target", format_struct_type(columns))])


def _generate_insert(generator: QueryGenerator) -> str:
    target = _choose_target(generator)
    columns = generator.sample_items(target.columns, 4) if generator.flip_coin(0.7) else target.columns
    column_list = "" if columns is target.columns else f"({join_names(columns)}) "
    if generator.flip_coin(0.15):
        source = f"VALUES {_generate_values(generator, columns, [])}, {_generate_values(generator, columns, [])}"
    else:
        source = generator.generate_query((), 1, [type_name for _, type_name in columns]).sql
    return f"INSERT {'INTO ' * generator.flip_coin()}{target.sql} {column_list}{source}"


def _generate_values(generator: QueryGenerator, columns: list[TypedSql], scope: list[TypedSql]) -> str:
    return f"({', '.join(generator.expressions.generate_expression(type_name, scope, 1) for _, type_name in columns)})"


def _generate_assignments(generator: QueryGenerator, target: GeneratedSource, scope: list[TypedSql]) -> str:
    paths = [generator.rng.choice(expand_paths([column])) for column in generator.sample_items(target.columns, 3)]
    generate_expression = generator.expressions.generate_expression
    return ", ".join(
        f"{'target.' * generator.flip_coin(0.3)}{path} = {generate_expression(type_name, scope, 1)}"
        for path, type_name in paths
    )


def _build_joined_scope(target: GeneratedSource, source: GeneratedSource) -> list[TypedSql]:
    return GeneratedSource("", target.columns + source.columns, target.aliases + source.aliases).build_scope()


def _generate_update(generator: QueryGenerator) -> str:
    """Return an UPDATE or a DELETE."""
    target = _choose_target(generator)
    if generator.flip_coin(0.2):
        return f"DELETE FROM {target.sql} AS target WHERE {generator.generate_condition(target.build_scope(), 2)}"
    source = generator.generate_from_clause((), 1) if generator.flip_coin() else GeneratedSource("", [], [])
    scope = _build_joined_scope(target, source)
    return (
        f"UPDATE {target.sql} target SET {_generate_assignments(generator, target, scope)} "
        f"{source.sql and f'FROM {source.sql} '}WHERE {generator.generate_condition(scope, 1)}"
    )


def _generate_merge(generator: QueryGenerator) -> str:
    target = _choose_target(generator)
    source = generator.generate_table_source((), 1, needs_alias=True)
    columns = generator.sample_items(target.columns, 4)
    values = f"VALUES {_generate_values(generator, columns, source.build_scope())}"
    if generator.flip_coin(0.25):
        sql, source_columns = generator.generate_query((), 1, [type_name for _, type_name in columns])
        source, values = GeneratedSource(f"({sql})", source_columns, []), "ROW"
    scope = _build_joined_scope(target, source)
    clauses = [
        f"WHEN MATCHED AND {generator.generate_condition(scope, 1)} THEN DELETE",
        f"WHEN MATCHED THEN UPDATE SET {_generate_assignments(generator, target, scope)}",
        f"WHEN NOT MATCHED THEN INSERT ({join_names(columns)}) {values}",
        f"WHEN NOT MATCHED BY SOURCE THEN UPDATE SET {_generate_assignments(generator, target, target.build_scope())}",
    ]
    chosen_clauses = [clause for clause in clauses if generator.flip_coin(0.6)] or clauses
    condition = generator.generate_condition(scope, 1)
    return f"MERGE {target.sql} AS target USING {source.sql} ON {condition} {' '.join(chosen_clauses)}"
