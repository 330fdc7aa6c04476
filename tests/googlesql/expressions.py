"""Generate random expressions of a requested type."""

import random
import re
from collections.abc import Callable, Sequence

from tests.googlesql import functions
from tests.googlesql.tables import ADDRESS, ITEM, SCALAR_TYPES, TypedSql, get_element_type, get_fields

Scope = Sequence[TypedSql]
"""The names and paths that an expression may reference."""
SubqueryFactory = Callable[[Scope, int, str], str]
"""Returns a one-column query for an outer scope, a maximum depth and a column type."""

_PLACEHOLDER = re.compile(r"\{([^{}]+)\}")


def expand_paths(references: Scope) -> list[TypedSql]:
    """Return `references` and the paths of all their struct fields."""
    paths = list(references)
    for sql, type_name in paths:  # The loop also visits the paths that it appends.
        paths += [TypedSql(f"{sql}.{name}", field_type) for name, field_type in get_fields(type_name)]
    return paths


class ExpressionGenerator:
    def __init__(self, rng: random.Random, generate_subquery: SubqueryFactory) -> None:
        self.rng = rng
        self.generate_subquery = generate_subquery
        self.user_functions: dict[str, list[str]] = {}
        """Call templates for the script's own functions, by result type."""

    def fill_template(self, template: str, type_name: str, scope: Scope, depth: int) -> str:
        """Replace each placeholder in `template` with an expression. `{T}` has the type `type_name`."""

        def replace_placeholder(match: re.Match[str]) -> str:
            if match[1] == "TYPE":
                return type_name
            if match[1] in ("ANY", "ROW"):
                return self.generate_expression(
                    self.rng.choice(SCALAR_TYPES if match[1] == "ANY" else (ADDRESS, ITEM)), scope, depth
                )
            operand_type = {"T": type_name, "T[]": f"ARRAY<{type_name}>"}.get(match[1], match[1])
            return self.generate_expression(operand_type, scope, depth)

        return _PLACEHOLDER.sub(replace_placeholder, template)

    def generate_expression(self, type_name: str, scope: Scope, depth: int) -> str:
        rng = self.rng
        references = [sql for sql, reference_type in scope if reference_type == type_name]
        if references and rng.random() < (0.5 if depth > 0 else 0.9):
            return rng.choice(references)
        element_type = get_element_type(type_name)
        if depth <= 0 and type_name in functions.LITERALS:
            return rng.choice(functions.LITERALS[type_name])
        if depth < 0:
            return f"CAST(NULL AS {type_name})"
        choice = rng.random()
        if depth > 0 and choice < 0.2:
            return self._generate_subquery_expression(type_name, scope, depth - 1)
        if choice < 0.35:
            templates = self.user_functions.get(type_name) or functions.GENERIC_FUNCTIONS
        elif element_type and (choice < 0.8 or type_name not in functions.FUNCTIONS):
            return self.fill_template(rng.choice(functions.ARRAY_FUNCTIONS), element_type, scope, depth - 1)
        elif choice < 0.42:
            templates = functions.ELEMENT_FUNCTIONS
        elif fields := get_fields(type_name):
            templates = [
                f"STRUCT({', '.join(f'{{{field_type}}} AS {name}' for name, field_type in fields)})",
                f"{type_name}({', '.join(f'{{{field_type}}}' for _, field_type in fields)})",
            ]
        else:
            templates = functions.FUNCTIONS[type_name]
        return self.fill_template(rng.choice(templates), type_name, scope, depth - 1)

    def _generate_subquery_expression(self, type_name: str, scope: Scope, depth: int) -> str:
        if element_type := get_element_type(type_name):
            return f"ARRAY({self.generate_subquery(scope, depth, element_type)})"
        if type_name != "BOOL":
            return f"({self.generate_subquery(scope, depth, type_name)})"
        operator = self.rng.choice(["EXISTS", f"{self.generate_expression('INT64', scope, 0)} IN"])
        return f"({operator} ({self.generate_subquery(scope, depth, 'INT64')}))"

    def generate_aggregate(self, type_name: str, scope: Scope, depth: int) -> str:
        if element_type := get_element_type(type_name):
            template = self.rng.choice(["ARRAY_AGG({T})", "ARRAY_AGG({T} ORDER BY {ANY})", "ARRAY_CONCAT_AGG({T[]})"])
            return self.fill_template(template, element_type, scope, depth)
        templates = functions.GENERIC_AGGREGATES + functions.AGGREGATES.get(type_name, []) * 2
        return self.fill_template(self.rng.choice(templates), type_name, scope, depth)

    def generate_window_call(self, type_name: str, scope: Scope, window_name: str | None = None) -> str:
        call = self.rng.choice(functions.GENERIC_WINDOW_FUNCTIONS + functions.WINDOW_FUNCTIONS.get(type_name, []))
        window = window_name or self.rng.choice(["(ORDER BY {ANY})", "(PARTITION BY {STRING} ORDER BY {ANY} DESC)"])
        if call.startswith(("SUM", "AVG", "LAST_VALUE")) and not window_name:
            window = f"{window[:-1]} ROWS BETWEEN 2 PRECEDING AND CURRENT ROW)"
        return self.fill_template(f"{call} OVER {window}", type_name, scope, 0)
