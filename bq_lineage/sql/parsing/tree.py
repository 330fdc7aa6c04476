"""Syntax tree nodes for expressions and queries."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, TypeAlias

from bq_lineage.model import SchemaField

NamePath = tuple[str, ...]
PARENTHESIS_FREE_FUNCTIONS = {f"current_{name}": name.upper() for name in ("date", "time", "datetime", "timestamp")}
"""The return types of the functions that can be called without parentheses, and so are parsed as a `NameRef`."""


class NameRef(NamedTuple):
    """A reference to a column, alias or variable, followed by any field names."""

    path: NamePath
    line: int | None = None


class MemberKey(NamedTuple):
    """The field name in `f(x).field`, used as the `key` of a `Subscript`."""

    name: str


class Constant(NamedTuple):
    """A literal. `token_texts` contains the source text of its tokens, including quotes."""

    type: str
    token_texts: tuple[str, ...] = ()


NULL = Constant("NULL")
TRUE = Constant("BOOL", ("TRUE",))
FALSE = Constant("BOOL")
ZERO = Constant("INT64", ("0",))
"""The left operand of a prefix operator, as in `-x`."""


class QueryParameter(NamedTuple):
    """A parameter. `key` is `@name` or `@@name` in lower case, the index of a `?`, or `PLACEHOLDER`."""

    key: str | int


class Subquery(NamedTuple):
    query: Query
    kind: Literal["SCALAR", "ARRAY", "EXISTS"]


class WindowSpec(NamedTuple):
    """A window. `base` is the named window that it extends, and `keys` are its partition and sort keys."""

    base: str | None
    keys: list[Expression]


@dataclass(slots=True)
class FunctionSpec:
    """A function call without its arguments. Constructors are calls too, and an array literal has the name `[`."""

    name: str
    path: NamePath = ()
    type: SchemaField | None = None
    aliases: dict[int, str] = field(default_factory=dict)
    """Argument names, keyed by argument index."""
    modifier_keys: list[tuple[str, Expression]] = field(default_factory=list)
    """The expressions that sort, filter or group an aggregate's rows, each with its transformation subtype."""
    window: WindowSpec | None = None


class FunctionCall(NamedTuple):
    function: FunctionSpec
    arguments: list[Expression]


class Operation(NamedTuple):
    """A chain of operators of one precedence level.

    `kind` is LOGIC, COMPARISON, CONCATENATION or ARITHMETIC. `operators[i]` joins `operands[i]` and `operands[i + 1]`.
    """

    kind: str
    operands: list[Expression]
    operators: list[str]


class CaseExpression(NamedTuple):
    conditions: list[Expression]
    results: list[Expression]


class Subscript(NamedTuple):
    operand: Expression
    key: Expression


class TupleExpression(NamedTuple):
    """A parenthesized list of values, such as `(a, b)`."""

    values: list[Expression]


class Lambda(NamedTuple):
    parameters: list[Expression]
    body: Expression


Expression: TypeAlias = (
    NameRef
    | MemberKey
    | Constant
    | QueryParameter
    | Subquery
    | FunctionCall
    | Operation
    | CaseExpression
    | Subscript
    | TupleExpression
    | Lambda
)


def walk_expression(expression: Expression) -> Iterator[Expression]:
    """Yield `expression` and all its descendants, without entering subqueries."""
    pending = [expression]
    while pending:
        yield (node := pending.pop())
        match node:
            case FunctionCall(function, arguments):
                pending += arguments
                if function.modifier_keys:
                    pending += [key for _, key in function.modifier_keys]
            case Operation(_, children) | TupleExpression(children):
                pending += children
            case CaseExpression(conditions, results):
                pending += conditions + results
            case Subscript(operand, key):
                pending += (operand, key)
            case Lambda(_, body):
                pending.append(body)


def find_name_refs(expression: Expression) -> Iterator[NameRef]:
    """Yield the name references in `expression`, without entering subqueries."""
    return (node for node in walk_expression(expression) if isinstance(node, NameRef))


def get_implicit_name(node: Expression) -> str | None:
    """Return the column or field name that `node` gets when it has no alias."""
    if isinstance(node, NameRef):
        name = node.path[-1]
        return None if "_" in name and len(node.path) == 1 and name.lower() in PARENTHESIS_FREE_FUNCTIONS else name
    if isinstance(node, Subscript) and isinstance(node.key, MemberKey):
        return node.key.name
    return None


def get_field_names(function: FunctionSpec, nodes: list[Expression]) -> list[str | None]:
    """Return the alias or implicit name of each of `nodes`, the arguments of `function`."""
    return [function.aliases.get(index) or get_implicit_name(node) for index, node in enumerate(nodes)]


def split_subscript_key(key: Expression) -> tuple[int, Expression]:
    """Return the index base and the index expression of `key`, such as `(1, i)` for `ORDINAL(i)`."""
    if isinstance(key, FunctionCall) and key.arguments and key.function.name.endswith(("OFFSET", "ORDINAL")):
        return int(key.function.name.endswith("ORDINAL")), key.arguments[0]
    return 0, key


