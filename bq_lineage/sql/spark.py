"""Compute table-level lineage for Spark and Hive SQL. Column lineage is not computed."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import accumulate, groupby, pairwise
from typing import Any, NamedTuple

from sqlglot import Dialect, exp
from sqlglot.errors import SqlglotError
from sqlglot.tokenizer_core import Token, TokenType

from bq_lineage import names
from bq_lineage.model import Dataset, DatasetKind, Flow, LifecycleChange, UnresolvedItem
from bq_lineage.sql.limits import MAX_SCRIPT_CHARACTERS
from bq_lineage.sql.recursion import run_with_deep_stack

HIVE_NAMESPACE = "hive"
MAX_NESTING_DEPTH = 50
MAX_JOINS = 1000

_SPARK_DIALECT = Dialect.get_or_raise("spark")
_FILE_FORMATS = {"avro", "binaryfile", "csv", "delta", "json", "orc", "parquet", "text", "xml"}
_NO_LINEAGE_KEYWORDS = {"ADD", "ANALYZE", "CLEAR", "COMMENT", "DESC", "DESCRIBE", "EXPLAIN", "GRANT", "MSCK"}
_NO_LINEAGE_KEYWORDS |= {"OPTIMIZE", "REFRESH", "REPAIR", "RESET", "REVOKE", "SET", "SHOW", "UNCACHE", "VACUUM"}
_GENERATOR_FUNCTIONS = re.compile(r"range|(pos)?explode(_outer)?|inline(_outer)?|stack|json_tuple", re.IGNORECASE)
_TEMPORARY_VIEW_DEFINITION = re.compile(
    r"(?:create (?:or replace )?temp\w* view|cache (?:lazy )?table) (\w+)", re.IGNORECASE
)
_OPENING_TOKENS = {TokenType.L_PAREN, TokenType.L_BRACKET, TokenType.L_BRACE, TokenType.CASE}
_UNBRACKETED_NESTING_TOKENS = {TokenType.JOIN, TokenType.ARRAY, TokenType.MAP, TokenType.STRUCT}
_CLOSING_TOKENS = {TokenType.R_PAREN, TokenType.R_BRACKET, TokenType.R_BRACE, TokenType.END}

# sqlglot logs the text of each unsupported statement, including its literals.
logging.getLogger("sqlglot").addFilter(lambda record: "contains unsupported syntax" not in str(record.msg))


class RowSources(NamedTuple):
    """The inputs of a query or temporary view. If `is_complete` is false, it also has unknown inputs."""

    inputs: frozenset[Dataset] = frozenset()
    is_complete: bool = True
    declared: bool = False
    """Some inputs come from a configuration, because the SQL could not be analyzed."""

    def apply_to_flow(self, flow: Flow) -> Flow:
        """Return a copy of `flow` with these inputs and the corresponding evidence."""
        return replace(flow, inputs=tuple(sorted(self.inputs)), evidence="declared" if self.declared else "sql")


class SparkLineage(NamedTuple):
    """The writes of a Spark SQL script, the sources of its last statement's result, and its unresolved entries."""

    flows: tuple[Flow, ...]
    result: RowSources
    unresolved: tuple[UnresolvedItem, ...]
    is_result_known: bool
    """Whether the last statement was analyzed. If false, `result` is meaningless."""


class _SparkAnalysisError(Exception):
    """The tables of a statement cannot be determined."""


def merge_row_sources(parts: Iterable[RowSources]) -> RowSources:
    """Return the sources of a query that reads all of `parts`."""
    parts = list(parts)
    inputs = frozenset().union(*(part.inputs for part in parts))
    return RowSources(inputs, all(part.is_complete for part in parts), any(part.declared for part in parts))


