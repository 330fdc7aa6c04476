"""Generate random queries. A few are invalid, which the analyzer detects."""

import random
from collections import Counter
from collections.abc import Sequence
from itertools import count
from typing import NamedTuple

from tests.googlesql.expressions import ExpressionGenerator, Scope, expand_paths
from tests.googlesql.scripts import list_table_paths
from tests.googlesql.tables import (
    ALL_TYPES,
    ARRAY_TYPES,
    SCALAR_TYPES,
    SCHEMAS,
    TypedSql,
    format_struct_type,
    get_columns,
    get_element_type,
    get_fields,
)

_REUSED_ALIASES = ("id", "amount", "status", "name", "day", "rate", "sku", "city", "key", "value", "total")
_WIDER_TYPES = {"INT64": "NUMERIC", "NUMERIC": "FLOAT64", "DATE": "DATETIME"}


class GeneratedQuery(NamedTuple):
    sql: str
    columns: list[TypedSql]


class GeneratedSource(NamedTuple):
    """A FROM clause or one of its items."""

    sql: str
    columns: list[TypedSql]
    aliases: list[TypedSql]

    def build_scope(self, outer_scope: Scope = ()) -> list[TypedSql]:
        """Return the unambiguous names and paths of this source, and those of `outer_scope` that it does not hide."""
        name_counts = Counter(name for name, _ in self.columns)
        alias_names = {name for name, _ in self.aliases}
        columns = [column for column in self.columns if name_counts[column.sql] == 1 and column.sql not in alias_names]
        own_names = alias_names | name_counts.keys()
        outer_paths = [path for path in outer_scope if path.sql.partition(".")[0] not in own_names]
        return [*expand_paths([*self.aliases, *columns]), *outer_paths]

    def get_unique_columns(self) -> list[TypedSql]:
        name_counts = Counter(name for name, _ in self.columns)
        return [column for column in self.columns if name_counts[column.sql] == 1]


def join_names(columns: Sequence[TypedSql]) -> str:
    return ", ".join(name for name, _ in columns)


