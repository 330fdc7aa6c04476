"""Compute column lineage by following column ids through the analyzer's tree, with the conventions of docs/sql.md.

This module shares no code with bq_lineage.
"""

from __future__ import annotations

from collections.abc import Iterable

from tests.googlesql.analyzer import (
    PSEUDO_COLUMNS,
    Analyzer,
    Catalog,
    ResolvedNode,
    TypeProto,
    UnsupportedNodeError,
    UserFunction,
)
from tests.googlesql.values import (
    NO_SOURCES,
    OutputColumn,
    Sources,
    StatementLineage,
    TracedValue,
    get_shape,
    get_struct_fields,
    make_column_value,
    merge_pair,
    merge_values,
)


def get_indirect_argument_indexes(function: str, count: int) -> set[int]:
    """Return the indexes of the arguments that select the result of `function` but are not part of it."""
    if function in ("if", "error"):
        return {0}
    if function == "$case_no_value":
        return set(range(0, count - 1, 2))
    if function == "$case_with_value":
        return {0, *range(1, count - 1, 2)}
    if function in ("nullif", "max_by", "min_by", "array_slice") or "array_at_" in function or "subscript" in function:
        return set(range(1, count))
    return set()


class Tracer:
    """Follows column ids through one statement. A scan binds its columns and returns its row sources."""

    def __init__(self, analyzer: Analyzer, catalog: Catalog, catalog_id: int) -> None:
        self.analyzer, self.catalog, self.catalog_id = analyzer, catalog, catalog_id
        self.tables: set[str] = set()
        self.values: dict[int, TracedValue] = {}
        self.arguments: dict[str, TracedValue] = {}
        self.cte_scans: dict[str, ResolvedNode] = {}
        self.cte_rows: dict[str, tuple[list[TracedValue], Sources]] = {}
        self.recursion: list[list[TracedValue]] = []

    def get_value(self, column: ResolvedNode) -> TracedValue:
        return self.values[column.column_id]

    def get_row(self, columns: Iterable[ResolvedNode]) -> list[TracedValue]:
        return [self.get_value(column) for column in columns]

    def bind_columns(self, columns: Iterable[ResolvedNode], values: Iterable[TracedValue]) -> None:
        self.values.update((column.column_id, value) for column, value in zip(columns, values, strict=True))

    def compute_columns(self, computed: Iterable[ResolvedNode], indirect: Sources = NO_SOURCES) -> None:
        for item in computed:
            self.values[item.column.column_id] = self.trace_expression(item.expr).add_indirect_sources(indirect)

    def collect_sources(self, expressions: Iterable[ResolvedNode | None]) -> Sources:
        return NO_SOURCES.union(
            *(self.trace_expression(item).get_all_sources() for item in expressions if item is not None)
        )

    def collect_window_sources(self, group: ResolvedNode) -> Sources:
        keys = group.partition_by.partition_by_list if group.partition_by else []
        keys += [item.column_ref for item in group.order_by.order_by_item_list] if group.order_by else []
        return self.collect_sources(keys)

    def trace_statement(self, node: ResolvedNode) -> StatementLineage:
        if node.kind in ("QueryStmt", "CreateTableAsSelectStmt", "CreateViewStmt", "CreateMaterializedViewStmt"):
            rows = self.trace_scan(node.query)
            columns = [OutputColumn(c.name, c.column.type, self.get_value(c.column)) for c in node.output_column_list]
            if node.is_value_table and (inner := get_struct_fields(columns[0].type)):
                columns = [OutputColumn(name, t, columns[0].value.get_field(i)) for i, (name, t) in enumerate(inner)]
            target = None if node.kind == "QueryStmt" else self.catalog.qualify_path(node.name_path)
        elif node.kind in ("InsertStmt", "UpdateStmt", "DeleteStmt", "MergeStmt"):
            self.trace_scan(node.table_scan)
            self.tables.clear()  # Being the target does not make a table an input.
            written: dict[str, OutputColumn] = {}
            rows = self.trace_dml(node, written)
            target, columns = node.table_scan.table.name, list(written.values())
        else:
            raise UnsupportedNodeError(node.kind)
        return StatementLineage(node.kind, target, frozenset(self.tables), columns, rows)

    def trace_dml(self, node: ResolvedNode, written: dict[str, OutputColumn]) -> Sources:
        def write_column(name: str, type_: TypeProto, value: TracedValue) -> None:
            written[name] = OutputColumn(
                name, type_, merge_pair(written[name].value, value) if name in written else value
            )

        def insert_values(columns: list[ResolvedNode], values: Iterable[TracedValue]) -> None:
            for column, value in zip(columns, values, strict=True):
                write_column(column.name, column.type, value)

        def get_target_path(target: ResolvedNode) -> str:
            if target.kind == "GetStructField":
                return f"{get_target_path(target.expr)}.{get_struct_fields(target.expr.type)[target.field_idx][0]}"
            if target.kind != "ColumnRef":
                raise UnsupportedNodeError(f"UPDATE of {target.kind}")
            return str(target.column.name)

        def apply_updates(items: list[ResolvedNode]) -> None:
            for item in items:
                if item.set_value is None:
                    raise UnsupportedNodeError("nested DML")
                write_column(
                    get_target_path(item.target), item.target.type, self.trace_expression(item.set_value.value)
                )

        if node.kind == "InsertStmt":
            for row in node.row_list:
                insert_values(node.insert_column_list, [self.trace_expression(item.value) for item in row.value_list])
            rows = self.trace_scan(node.query)
            if node.query:
                insert_values(node.insert_column_list, self.get_row(node.query_output_column_list))
            return rows
        if node.kind == "DeleteStmt":
            return self.collect_sources([node.where_expr])
        rows = self.trace_scan(node.from_scan)
        if node.kind == "UpdateStmt":
            apply_updates(node.update_item_list)
            return rows | self.collect_sources([node.where_expr])
        for clause in node.when_clause_list:
            rows |= self.collect_sources([clause.match_expr])
            apply_updates(clause.update_item_list)
            if clause.insert_row:
                insert_values(
                    clause.insert_column_list, [self.trace_expression(v.value) for v in clause.insert_row.value_list]
                )
        return rows | self.collect_sources([node.merge_expr])

    def trace_scan(self, node: ResolvedNode | None) -> Sources:
        if node is None:
            return NO_SOURCES
        match node.kind:
            case "SingleRowScan":
                return NO_SOURCES
            case "TableScan":
                table = node.table.name
                if temporary_table := self.catalog.temporary_tables.get(table):
                    self.tables |= temporary_table.tables
                    values = {column.name: column.value for column in temporary_table.columns}
                    self.bind_columns(node.column_list, [values.get(c.name, TracedValue()) for c in node.column_list])
                    return temporary_table.row_sources
                self.tables.add(table)
                for column in node.column_list:
                    is_pseudo = column.name in PSEUDO_COLUMNS
                    self.bind_columns(
                        [column],
                        [TracedValue() if is_pseudo else make_column_value(f"{table}:{column.name}", column.type)],
                    )
                return NO_SOURCES
            case "JoinScan":
                return (
                    self.trace_scan(node.left_scan)
                    | self.trace_scan(node.right_scan)
                    | self.collect_sources([node.join_expr])
                )
            case "WithScan":
                for entry in node.with_entry_list:
                    self.cte_scans[entry.with_query_name] = entry.with_subquery
                return self.trace_scan(node.query)
            case "WithRefScan":
                if (name := node.with_query_name) not in self.cte_rows:  # A CTE that is not referenced adds no input.
                    rows = self.trace_scan(self.cte_scans[name])
                    self.cte_rows[name] = self.get_row(self.cte_scans[name].column_list), rows
                self.bind_columns(node.column_list, self.cte_rows[name][0])
                return self.cte_rows[name][1]
            case "SetOperationScan":
                return self.trace_set_operation(node)
            case "RecursiveScan":
                return self.trace_recursion(node)
            case "RecursiveRefScan":
                self.bind_columns(node.column_list, self.recursion[-1])
                return NO_SOURCES
            case "TVFScan" | "GroupRowsScan":
                raise UnsupportedNodeError(node.kind)
        return self.trace_scan(node.input_scan) | self.trace_operator(node)

    def trace_operator(self, node: ResolvedNode) -> Sources:
        """Trace a scan with one input, whose columns are already bound."""
        match node.kind:
            case "LimitOffsetScan" | "SampleScan":
                pass
            case "ProjectScan":
                self.compute_columns(node.expr_list)
            case "FilterScan":
                return self.collect_sources([node.filter_expr])
            case "OrderByScan":
                return self.collect_sources(item.column_ref for item in node.order_by_item_list)
            case "ArrayScan":
                self.bind_columns(
                    node.element_column_list, [self.trace_expression(array) for array in node.array_expr_list]
                )
                if node.array_offset_column:
                    self.bind_columns([node.array_offset_column.column], [TracedValue()])
                return self.collect_sources([node.join_expr])
            case "AggregateScan":
                self.compute_columns(node.group_by_list + node.aggregate_list)
                for call in node.grouping_call_list:
                    self.bind_columns(
                        [call.output_column], [TracedValue(indirect=self.collect_sources([call.group_by_column]))]
                    )
                return self.collect_sources(item.expr for item in node.group_by_list)
            case "AnalyticScan":
                for group in node.function_group_list:
                    self.compute_columns(group.analytic_function_list, self.collect_window_sources(group))
            case "PivotScan":
                self.compute_columns(node.group_by_list)
                key = self.collect_sources([node.for_expr])
                cells = [
                    self.trace_expression(aggregate).add_indirect_sources(key) for aggregate in node.pivot_expr_list
                ]
                for cell in node.pivot_column_list:
                    self.bind_columns([cell.column], [cells[cell.pivot_expr_index]])
                return self.collect_sources(item.expr for item in node.group_by_list)
            case "UnpivotScan":
                self.compute_columns(node.projected_input_column_list)
                groups = [[self.trace_expression(ref) for ref in group.column_list] for group in node.unpivot_arg_list]
                self.bind_columns(node.value_column_list, map(merge_values, zip(*groups, strict=True)))
                self.bind_columns([node.label_column], [TracedValue()])
            case "MatchRecognizeScan":
                counters = [node.match_number_column, node.match_row_number_column, node.classifier_column]
                self.bind_columns(counters, [TracedValue()] * 3)
                for group in node.analytic_function_group_list:
                    self.compute_columns(group.analytic_function_list)
                for group in node.measure_group_list:
                    self.compute_columns(group.aggregate_list)
                tests = self.collect_sources(item.predicate for item in node.pattern_variable_definition_list)
                return tests.union(*map(self.collect_window_sources, node.analytic_function_group_list))
            case _:
                raise UnsupportedNodeError(node.kind)
        return NO_SOURCES

    def trace_set_operation(self, node: ResolvedNode) -> Sources:
        rows, branches = NO_SOURCES, []
        for item in node.input_item_list:
            rows |= self.trace_scan(item.scan)
            branches.append(self.get_row(item.output_column_list))
        if node.op_type.startswith("EXCEPT"):
            rows = rows.union(*(value.get_all_sources() for branch in branches[1:] for value in branch))
            del branches[1:]
        self.bind_columns(node.column_list, map(merge_values, zip(*branches, strict=True)))
        return rows

    def trace_recursion(self, node: ResolvedNode) -> Sources:
        rows = self.trace_scan(node.non_recursive_term.scan)
        values, previous = self.get_row(node.non_recursive_term.output_column_list), None
        while values != previous:
            known = dict(self.cte_rows)
            self.recursion.append(previous := values)
            rows |= self.trace_scan(node.recursive_term.scan)
            self.recursion.pop()
            self.cte_rows = known
            values = list(map(merge_pair, values, self.get_row(node.recursive_term.output_column_list)))
        self.bind_columns(node.column_list, values)
        return rows

    def trace_expression(self, node: ResolvedNode) -> TracedValue:
        match node.kind:
            case "Literal" | "Parameter" | "Constant" | "SystemVariable" | "DMLDefault":
                return TracedValue()
            case "ColumnRef":
                return self.get_value(node.column)
            case "ExpressionColumn":
                return self.arguments[node.name.lower()]
            case "GetJsonField":
                return self.trace_expression(node.expr)
            case "Cast":
                options = (self.trace_expression(option) for option in (node.format, node.time_zone) if option)
                return merge_values([self.trace_expression(node.expr), *options])
            case "GetStructField":
                return self.trace_expression(node.expr).get_field(node.field_idx)
            case "MakeStruct":
                return TracedValue(fields=tuple(map(self.trace_expression, node.field_list)))
            case "WithExpr":
                self.compute_columns(node.assignment_list)
                return self.trace_expression(node.expr)
            case "SubqueryExpr":
                return self.trace_subquery(node)
            case "FunctionCall" | "AggregateFunctionCall" | "AnalyticFunctionCall":
                return self.trace_call(node)
        raise UnsupportedNodeError(node.kind)

    def trace_subquery(self, node: ResolvedNode) -> TracedValue:
        rows = self.trace_scan(node.subquery)
        if node.subquery_type == "EXISTS":
            return TracedValue(indirect=rows)
        result = self.get_value(node.subquery.column_list[0]).add_indirect_sources(rows)
        return merge_pair(self.trace_expression(node.in_expr).flatten(), result.flatten()) if node.in_expr else result

    def trace_call(self, node: ResolvedNode) -> TracedValue:
        name = node.function.name.rpartition(":")[2].lower()
        arguments = node.argument_list or [item.expr for item in node.generic_argument_list]
        if None in arguments:
            raise UnsupportedNodeError("lambda")
        values = [self.trace_expression(argument) for argument in arguments]
        function = self.catalog.functions.get(name)
        if function and function.body:
            return self.trace_function_body(function, arguments, values)
        if name in ("approx_top_count", "approx_top_sum"):
            return TracedValue(fields=(values[0], values[name == "approx_top_sum"].flatten()))
        indirect = get_indirect_argument_indexes(name, len(arguments))
        # A built-in that returns a struct of an argument's shape passes it on field by field.
        result_shape = None if function else get_shape(node.type)
        parts = [
            TracedValue(indirect=value.get_all_sources())
            if index in indirect
            else (value if get_shape(argument.type) == result_shape else value.flatten())
            for index, (argument, value) in enumerate(zip(arguments, values, strict=True))
        ]
        if node.kind == "AggregateFunctionCall":
            keys = [item.column_ref for item in node.order_by_item_list]
            keys.append(node.having_modifier and node.having_modifier.having_expr)
            parts.append(TracedValue(indirect=self.collect_sources(keys)))
        return merge_values(parts)

    def trace_function_body(
        self, function: UserFunction, arguments: list[ResolvedNode], values: list[TracedValue]
    ) -> TracedValue:
        columns = [(name, argument.type) for name, argument in zip(function.parameters, arguments, strict=True)]
        body = self.analyzer.analyze_expression(function.body or "", self.catalog_id, columns)
        tracer = Tracer(self.analyzer, self.catalog, self.catalog_id)
        tracer.tables = self.tables
        tracer.arguments = {name.lower(): value for name, value in zip(function.parameters, values, strict=True)}
        return tracer.trace_expression(body)