class SparkSqlSession:
    """The state that Spark keeps between statements: the current database and the temporary views.

    >>> SparkSqlSession().analyze_sql("INSERT INTO mart.daily SELECT * FROM Orders").flows[0].inputs
    (Dataset(namespace='hive', name='default.orders'),)
    """

    def __init__(self) -> None:
        self.views: dict[str, RowSources] = {}
        """The temporary views, keyed by lower-case name because Spark ignores case."""
        self._catalog = "spark_catalog"
        self._database = "default"
        self._unqualified_names_are_tables = True

    def resolve_table(self, *parts: str) -> Dataset:
        """Return the metastore dataset for the name `parts`: `database.table`, prefixed by any non-default catalog."""
        path = [*(self._catalog, self._database)[: max(0, 3 - len(parts))], *(part.lower() for part in parts)]
        return Dataset(HIVE_NAMESPACE, ".".join(path[1:] if path[0] in ("spark_catalog", "hive_metastore") else path))

    def analyze_sql(self, sql: str, *, has_unknown_views: bool = False) -> SparkLineage:
        """Return the lineage of the statements in `sql`, and update the session state.

        With `has_unknown_views`, an unqualified name may be a view that other code registered, so it is unresolved.
        """
        self._unqualified_names_are_tables = not has_unknown_views
        flows: list[Flow] = []
        unresolved: list[UnresolvedItem] = []
        result = RowSources(is_complete=False)
        is_result_known = False
        try:
            statements = list(_split_statements(sql))
        except _SparkAnalysisError as error:
            return SparkLineage((), result, (UnresolvedItem(str(error)),), is_result_known)
        for index, tokens in enumerate(statements):
            try:
                writes, result = self._analyze_statement(tokens, sql)
            except _SparkAnalysisError as error:
                unresolved.append(UnresolvedItem(str(error), tokens[0].line, index))
                result = RowSources(is_complete=False)
                is_result_known = False
                # Register the view even though its definition failed, so that it is not resolved as a table.
                if view := _TEMPORARY_VIEW_DEFINITION.match(" ".join(token.text for token in tokens[:12])):
                    self.views[view[1].lower()] = result
                continue
            is_result_known = True
            flows += (sources.apply_to_flow(flow) for flow, sources in writes)
            if not merge_row_sources([result, *(sources for _, sources in writes)]).is_complete:
                unresolved.append(
                    UnresolvedItem("the statement reads a relation whose sources are unknown", tokens[0].line, index)
                )
        return SparkLineage(tuple(flows), result, tuple(unresolved), is_result_known)

    def _analyze_statement(self, tokens: list[Token], sql: str) -> tuple[list[tuple[Flow, RowSources]], RowSources]:
        """Return the writes of the statement `tokens` and the sources of its result."""
        if tokens[0].text.partition(" ")[0].upper() in _NO_LINEAGE_KEYWORDS:
            return [], RowSources()
        # `TABLE t` is short for `SELECT * FROM t`, but sqlglot parses it as an alias.
        if tokens[0].token_type == TokenType.TABLE:
            tokens = [*_SPARK_DIALECT.tokenize("SELECT * FROM"), *tokens[1:]]
        try:
            if multi_insert_parts := _split_multi_insert(tokens):
                query, *inserts = (_parse_statement(part, sql) for part in multi_insert_parts)
                ctes = self._resolve_ctes(query, {})
                source = self._find_sources(query, {})
                return [write for insert in inserts for write in self._find_writes(insert, ctes, source)], RowSources()
            tree = _parse_statement(tokens, sql)
            if isinstance(tree, exp.Query | exp.Values):
                return [], self._find_sources(tree, {})
            return list(self._find_writes(tree, self._resolve_ctes(tree, {}))), RowSources()
        except (SqlglotError, RecursionError):
            raise _SparkAnalysisError("the statement could not be parsed as Spark SQL") from None

    def _find_writes(
        self, tree: Any, ctes: Mapping[str, RowSources], source: RowSources | None = None
    ) -> Iterator[tuple[Flow, RowSources]]:
        """Yield each flow that `tree` writes, with its sources. `source` is the FROM clause of a multi-table insert."""
        if isinstance(tree, exp.Insert | exp.Merge | exp.Update | exp.Delete):
            sources = merge_row_sources([self._find_sources_except_target(tree, ctes), source or RowSources()])
            yield self._build_flow(tree.this, change="OVERWRITE" if tree.args.get("overwrite") else None), sources
        elif isinstance(tree, exp.LoadData):
            file_sources = RowSources(frozenset({names.make_file_dataset(tree.args["inpath"].name)}))
            yield self._build_flow(tree.this, change="OVERWRITE" if tree.args.get("overwrite") else None), file_sources
        elif isinstance(tree, exp.TruncateTable):
            yield from ((self._build_flow(table, change="TRUNCATE"), RowSources()) for table in tree.expressions)
        elif isinstance(tree, exp.Cache):
            if tree.expression:
                self.views[tree.this.name.lower()] = self._find_sources(tree.expression, ctes)
        elif isinstance(tree, exp.Use):
            parts = _get_name_parts(tree.this)
            if tree.text("kind").upper() == "CATALOG":
                parts.append("default")
            self._catalog, self._database = [self._catalog, *(part.lower() for part in parts)][-2:]
        elif not isinstance(tree, exp.Create | exp.Drop | exp.Alter):
            raise _SparkAnalysisError("this type of Spark statement is not supported")
        elif tree.args.get("kind") in ("TABLE", "VIEW"):
            yield from self._analyze_ddl(tree, ctes)

    def _analyze_ddl(self, tree: Any, ctes: Mapping[str, RowSources]) -> Iterator[tuple[Flow, RowSources]]:
        kind: DatasetKind = "view" if tree.args["kind"] == "VIEW" else "table"
        if isinstance(tree, exp.Drop):
            for table in tree.find_all(exp.Table):
                if self.views.pop(".".join(_get_name_parts(table)).lower(), None) is None:
                    yield self._build_flow(table, change="DROP"), RowSources()
        elif isinstance(tree, exp.Alter):
            if rename := tree.find(exp.AlterRename):
                old_dataset = self._resolve_dataset(tree.this)
                yield (
                    replace(self._build_flow(rename.this, change="RENAME"), renamed_from=old_dataset),
                    RowSources(frozenset({old_dataset})),
                )
            else:
                yield self._build_flow(tree.this, change="ALTER"), self._find_sources_except_target(tree, ctes)
        else:
            sources = (
                self._find_sources_except_target(tree, ctes)
                if tree.expression or tree.args.get("clone")
                else _find_file_sources(tree)
            )
            if tree.find(exp.TemporaryProperty):
                prefix = "global_temp." if tree.find(exp.GlobalProperty) else ""
                self.views[prefix + tree.this.find(exp.Table).name.lower()] = sources
            else:
                yield self._build_flow(tree.this, "OVERWRITE" if tree.args.get("replace") else "CREATE", kind), sources

    def _build_flow(self, target: Any, change: LifecycleChange | None, kind: DatasetKind | None = None) -> Flow:
        if isinstance(target, exp.Directory):
            return Flow(names.make_file_dataset(target.name), lifecycle_change=change, kind="file")
        table = target.this if isinstance(target, exp.Schema) else target
        if table is not target and table.name.upper() == "IDENTIFIER":  # sqlglot parses its argument as columns.
            table = exp.Table(this=exp.Anonymous(this="IDENTIFIER", expressions=target.expressions))
        if kind is None and ".".join(_get_name_parts(table)).lower() in self.views:
            raise _SparkAnalysisError("the statement writes to a temporary view")
        return Flow(self._resolve_dataset(table), lifecycle_change=change, kind=kind)

    def _resolve_dataset(self, table: Any) -> Dataset:
        parts = _get_name_parts(table)
        if len(parts) == 2 and parts[0].lower() in _FILE_FORMATS and "/" in parts[1]:
            return names.make_file_dataset(parts[1])
        return self.resolve_table(*parts)

    def _find_sources_except_target(self, tree: Any, ctes: Mapping[str, RowSources]) -> RowSources:
        children = (child for child in tree.iter_expressions() if child.arg_key not in ("this", "with_", "properties"))
        return merge_row_sources(self._find_sources(child, ctes) for child in children)

    def _resolve_ctes(self, tree: Any, outer_ctes: Mapping[str, RowSources]) -> Mapping[str, RowSources]:
        """Return `outer_ctes` extended with the CTEs that `tree` defines."""
        if not (clause := tree.args.get("with_")):
            return outer_ctes
        ctes = dict(outer_ctes)
        for cte in clause.expressions:
            if clause.args.get("recursive"):
                ctes[cte.alias.lower()] = RowSources()
            ctes[cte.alias.lower()] = self._find_sources(cte.this, ctes)
        return ctes

    def _find_sources(self, tree: Any, outer_ctes: Mapping[str, RowSources]) -> RowSources:
        """Return the sources of `tree`. A CTE contributes only where it is referenced.

        The traversal is iterative, because the tree of a UNION is as deep as the number of its operands.
        """
        table_sources = []
        stack = [(tree, outer_ctes)]
        while stack:
            node, ctes = stack.pop()
            ctes = self._resolve_ctes(node, ctes)
            if isinstance(node, exp.Table):
                table_sources.append(self._resolve_table_sources(node, ctes))
            stack += ((child, ctes) for child in node.iter_expressions() if child.arg_key not in ("with_", "hint"))
        return merge_row_sources(table_sources)

    def _resolve_table_sources(self, table: exp.Table, ctes: Mapping[str, RowSources]) -> RowSources:
        if isinstance(table.this, exp.Func) and table.this.name.upper() != "IDENTIFIER":
            function_name = table.this.name if isinstance(table.this, exp.Anonymous) else "range"
            return RowSources(is_complete=_GENERATOR_FUNCTIONS.fullmatch(function_name) is not None)
        try:
            parts = _get_name_parts(table)
        except _SparkAnalysisError:
            return RowSources(is_complete=False)
        name = ".".join(parts).lower()
        if (sources := ctes.get(name, self.views.get(name))) is not None:
            return sources
        if name.startswith("global_temp.") or not (len(parts) > 1 or self._unqualified_names_are_tables):
            return RowSources(is_complete=False)
        return RowSources(frozenset({self._resolve_dataset(table)}))