class QueryGenerator:
    """Generates the queries of one script."""

    def __init__(self, rng: random.Random) -> None:
        self.rng = rng
        self.expressions = ExpressionGenerator(rng, self._generate_one_column_query)
        self.named_tables: dict[str, list[TypedSql]] = {}
        """The columns of the visible CTEs and temporary tables."""
        self._name_counter = count(1)

    def flip_coin(self, probability: float = 0.5) -> bool:
        return self.rng.random() < probability

    def make_name(self, prefix: str) -> str:
        return f"{prefix}{next(self._name_counter)}"

    def sample_items(self, items: Sequence[TypedSql], max_count: int) -> list[TypedSql]:
        return self.rng.sample(items, min(len(items), self.rng.randint(1, max_count)))

    def spell_table(self, table: str) -> str:
        return ".".join(f"`{part}`" if "." in part else part for part in self.rng.choice(list_table_paths(table)))

    def generate_condition(self, scope: Scope, depth: int) -> str:
        return self.expressions.generate_expression("BOOL", scope, max(depth, 1))

    def generate_query(self, outer_scope: Scope, depth: int, types: Sequence[str] = ()) -> GeneratedQuery:
        """Return a query with distinct column names. If `types` is not empty, the columns have those types."""
        choice = self.rng.random() if depth > 0 else 1
        if choice < 0.2:
            return self._generate_with_query(outer_scope, depth, types)
        if choice < 0.35:
            return self._generate_set_operation(outer_scope, depth - 1, types)
        if choice < 0.5 and not types:
            return self._generate_pipe_query(outer_scope, depth - 1)
        return self._generate_select(outer_scope, depth, types)

    def _generate_one_column_query(self, outer_scope: Scope, depth: int, type_name: str) -> str:
        if fields := get_fields(type_name):
            query = self._generate_select(outer_scope, depth, [field_type for _, field_type in fields], names=fields)
            return query.sql.replace("SELECT", "SELECT AS STRUCT", 1).replace("STRUCT DISTINCT", "STRUCT", 1)
        return self.generate_query(outer_scope, depth, [type_name]).sql

    def _generate_with_query(self, outer_scope: Scope, depth: int, types: Sequence[str]) -> GeneratedQuery:
        outer_tables = dict(self.named_tables)
        is_recursive = not outer_scope and self.flip_coin(0.15)
        ctes = []
        for _ in range(self.rng.randint(1, 3)):
            name = self.make_name("cte")
            sql, columns = self.generate_query((), depth - 1)
            if is_recursive and not ctes:
                scope = GeneratedSource(name, columns, []).build_scope()
                items = (self.expressions.generate_expression(type_name, scope, 0) for _, type_name in columns)
                sql = f"({sql}) UNION ALL SELECT {', '.join(items)} FROM {name}"
            ctes.append(f"{name} AS ({sql})")
            self.named_tables[name] = columns
        sql, columns = self._generate_select(outer_scope, depth - 1, types)
        self.named_tables = outer_tables
        return GeneratedQuery(f"WITH {'RECURSIVE ' * is_recursive}{', '.join(ctes)} {sql}", columns)

    def _generate_set_operation(self, outer_scope: Scope, depth: int, types: Sequence[str]) -> GeneratedQuery:
        rng = self.rng
        if not types and self.flip_coin(0.15):
            tables = [rng.choice(["acme.ds.refunds", "acme.ds.archive"]) for _ in range(2)]
            sql = " UNION ALL ".join(f"SELECT * FROM {self.spell_table(table)}" for table in tables)
            return GeneratedQuery(sql, get_columns(tables[0]))
        first_sql, columns = self.generate_query(outer_scope, depth, types)
        operator = "UNION ALL"
        if all(type_name in SCALAR_TYPES for _, type_name in columns):
            operator = rng.choice([operator, "UNION DISTINCT", "INTERSECT DISTINCT", "EXCEPT DISTINCT"])
        if not types and self.flip_coin(0.3):
            columns = [TypedSql(name, _WIDER_TYPES.get(type_name, type_name)) for name, type_name in columns]
        if types or self.flip_coin(0.7):
            other_sql, _ = self.generate_query(outer_scope, depth, [type_name for _, type_name in columns])
            return GeneratedQuery(f"({first_sql}) {operator} ({other_sql})", columns)
        template = rng.choice(
            ["{} BY NAME", "{} CORRESPONDING", "INNER {} BY NAME", "LEFT {} BY NAME", "FULL {} BY NAME"]
        )
        other_columns = rng.sample(columns, len(columns) if template == "{} BY NAME" else rng.randint(1, len(columns)))
        if template.startswith("INNER") or "CORRESPONDING" in template:
            columns = [column for column in columns if column in other_columns]
        elif template.startswith("FULL"):
            other_columns.append(TypedSql(self.make_name("c"), "STRING"))
            columns = [*columns, other_columns[-1]]
        other_sql, _ = self._generate_select(outer_scope, depth, [t for _, t in other_columns], names=other_columns)
        return GeneratedQuery(f"({first_sql}) {template.format(operator)} ({other_sql})", columns)

    def generate_table_source(self, outer_scope: Scope, depth: int, *, needs_alias: bool = False) -> GeneratedSource:
        """Return a table, CTE or subquery, with or without an alias."""
        implicit_alias = None
        if self.named_tables and self.flip_coin(0.6):
            implicit_alias = sql = self.rng.choice(list(self.named_tables))
            columns = self.named_tables[sql]
        elif depth > 0 and self.flip_coin(0.4):
            sql, columns = self.generate_query(outer_scope, depth - 1)
            sql = f"({sql})"
            if self.flip_coin(0.3):
                operator_sql, columns = self._generate_table_operator(columns)
                sql += f" {operator_sql}"
        else:
            table = self.rng.choice(list(SCHEMAS))
            sql, columns = self.spell_table(table), get_columns(table)
            implicit_alias = None if sql.endswith("`") else table.rpartition(".")[2]
        alias = implicit_alias
        if needs_alias or self.flip_coin(0.4):
            alias = self.make_name("t")
            sql += f"{self.rng.choice([' ', ' AS '])}{alias}"
        if sql[0] != "(" and "." in sql and self.flip_coin(0.03):
            sql += self.rng.choice([" FOR SYSTEM_TIME AS OF CURRENT_TIMESTAMP()", " TABLESAMPLE SYSTEM (5 PERCENT)"])
        return GeneratedSource(sql, columns, [TypedSql(alias, format_struct_type(columns))] if alias else [])

    def _generate_table_operator(self, columns: list[TypedSql]) -> GeneratedQuery:
        """Return a PIVOT, UNPIVOT or MATCH_RECOGNIZE operator for a table that has `columns`."""
        rng = self.rng
        first_column = rng.choice(columns)
        name = self.make_name("c")
        keys = [column for column in columns if column.type in ("STRING", "INT64", "BOOL", "DATE")]
        if keys and self.flip_coin(0.2):
            key, key_type = rng.choice(keys)
            return GeneratedQuery(
                f"MATCH_RECOGNIZE (PARTITION BY {key} ORDER BY {rng.choice(keys).sql} MEASURES "
                f"ANY_VALUE(head.{first_column.sql}) AS {name}, MATCH_NUMBER() AS {name}n, "
                f"MAX(CLASSIFIER()) AS {name}s PATTERN (head tail*) DEFINE head AS {key} IS NULL, tail AS TRUE)",
                [
                    TypedSql(key, key_type),
                    TypedSql(name, first_column.type),
                    TypedSql(f"{name}n", "INT64"),
                    TypedSql(f"{name}s", "STRING"),
                ],
            )
        if keys and all(column.type in SCALAR_TYPES for column in columns):
            key = rng.choice(keys)
            sort_key = rng.choice([first_column, *keys])
            literal, suffix = rng.choice(_PIVOT_VALUES[key.type])
            aggregate = f"ARRAY_AGG({first_column.sql} ORDER BY {sort_key.sql})"
            value_type = f"ARRAY<{first_column.type}>"
            if sort_key == first_column:
                aggregate, value_type = f"MAX({first_column.sql})", first_column.type
            return GeneratedQuery(
                f"PIVOT ({aggregate} AS {name} FOR {key.sql} IN ({literal}, NULL AS other))",
                [
                    *(column for column in columns if column not in (key, first_column, sort_key)),
                    *(TypedSql(f"{name}_{value_name}", value_type) for value_name in (suffix, "other")),
                ],
            )
        unpivoted = self.sample_items([column for column in columns if column.type == first_column.type], 3)
        is_numbered = self.flip_coin(0.3)
        items = ", ".join(column.sql + f" AS {index}" * is_numbered for index, column in enumerate(unpivoted))
        return GeneratedQuery(
            f"UNPIVOT {rng.choice(['', 'INCLUDE NULLS '])}({name} FOR {name}k IN ({items}))",
            [
                *(column for column in columns if column not in unpivoted),
                TypedSql(name, first_column.type),
                TypedSql(f"{name}k", "INT64" if is_numbered else "STRING"),
            ],
        )

    def _generate_unnest(self, scope: Scope) -> GeneratedSource:
        arrays = [path for path in scope if get_element_type(path.type)]
        if arrays and self.flip_coin(0.8):
            array_sql, array_type = self.rng.choice(arrays)
        else:
            array_type = self.rng.choice(ARRAY_TYPES)
            array_sql = self.expressions.generate_expression(array_type, scope, 0)
        element_type = get_element_type(array_type)
        columns = list(get_fields(element_type))
        if columns and self.flip_coin(0.4):
            return GeneratedSource(f"UNNEST({array_sql})", columns, [])
        alias = TypedSql(self.make_name("e"), element_type)
        is_path = array_sql[:1] == "t" and array_sql.replace(".", "").isalnum() and "." in array_sql
        sql = f"{array_sql if is_path and self.flip_coin() else f'UNNEST({array_sql})'} AS {alias.sql}"
        columns = columns or [alias]
        if self.flip_coin(0.25):
            columns.append(TypedSql(self.make_name("position"), "INT64"))
            sql += f" WITH OFFSET AS {columns[-1].sql}"
        return GeneratedSource(sql, columns, [alias])

    def _generate_join(self, left: GeneratedSource, outer_scope: Scope, depth: int) -> GeneratedSource:
        """Return the columns and aliases of `left` joined with another source, and the SQL of the JOIN clause."""
        is_unnest = self.flip_coin(0.35)
        if is_unnest:
            right = self._generate_unnest(left.build_scope(outer_scope))
        else:
            right = self.generate_table_source(outer_scope, depth, needs_alias=self.flip_coin(0.8))
        joined = GeneratedSource("", left.columns + right.columns, left.aliases + right.aliases)
        if is_unnest or self.flip_coin(0.1):
            return joined._replace(
                sql=f"{self.rng.choice(['CROSS', 'LEFT' if is_unnest else 'CROSS'])} JOIN {right.sql}"
            )
        sql = f"{self.rng.choice(['', 'INNER ', 'LEFT ', 'RIGHT OUTER ', 'FULL '])}JOIN {right.sql}"
        keys = [
            column for column in left.get_unique_columns() if column in right.columns and column.type in SCALAR_TYPES
        ]
        if keys and self.flip_coin(0.6):
            keys = self.sample_items(keys, 2)
            columns = keys + [column for column in joined.columns if column not in keys]
            return joined._replace(sql=f"{sql} USING ({join_names(keys)})", columns=columns)
        condition = self.expressions.fill_template("{INT64} = {INT64}", "BOOL", joined.build_scope(outer_scope), 0)
        return joined._replace(sql=f"{sql} ON {condition}")

    def generate_from_clause(self, outer_scope: Scope, depth: int) -> GeneratedSource:
        if self.flip_coin(0.4 if outer_scope else 0.03):
            return self._generate_unnest(outer_scope)
        source = self.generate_table_source(outer_scope, depth)
        for _ in range(self.rng.choice([0, 0, 0, 1, 1, 2])):
            joined = self._generate_join(source, outer_scope, depth)
            separator = ", " if joined.sql.startswith("CROSS") and self.flip_coin() else " "
            join_sql = joined.sql.removeprefix("CROSS JOIN ") if separator == ", " else joined.sql
            source = joined._replace(sql=source.sql + separator + join_sql)
            if ", " not in source.sql and self.flip_coin(0.1):
                source = source._replace(sql=f"({source.sql})")
        return source

    def _generate_star(self, source: GeneratedSource, scope: Scope) -> GeneratedQuery:
        """Return `*` or `struct.*`, with EXCEPT and REPLACE lists."""
        sql, columns = "*", source.columns
        structs = [path for path in scope if get_fields(path.type)]
        if structs and self.flip_coin():
            struct_sql, struct_type = self.rng.choice(structs)
            if self.flip_coin(0.3):
                struct_sql = f"({self.expressions.generate_expression(struct_type, scope, 1)})"
            sql, columns = f"{struct_sql}.*", get_fields(struct_type)
        unique_columns = GeneratedSource("", columns, []).get_unique_columns()
        excluded = [column for column in columns if column not in unique_columns]
        if unique_columns[1:] and self.flip_coin(0.3):
            excluded.append(self.rng.choice(unique_columns))
        if len(excluded) == len(columns):
            return GeneratedQuery(sql, columns)
        if excluded:
            sql += f" EXCEPT ({', '.join(dict.fromkeys(name for name, _ in excluded))})"
        columns = [column for column in columns if column not in excluded]
        if columns and self.flip_coin(0.25):
            name, type_name = self.rng.choice(columns)
            sql += f" REPLACE ({self.expressions.generate_expression(type_name, scope, 1)} AS {name})"
        return GeneratedQuery(sql, columns)

    def _name_item(self, item: TypedSql, columns: list[TypedSql], name: str | None = None) -> str:
        """Return `item` with an alias if it needs one, and append its column to `columns`."""
        used_names = {column.sql for column in columns}
        implicit_name = item.sql.rpartition(".")[2]
        is_path = all(part.isidentifier() and part.islower() for part in item.sql.split("."))
        if not name and is_path and implicit_name not in used_names and self.flip_coin(0.7):
            columns.append(TypedSql(implicit_name, item.type))
            return item.sql if "." in item.sql or self.flip_coin(0.9) else item.sql.upper()
        reused_name = self.rng.choice(_REUSED_ALIASES)
        name = name or (reused_name if reused_name not in used_names and self.flip_coin(0.2) else self.make_name("c"))
        columns.append(TypedSql(name, item.type))
        return f"{item.sql} AS {name}"

    def _choose_types(self, scope: Scope, max_count: int) -> list[str]:
        types = [*ALL_TYPES, *(type_name for _, type_name in scope)]
        return self.rng.choices(types, k=self.rng.randint(1, max_count))

    def _generate_select(
        self, outer_scope: Scope, depth: int, types: Sequence[str], names: Sequence[TypedSql] = ()
    ) -> GeneratedQuery:
        rng, expressions = self.rng, self.expressions
        source = self.generate_from_clause(outer_scope, depth)
        scope = source.build_scope(outer_scope if self.flip_coin() else ())
        is_aggregated = self.flip_coin(0.25)
        window_name = self.make_name("w") if not is_aggregated and self.flip_coin(0.05) else None
        items: list[str] = []
        columns: list[TypedSql] = []
        if not (types or is_aggregated) and self.flip_coin(0.35):
            star_sql, star_columns = self._generate_star(source, scope)
            items, columns = [star_sql], list(star_columns)
        key_positions = []
        for index, type_name in enumerate(types or self._choose_types(scope, 4)[bool(items) :]):
            keys = [path.sql for path in scope if path.type == type_name and type_name in SCALAR_TYPES]
            if is_aggregated and keys and self.flip_coin(0.4):
                sql = rng.choice(keys)
                key_positions.append(str(index + 1))
            elif is_aggregated:
                sql = expressions.generate_aggregate(type_name, scope, min(depth, 1))
            elif self.flip_coin(0.5 if window_name else 0.08):
                sql = expressions.generate_window_call(type_name, scope, window_name)
            else:
                sql = expressions.generate_expression(type_name, scope, rng.randint(0, min(depth + 1, 2)) - (depth < 0))
            items.append(self._name_item(TypedSql(sql, type_name), columns, names[index].sql if names else None))
        is_distinct = all(type_name in SCALAR_TYPES for _, type_name in columns) and self.flip_coin(0.1)
        clauses = [f"SELECT {'DISTINCT ' * is_distinct}{', '.join(items)} FROM {source.sql}"]
        if self.flip_coin(0.3):
            clauses.append(f"WHERE {self.generate_condition(scope, depth)}")
        if key_positions:
            template = rng.choice(["{}", "{}", "ALL", "ROLLUP ({})", "CUBE ({})", "GROUPING SETS (({}), ())"])
            clauses.append(f"GROUP BY {template.format(', '.join(key_positions))}")
            clauses += ["HAVING COUNT(*) > 1"] * self.flip_coin(0.2)
        elif not is_aggregated and self.flip_coin(0.08):
            clauses.append(f"QUALIFY {expressions.generate_window_call('INT64', scope)} = 1")
        if window_name:
            clauses.append(expressions.fill_template(f"WINDOW {window_name} AS (ORDER BY {{ANY}})", "", scope, 0))
        if columns and columns[0].type in SCALAR_TYPES and self.flip_coin(0.15):
            clauses.append(f"ORDER BY {rng.choice(['1', columns[0].sql])} DESC NULLS LAST LIMIT 10")
        return GeneratedQuery(" ".join(clauses), columns)

    def _generate_pipe_query(self, outer_scope: Scope, depth: int) -> GeneratedQuery:
        source = self.generate_table_source(outer_scope, depth)
        steps = [f"FROM {source.sql}"]
        for _ in range(self.rng.randint(0, 4)):
            source = self._generate_pipe_operator(source, outer_scope, depth)
            steps.append(source.sql)
        columns = source.get_unique_columns()
        if columns != source.columns:
            steps.append(f"SELECT {join_names(columns)}")
        return GeneratedQuery(" |> ".join(steps), columns)

    def _generate_pipe_operator(self, source: GeneratedSource, outer_scope: Scope, depth: int) -> GeneratedSource:
        """Return the SQL of one pipe operator, and the columns and aliases after applying it to `source`."""
        expressions = self.expressions
        scope = source.build_scope(outer_scope)
        unique_columns = source.get_unique_columns()
        operator = self.rng.choice(_PIPE_OPERATORS) if unique_columns == source.columns else "SELECT"
        columns = list(source.columns) if operator == "EXTEND" else []
        column = self.rng.choice(source.columns)
        match operator:
            case "SELECT" | "EXTEND":
                types = self._choose_types(scope, 3)
                values = [TypedSql(expressions.generate_expression(t, scope, 1), t) for t in types]
                sql = f"{operator} {', '.join(self._name_item(value, columns) for value in values)}"
                return GeneratedSource(sql, columns, source.aliases if operator == "EXTEND" else [])
            case "AGGREGATE":
                keys = self.sample_items([path for path in source.build_scope() if path.type in SCALAR_TYPES], 2)
                key_sql = ", ".join(self._name_item(key, columns) for key in keys)
                aggregate = TypedSql(expressions.generate_aggregate(column.type, scope, 1), column.type)
                sql = f"AGGREGATE {self._name_item(aggregate, columns)}" + f" GROUP BY {key_sql}" * bool(keys)
                return GeneratedSource(sql, columns, [])
            case "SET":
                return source._replace(
                    sql=f"SET {column.sql} = {expressions.generate_expression(column.type, scope, 1)}"
                )
            case "DROP" if source.columns[1:]:
                return source._replace(sql=f"DROP {column.sql}", columns=[c for c in source.columns if c != column])
            case "RENAME":
                renamed = TypedSql(self.make_name("c"), column.type)
                columns = [renamed if other == column else other for other in source.columns]
                return source._replace(sql=f"RENAME {column.sql} AS {renamed.sql}", columns=columns)
            case "AS":
                alias = TypedSql(self.make_name("t"), format_struct_type(source.columns))
                return GeneratedSource(f"AS {alias.sql}", source.columns, [alias])
            case "JOIN":
                return self._generate_join(source, outer_scope, depth)
            case "UNION":
                other_sql, _ = self.generate_query(outer_scope, 0, [type_name for _, type_name in source.columns])
                return GeneratedSource(f"UNION ALL ({other_sql}){',' * self.flip_coin(0.2)}", source.columns, [])
            case "PIVOT":
                return GeneratedSource(*self._generate_table_operator(source.columns), [])
        template = self.rng.choice(["WHERE {BOOL}", "ORDER BY {ANY}", "LIMIT 5", "TABLESAMPLE SYSTEM (1 PERCENT)"])
        aliases = [] if template.startswith("LIMIT") else source.aliases
        return source._replace(sql=expressions.fill_template(template, "", scope, 1), aliases=aliases)


_PIPE_OPERATORS = ("SELECT", "EXTEND", "AGGREGATE", "SET", "DROP", "RENAME", "AS", "JOIN", "UNION", "PIVOT", "WHERE")
_PIVOT_VALUES = {
    "STRING": [("'paid'", "paid"), ("''", "_empty_string_value"), ("'a b' AS ab", "ab"), ("'2024'", "2024")],
    "INT64": [("1", "1"), ("-2", "minus_2"), ("0x10", "16"), ("NULL", "NULL")],
    "BOOL": [("TRUE", "TRUE"), ("false", "FALSE")],
    "DATE": [("DATE '2024-03-01'", "2024_03_01"), ("'2024-3-1'", "2024_03_01")],
}
"""For each key type: PIVOT values, each with the suffix of its column name."""
