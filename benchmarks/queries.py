"""Generate varied GoogleSQL queries that are typical of a warehouse, each with the schema of its result.

>>> generator = QueryGenerator(random.Random(1))
>>> tables = generator.generate_source_tables(3)
>>> sql, table = generator.generate_query("acme.marts.daily", tables)
"""

import random
from typing import NamedTuple

_NOUNS = "order customer product session invoice shipment campaign account device store refund ticket".split()  # noqa: SIM905
_NAME_SUFFIXES_BY_TYPE = {
    "INT64": ("id", "count", "rank", "quantity"),
    "NUMERIC": ("amount", "price", "cost", "rate"),
    "STRING": ("name", "status", "code", "channel", "country"),
    "TIMESTAMP": ("created_at", "updated_at", "seen_at"),
}
_PARAMS_TYPE = "ARRAY<STRUCT<key STRING, value STRUCT<text STRING, number INT64>>>"
_ADDRESS_TYPE = "STRUCT<city STRING, zip STRING>"
_EXPRESSIONS = {
    "INT64": (
        "{INT64} + {n}",
        "COALESCE({INT64}, {INT64}, 0)",
        "TIMESTAMP_DIFF({TIMESTAMP}, {TIMESTAMP}, HOUR)",
        "SAFE_CAST({STRING} AS INT64)",
        "EXTRACT(MONTH FROM {TIMESTAMP})",
        "ROW_NUMBER() OVER (PARTITION BY {STRING} ORDER BY {TIMESTAMP} DESC)",
    ),
    "NUMERIC": (
        "ROUND({NUMERIC} * {INT64} / {n}, 2)",
        "SAFE_DIVIDE({NUMERIC}, NULLIF({NUMERIC}, 0))",
        "IF({STRING} = '{word}', {NUMERIC}, 0)",
        "SUM({NUMERIC}) OVER (PARTITION BY {INT64} ORDER BY {TIMESTAMP} ROWS BETWEEN {n} PRECEDING AND CURRENT ROW)",
    ),
    "STRING": (
        "LOWER(TRIM({STRING}))",
        "CONCAT({STRING}, '-', CAST({INT64} AS STRING))",
        "CASE WHEN {NUMERIC} > {n} THEN '{word}' WHEN {STRING} IS NULL THEN 'unknown' ELSE {STRING} END",
        "REGEXP_EXTRACT({STRING}, r'^{word}/(\\w+)')",
        "TO_HEX(SHA256({STRING}))",
        "JSON_VALUE({STRING}, '$.{word}')",
        "FORMAT_TIMESTAMP('%Y-%m', {TIMESTAMP})",
    ),
    "TIMESTAMP": (
        "TIMESTAMP_TRUNC({TIMESTAMP}, DAY)",
        "TIMESTAMP_ADD({TIMESTAMP}, INTERVAL {n} MINUTE)",
        "LAG({TIMESTAMP}) OVER (PARTITION BY {INT64} ORDER BY {TIMESTAMP})",
    ),
}
_CONDITIONS = (
    "{STRING} IN ('{word}', 'open', 'closed')",
    "{TIMESTAMP} >= TIMESTAMP_SUB(CURRENT_TIMESTAMP(), INTERVAL {n} DAY)",
    "{NUMERIC} BETWEEN 0 AND {n}",
    "{INT64} IS NOT NULL",
    "({STRING} NOT LIKE '{word}%' OR {INT64} > {n})",
)
_AGGREGATES = {
    "INT64": ("COUNT(*)", "COUNT(DISTINCT {STRING})", "COUNTIF({NUMERIC} > {n})"),
    "NUMERIC": ("SUM({NUMERIC})", "AVG({NUMERIC} * {INT64})"),
    "STRING": ("STRING_AGG({STRING}, ',' ORDER BY {TIMESTAMP})", "ANY_VALUE({STRING})"),
    "TIMESTAMP": ("MIN({TIMESTAMP})", "MAX({TIMESTAMP})"),
}


class Table(NamedTuple):
    name: str
    columns: dict[str, str]
    """Types by column name. There is at least one column of each scalar type."""