def _get_name_parts(table: Any) -> list[str]:
    if isinstance(table, exp.Table):
        call = table.this
        if isinstance(call, exp.Anonymous) and call.name.upper() == "IDENTIFIER":
            if len(call.expressions) == 1 and call.expressions[0].is_string:
                return [part.strip("`") for part in call.expressions[0].name.split(".")]
        elif all(isinstance(part, exp.Identifier) and "${" not in part.name for part in table.parts):
            return [part.name for part in table.parts]
    raise _SparkAnalysisError("a table's name is only known at run time")


def _find_file_sources(create: Any) -> RowSources:
    """Return the files of a table or view that the statement `create` defines over existing data."""
    options = [option for option in create.find_all(exp.Property) if type(option) is exp.Property]
    paths = [option.text("value") for option in options if option.name.lower() == "path"]
    paths += [location.name for location in create.find_all(exp.LocationProperty)]
    is_complete = bool(paths) or not create.find(exp.TemporaryProperty)
    return RowSources(frozenset(map(names.make_file_dataset, paths)), is_complete)


def _parse_statement(tokens: list[Token], sql: str) -> Any:
    # Joins with no condition make the parser backtrack exponentially, so `max_nodes` limits it.
    parser = _SPARK_DIALECT.parser(max_nodes=50_000 + 20 * len(tokens))
    rewritten_tokens = _rewrite_options_as_properties(tokens) if tokens[0].token_type == TokenType.CREATE else tokens
    rewritten_tokens = _remove_directory_format(rewritten_tokens)
    return run_with_deep_stack(lambda: parser.parse(rewritten_tokens, sql)[0], lambda _: False)