class SelectItem(NamedTuple):
    """An expression in a column list, with its alias."""

    expression: Expression
    alias: str | None = None


class Star(NamedTuple):
    """`*` or `operand.*`, with its EXCEPT and REPLACE lists."""

    operand: Expression | None
    except_names: list[str]
    replacements: list[SelectItem]
    line: int | None = None


@dataclass(slots=True)
class Select:
    """A SELECT with its clauses, or the SELECT pipe operator."""

    items: list[SelectItem | Star]
    select_as: str | None = None
    """STRUCT for SELECT AS STRUCT, or VALUE for SELECT AS VALUE."""
    source: FromClause | None = None
    where: Expression | None = None
    groups: list[SelectItem] = field(default_factory=list)
    group_all: bool = False
    filters: list[Expression] = field(default_factory=list)
    """The HAVING and QUALIFY conditions."""
    windows: dict[str, WindowSpec] = field(default_factory=dict)
    order: list[Expression] = field(default_factory=list)
    is_distinct: bool = False

    def iter_expressions(self) -> Iterator[Expression]:
        """Yield the expressions of the select list, grouping keys, conditions and sort keys."""
        item_expressions = (item.expression for item in (*self.items, *self.groups) if isinstance(item, SelectItem))
        join_conditions = (join.on for join in self.source.joins) if self.source else ()
        return (
            part
            for part in (*item_expressions, *join_conditions, self.where, *self.filters, *self.order)
            if part is not None
        )


class TablePath(NamedTuple):
    path: NamePath
    may_be_array: bool = False
    """The path has dots outside quotes, so it may refer to an array field of an earlier table."""
    is_quoted_as_whole: bool = False
    """The last part is quoted together with another part, so BigQuery does not use it as the implicit alias."""


class ModelPath(NamedTuple):
    path: NamePath


class Unnest(NamedTuple):
    array: Expression


class TableFunctionArgument(NamedTuple):
    name: str | None
    value: TablePath | ModelPath | Expression


class TableFunctionCall(NamedTuple):
    path: NamePath
    arguments: list[TableFunctionArgument]


class FromItem(NamedTuple):
    source: TablePath | Query | Unnest | TableFunctionCall | FromClause
    alias: str | None
    offset: str | None
    steps: list[QueryStep]
    lateral: bool = False
    as_of: Expression | None = None


class Join(NamedTuple):
    item: FromItem
    join_type: str | None = None
    on: Expression | None = None
    using: tuple[str, ...] = ()


class FromClause(NamedTuple):
    joins: list[Join]
    """The first entry is the leftmost table, and has only `item` set."""


class Cte(NamedTuple):
    name: str
    query: Query
    token_count: int
    table_names: list[str]
    """The single-part table names in `query`, in lower case."""


class WithClause(NamedTuple):
    ctes: list[Cte]
    recursive: bool


class SetOperation(NamedTuple):
    operator: str
    column_matching: str | None
    """None to match columns by position. To match by name, which columns are kept: STRICT, INNER, LEFT or FULL."""
    names: tuple[str, ...]
    queries: list[Query]


class FilterOrSortStep(NamedTuple):
    """A step that filters or sorts rows. `subtype` is FILTER or SORT."""

    subtype: str
    expressions: list[Expression]


class ExtendStep(NamedTuple):
    items: list[SelectItem | Star]
    windows: dict[str, WindowSpec]


class AggregateStep(NamedTuple):
    items: list[SelectItem | Star]
    groups: list[SelectItem]
    has_grouping_sets: bool = False


class SetOrDropStep(NamedTuple):
    """The SET or DROP pipe operator, which acts like `* REPLACE` or `* EXCEPT` but keeps the table aliases."""

    star: Star


class RenameStep(NamedTuple):
    names: dict[str, str]


class AliasStep(NamedTuple):
    name: str


class PivotStep(NamedTuple):
    aggregates: list[SelectItem]
    key: Expression
    values: list[SelectItem]


class UnpivotStep(NamedTuple):
    values: list[str]
    label: str
    groups: list[list[NamePath]]
    label_type: str


class MatchRecognizeStep(NamedTuple):
    partitions: list[SelectItem]
    order: list[Expression]
    measures: list[SelectItem]
    definitions: list[tuple[str, Expression]]


QueryStep: TypeAlias = (
    Select
    | Join
    | WithClause
    | SetOperation
    | FilterOrSortStep
    | ExtendStep
    | AggregateStep
    | SetOrDropStep
    | RenameStep
    | AliasStep
    | PivotStep
    | UnpivotStep
    | MatchRecognizeStep
    | TableFunctionCall
)


class Query(NamedTuple):
    """A query: `first` produces a table, and the set operations and pipe operators in `steps` apply in order."""

    ctes: WithClause | None
    first: Select | FromClause | Query
    steps: list[QueryStep]