class _TemplateValues(dict):
    """Random template values: a column of that type for `{TYPE}`, a number for `{n}`, and a noun for `{word}`."""

    def __init__(self, rng: random.Random, tables: dict[str, Table]) -> None:
        self.rng = rng
        self.columns_by_type: dict[str, list[str]] = {}
        for prefix, table in tables.items():
            for name, column_type in table.columns.items():
                self.columns_by_type.setdefault(column_type, []).append(prefix + name)

    def __missing__(self, key: str) -> object:
        return self.rng.randint(1, 999) if key == "n" else self.rng.choice(self.columns_by_type.get(key, _NOUNS))

    def fill_template(self, templates: tuple[str, ...]) -> str:
        return self.rng.choice(templates).format_map(self)


class QueryGenerator:
    def __init__(self, rng: random.Random) -> None:
        self.rng = rng

    def generate_source_tables(self, count: int, dataset: str = "acme.raw") -> list[Table]:
        tables = []
        for index in range(count):
            columns: dict[str, str] = {}
            for column_type in self._choose_column_types(8, 24):
                columns[self._generate_column_name(column_type, columns)] = column_type
            if self.rng.random() < 0.3:
                columns |= {"params": _PARAMS_TYPE, "address": _ADDRESS_TYPE}
            tables.append(Table(f"{dataset}.{self.rng.choice(_NOUNS)}s_{index}", columns))
        return tables

    def generate_query(self, name: str, inputs: list[Table]) -> tuple[str, Table]:
        """Return a query of about 2 KB that reads all `inputs`, and its result as the table `name`."""
        ctes: list[str] = []

        def add_cte(step: tuple[str, dict[str, str]]) -> Table:
            cte = f"{self.rng.choice(_NOUNS)}_step_{len(ctes) + 1}"
            comment = f"  -- One row for each {self.rng.choice(_NOUNS)}\n" * (self.rng.random() < 0.3)
            ctes.append(f"{cte} AS (\n{comment}{step[0]}\n)")
            return Table(cte, step[1])

        generators = (
            self._generate_projection,
            self._generate_projection,
            self._generate_aggregation,
            self._generate_deduplication,
            self._generate_union,
            self._generate_select_star,
        )
        staged_tables = []
        for table in inputs:
            quoted_table = table._replace(name=f"`{table.name}`")
            staged_tables.append(
                add_cte(self.rng.choice(generators)(quoted_table)) if self.rng.random() < 0.6 else quoted_table
            )
        current_table = add_cte(self._generate_join(staged_tables)) if len(staged_tables) > 1 else staged_tables[0]
        if self.rng.random() < 0.4:
            current_table = add_cte(self.rng.choice(generators)(current_table))
        sql, columns = self.rng.choice(generators[:4])(current_table)
        return ("WITH " + ",\n".join(ctes) + "\n" if ctes else "") + sql, Table(name, columns)

    def _choose_column_types(self, min_count: int, max_count: int) -> list[str]:
        return [
            *_NAME_SUFFIXES_BY_TYPE,
            *self.rng.choices(
                list(_NAME_SUFFIXES_BY_TYPE), k=self.rng.randint(min_count, max_count) - len(_NAME_SUFFIXES_BY_TYPE)
            ),
        ]

    def _generate_column_name(self, column_type: str, existing_columns: dict[str, str]) -> str:
        name = f"{self.rng.choice(_NOUNS)}_{self.rng.choice(_NAME_SUFFIXES_BY_TYPE[column_type])}"
        return f"{name}_{len(existing_columns)}" if name in existing_columns else name

    def _generate_select_list(self, scope: _TemplateValues) -> tuple[str, dict[str, str]]:
        items = []
        columns = {}
        for column_type in self._choose_column_types(6, 14):
            column = scope[column_type]
            name = column.rpartition(".")[2]
            if name in columns or self.rng.random() < 0.4:
                name = self._generate_column_name(column_type, columns)
                column = f"{scope.fill_template(_EXPRESSIONS[column_type])} AS {name}"
            items.append(column)
            columns[name] = column_type
        if _PARAMS_TYPE in scope.columns_by_type:
            word = self.rng.choice(_NOUNS)
            items.append(
                f"(SELECT p.value.text FROM UNNEST({scope[_PARAMS_TYPE]}) AS p WHERE p.key = '{word}') AS param"
            )
            items.append(f"{scope[_ADDRESS_TYPE]}.city AS city")
            columns |= {"param": "STRING", "city": "STRING"} if not {"param", "city"} & set(columns) else {}
            items = items[: len(columns)]
        return "  SELECT\n    " + ",\n    ".join(items), columns

    def _generate_where(self, scope: _TemplateValues) -> str:
        conditions = [scope.fill_template(_CONDITIONS) for _ in range(self.rng.randint(0, 3))]
        return "\n  WHERE " + "\n    AND ".join(conditions) if conditions else ""

    def _generate_projection(self, table: Table) -> tuple[str, dict[str, str]]:
        scope = _TemplateValues(self.rng, {"": table})
        select, columns = self._generate_select_list(scope)
        return f"{select}\n  FROM {table.name}{self._generate_where(scope)}", columns

    def _generate_join(self, tables: list[Table]) -> tuple[str, dict[str, str]]:
        tables_by_prefix = {f"t{index}.": table for index, table in enumerate(tables)}
        scope = _TemplateValues(self.rng, tables_by_prefix)
        sql, columns = self._generate_select_list(scope)
        keys = [_TemplateValues(self.rng, {prefix: table})["INT64"] for prefix, table in tables_by_prefix.items()]
        sql += f"\n  FROM {tables[0].name} AS t0"
        for index, table in enumerate(tables[1:], 1):
            join_type = self.rng.choice(("", "LEFT ", "LEFT ", "FULL "))
            sql += f"\n  {join_type}JOIN {table.name} AS t{index} ON {keys[index]} = {keys[0]}"
        return sql + self._generate_where(scope), columns

    def _generate_aggregation(self, table: Table) -> tuple[str, dict[str, str]]:
        scope = _TemplateValues(self.rng, {"s.": table})
        keys = [scope["INT64"], scope["STRING"]]
        items = list(keys)
        columns = {keys[0][2:]: "INT64", keys[1][2:]: "STRING"}
        for column_type in self._choose_column_types(4, 8):
            name = self._generate_column_name(column_type, columns)
            items.append(f"{scope.fill_template(_AGGREGATES[column_type])} AS {name}")
            columns[name] = column_type
        select = ",\n    ".join(items)
        groups = self.rng.choice(("1, 2", ", ".join(keys)))
        return (
            f"  SELECT\n    {select}\n  FROM {table.name} AS s{self._generate_where(scope)}\n  GROUP BY {groups}",
            columns,
        )

    def _generate_deduplication(self, table: Table) -> tuple[str, dict[str, str]]:
        sql, columns = self._generate_projection(table)
        first_row_template = "ROW_NUMBER() OVER (PARTITION BY {INT64} ORDER BY {TIMESTAMP} DESC) = 1"
        condition = _TemplateValues(self.rng, {"": Table("", columns)}).fill_template((first_row_template,))
        return f"  SELECT * FROM (\n{sql}\n  )\n  QUALIFY {condition}", columns

    def _generate_union(self, table: Table) -> tuple[str, dict[str, str]]:
        scope = _TemplateValues(self.rng, {"": table})
        select, columns = self._generate_select_list(scope)
        second_select_list = ", ".join(scope[column_type] for column_type in columns.values())
        return f"{select}\n  FROM {table.name}\n  UNION ALL\n  SELECT {second_select_list} FROM {table.name}", columns

    def _generate_select_star(self, table: Table) -> tuple[str, dict[str, str]]:
        scope = _TemplateValues(self.rng, {"": table})
        dropped_column = scope["STRING"]
        added_column = self._generate_column_name("STRING", table.columns)
        columns = {name: column_type for name, column_type in table.columns.items() if name != dropped_column} | {
            added_column: "STRING"
        }
        value = scope.fill_template(_EXPRESSIONS["STRING"])
        return (
            f"  SELECT * EXCEPT ({dropped_column}), {value} AS {added_column}\n"
            f"  FROM {table.name}{self._generate_where(scope)}",
            columns,
        )