def _iter_nesting_depths(tokens: list[Token]) -> Iterator[int]:
    return accumulate((token.token_type in _OPENING_TOKENS) - (token.token_type in _CLOSING_TOKENS) for token in tokens)


def _split_multi_insert(tokens: list[Token]) -> list[list[Token]]:
    """Split `FROM a INSERT ... INSERT ...` into a query of `a` and each INSERT. Return `[]` for other statements."""
    top_level_indexes = [index for index, depth in enumerate(_iter_nesting_depths(tokens)) if depth == 0]
    insert_indexes = [index for index in top_level_indexes if tokens[index].token_type == TokenType.INSERT]
    from_index = next((index for index in top_level_indexes if tokens[index].token_type == TokenType.FROM), len(tokens))
    if (
        not insert_indexes
        or from_index > insert_indexes[0]
        or tokens[0].token_type not in (TokenType.FROM, TokenType.WITH)
    ):
        return []
    query = [*tokens[:from_index], *_SPARK_DIALECT.tokenize("SELECT *"), *tokens[from_index : insert_indexes[0]]]
    return [query, *(tokens[start:end] for start, end in pairwise([*insert_indexes, len(tokens)]))]


def _rewrite_options_as_properties(tokens: list[Token]) -> list[Token]:
    """Rewrite `OPTIONS (path 'x')` as `TBLPROPERTIES (path = 'x')`, which sqlglot supports more fully."""
    result = tokens[:3]
    in_options = False
    for token in tokens[3:]:
        token_type = token.token_type
        if token_type == TokenType.L_PAREN and result[-1].text.upper() == "OPTIONS":
            in_options = True
            result[-1] = Token(TokenType.VAR, "TBLPROPERTIES")
        elif in_options and token_type == TokenType.STRING and result[-2].text in ("(", ","):
            result.append(Token(TokenType.EQ, "="))
        in_options &= token_type != TokenType.R_PAREN
        result.append(token)
    return result


def _remove_directory_format(tokens: list[Token]) -> list[Token]:
    """Remove the `USING parquet` clause of INSERT OVERWRITE DIRECTORY, which sqlglot does not support."""
    for index, token in enumerate(tokens[3:6], 3):
        if token.token_type == TokenType.USING and tokens[index - 2].text.upper() == "DIRECTORY":
            return tokens[:index] + tokens[index + 2 :]
    return tokens


def _split_statements(sql: str) -> Iterator[list[Token]]:
    if len(sql) > MAX_SCRIPT_CHARACTERS:
        raise _SparkAnalysisError(f"the SQL is longer than the limit of {MAX_SCRIPT_CHARACTERS:,} characters")
    try:
        tokens = _SPARK_DIALECT.tokenize(sql)
    except SqlglotError:
        raise _SparkAnalysisError("the SQL has a string, name or comment that is never closed") from None
    if max(_iter_nesting_depths(tokens), default=0) > MAX_NESTING_DEPTH:
        raise _SparkAnalysisError(f"the SQL is nested deeper than the limit of {MAX_NESTING_DEPTH}")
    # The compiled parser crashes the process on deep recursion, and joins and types can nest without brackets.
    if sum(token.token_type in _UNBRACKETED_NESTING_TOKENS for token in tokens) > MAX_JOINS:
        raise _SparkAnalysisError(f"the SQL has more than the limit of {MAX_JOINS:,} joins and nested types")
    for is_separator, group in groupby(tokens, lambda token: token.token_type == TokenType.SEMICOLON):
        if not is_separator:
            yield list(group)
