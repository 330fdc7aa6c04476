"""Interpret a script's statements in order, tracking variables, temporary tables and routines."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from bq_lineage.model import Flow, UnresolvedItem
from bq_lineage.sql.interpreting import ddl, dml, variables
from bq_lineage.sql.interpreting.control_flow import ControlFlow
from bq_lineage.sql.interpreting.dynamic_sql import parse_dynamic_sql
from bq_lineage.sql.interpreting.outputs import ControlDependency, OutputCollector
from bq_lineage.sql.limits import SqlAnalysisError, get_error_message
from bq_lineage.sql.parsing import statements as ast
from bq_lineage.sql.parsing.statements import Statement
from bq_lineage.sql.parsing.tree import Expression, NameRef, Subquery
from bq_lineage.sql.resolving import queries
from bq_lineage.sql.resolving.collector import ColumnCollector
from bq_lineage.sql.resolving.constant_folding import fold_expression
from bq_lineage.sql.resolving.expressions import get_indirect_sources
from bq_lineage.sql.resolving.schemas import infer_schema
from bq_lineage.sql.resolving.scope import QueryScope, StatementContext
from bq_lineage.sql.resolving.session import ResolvedRoutine, ScriptVariable, SqlSession, TemporaryTable
from bq_lineage.sql.resolving.string_values import UNKNOWN_STRING, get_distinct_texts, select_element
from bq_lineage.sql.resolving.values import Relation, make_indirect_sources, propagate_sources

_WRITE_HANDLERS: dict[type, Callable[[Any, StatementContext, OutputCollector], None]] = {
    ast.CreateStatement: ddl.run_create,
    ast.ExportStatement: ddl.run_export,
    ast.TruncateStatement: ddl.run_truncate,
    ast.DropStatement: ddl.run_drop,
    ast.RenameTableStatement: ddl.run_rename,
    ast.AlterStatement: ddl.run_alter,
    ast.InsertStatement: dml.run_insert,
    ast.ModifyStatement: dml.run_modify,
}


class ScriptInterpreter:
    """Runs every branch of a script on lineage values in place of data."""

    def __init__(self, session: SqlSession) -> None:
        self.session = session
        self.outputs = OutputCollector()
        self.control_flow = ControlFlow(session, self.outputs)
        self.unresolved: dict[UnresolvedItem, None] = {}
        self.declared_variables: set[str] = set()
        self.read_flows: list[Flow] = []
        self._has_unresolved_statement = False
        self._call_site: Statement | None = None
        """The CALL or EXECUTE IMMEDIATE statement, while the statements that it runs have no lines in this script."""

    def run_statements(self, statements: Iterable[Statement]) -> None:
        """Run `statements`. One that cannot be analyzed is added to `unresolved` and does not stop the others."""
        for statement in statements:
            if not self.control_flow.is_reachable:
                return
            context = StatementContext(self.session)
            outer_dependency = self.outputs.dependency
            try:
                if isinstance(statement.node, ast.TransactionStatement):
                    self.control_flow.run_transaction_statement(statement.node.verb, statements)
                else:
                    self._run_statement(statement, context)
            except (SqlAnalysisError, RecursionError) as error:
                self.outputs.dependency = outer_dependency
                self.control_flow.is_reachable = True
                self._skip_statement(_convert_to_unparsed(statement.node, get_error_message(error)), context)
            if context.unresolved:
                self._add_unresolved_items(statement, context, is_conditional=outer_dependency.is_conditional)

    def _add_unresolved_items(self, statement: Statement, context: StatementContext, *, is_conditional: bool) -> None:
        _, statement_line, statement_index = self._call_site or statement
        self._has_unresolved_statement |= any(reference.affects_tables for reference in context.unresolved)
        # A conditional statement may never run, a handler may expect the error, and an unresolved statement may have
        # added a column or a variable.
        is_certain = not (is_conditional or self.control_flow.has_exception_handler or self._has_unresolved_statement)
        for reference, reference_line in context.unresolved.items():
            if reference.is_unreferenced and (
                not is_certain or reference._replace(is_unreferenced=False) in context.unresolved
            ):
                continue
            item = UnresolvedItem(
                reference.message,
                statement_line if self._call_site else reference_line or statement_line,
                statement_index,
                "statement" if reference.affects_tables else "column",
                reference.column,
                reference.is_pass_through,
                is_invalid=reference.is_error and is_certain,
                is_unreferenced=reference.is_unreferenced,
            )
            self.unresolved[item] = None

    def _run_statement(self, statement: Statement, context: StatementContext) -> None:
        node = statement.node
        if isinstance(node, ast.DropStatement) and isinstance(self.session.resolve_table_ref(node.path), str):
            self.control_flow.save_state_for_handlers()
        if handler := _WRITE_HANDLERS.get(type(node)):
            handler(node, context, self.outputs)
            return
        match node:
            case ast.QueryStatement(query):
                self._add_read_flow(queries.resolve_query(query, QueryScope(context)), context)
            case ast.AssertStatement(condition):
                sources = get_indirect_sources(condition, QueryScope(context), "FILTER")
                row_sources = ColumnCollector().normalize_sources(sources)
                self.read_flows.append(Flow(None, tuple(context.inputs), row_sources=row_sources))
            case ast.DeclareStatement():
                self.declared_variables.update(node.names)
                variables.run_declare(node, context, self.outputs)
            case ast.SetStatement(names, value):
                variables.run_set(names, value, context, self.outputs)
            case ast.BlockStatement():
                self._run_block(node)
            case ast.BranchStatement(arms):
                branches = [
                    (partial(self._evaluate_conditions, conditions, context), partial(self.run_statements, body))
                    for conditions, body in arms
                ]
                self.control_flow.run_branches(branches, is_exhaustive=bool(arms) and not arms[-1][0])
            case ast.LoopStatement():
                self._run_loop(node, context)
            case ast.JumpStatement(kind, label):
                self.control_flow.record_jump(kind, label)
            case ast.CreateRoutineStatement() | ast.DropRoutineStatement():
                self._update_routine(node)
            case ast.CallStatement():
                self._run_call(node, statement, context)
            case ast.ExecuteImmediateStatement():
                self._run_execute_immediate(node, statement, context)
            case ast.DynamicAlterStatement(path):
                ddl.run_dynamic_alter(path, context)
            case ast.UnparsedStatement():
                self._skip_statement(node, context)

    def _add_read_flow(self, relation: Relation, context: StatementContext) -> None:
        collector = ColumnCollector()
        collector.add_row(relation.row)
        columns = collector.build_columns()
        row_sources = collector.normalize_sources(relation.row_sources | collector.shared_sources)
        schema = infer_schema(relation.row)
        self.read_flows.append(
            Flow(
                None,
                tuple(context.inputs),
                "sql",
                columns,
                row_sources,
                schema,
                pass_throughs=tuple(sorted(collector.pass_throughs)),
                unresolved_columns=tuple(collector.unresolved_columns),
            )
        )

    def _skip_statement(self, statement: ast.UnparsedStatement, context: StatementContext) -> None:
        """Report `statement` as unresolved, and invalidate the state that it may have changed."""
        session = self.session
        state = session.state
        context.unresolved.clear()
        context.add_unresolved(statement.reason, affects_tables=True)
        state.variables.update(dict.fromkeys(statement.variables, ScriptVariable()))
        self.declared_variables.update(name for name in statement.variables if not name.startswith("@"))
        session.has_unknown_temporary_tables |= statement.runs_unknown_sql
        if not statement.target:
            return
        if statement.is_routine:
            if key := session.get_routine_key(statement.target, temporary=statement.temporary):
                state.routines[key] = None
            return
        table_ref = session.resolve_table_ref(statement.target, temporary=statement.temporary)
        if isinstance(table_ref, str):
            state.temporary_tables[table_ref] = TemporaryTable()
        elif table_ref is not None and statement.may_change_schema:
            state.schemas[table_ref] = None

    def _run_block(self, block: ast.BlockStatement) -> None:
        run_body = partial(self.run_statements, block.body)
        if block.handler is not None:
            run_handler = partial(self.run_statements, block.handler)
            run_body = partial(self.control_flow.run_with_handler, run_body, run_handler)
        self.control_flow.run_with_label(block.label, run_body)
        for node, _, _ in block.body:
            for name in node.names if isinstance(node, ast.DeclareStatement) else ():
                self.session.state.variables.pop(name, None)

    def _evaluate_conditions(self, conditions: list[Expression], context: StatementContext) -> ControlDependency:
        dependency = ControlDependency(is_conditional=True)
        for condition in conditions:
            value, inputs, _ = variables.evaluate_as_variable(condition, context)
            dependency = dependency.union(ControlDependency(inputs, make_indirect_sources(value, "CONDITIONAL")))
        return dependency

    def _run_loop(self, loop: ast.LoopStatement, context: StatementContext) -> None:
        control_flow = self.control_flow
        iteration_label = loop.label and loop.label + ast.ITERATION_LABEL_SUFFIX
        run_iteration = partial(
            control_flow.run_with_label, iteration_label, partial(self._run_iteration, loop, context)
        )
        run_iterations = partial(control_flow.run_loop, run_iteration, loop.token_count, is_skippable=loop.skippable)
        control_flow.run_with_label(loop.label, run_iterations)
        self.session.state.variables.pop(loop.variable or "", None)

    def _run_iteration(self, loop: ast.LoopStatement, context: StatementContext) -> None:
        if loop.variable and isinstance(loop.condition, Subquery):
            self.declared_variables.add(loop.variable)
            self.session.state.variables.pop(loop.variable, None)
            variable, row_sources = variables.resolve_loop_variable(loop.condition.query, context)
            dependency = ControlDependency(variable.inputs, propagate_sources(row_sources, "CONDITIONAL"))
            run_body = partial(self._run_for_body, loop, loop.variable, variable, object())
        else:
            dependency = self._evaluate_conditions([] if loop.condition is None else [loop.condition], context)
            run_body = partial(self.run_statements, loop.body)
        self.outputs.dependency = self.outputs.dependency.union(dependency)
        if loop.dynamic_token_count:
            self.control_flow.run_unrolled(run_body, loop.dynamic_token_count)
        else:
            run_body()

    def _run_for_body(self, loop: ast.LoopStatement, name: str, variable: ScriptVariable, counter: object) -> None:
        """Bind the loop variable `name` to the row of `variable` that `counter` selects, and run the loop's body."""
        strings = UNKNOWN_STRING
        if loop.dynamic_token_count:
            strings = select_element(variable.strings, counter, self.session.unrolled_loops)
        self.session.state.variables[name] = variable._replace(strings=strings)
        self.run_statements(loop.body)

    def _update_routine(self, statement: ast.CreateRoutineStatement | ast.DropRoutineStatement) -> None:
        session = self.session
        definition = statement if isinstance(statement, ast.CreateRoutineStatement) else None
        key = session.get_routine_key(statement.path, temporary=bool(definition and definition.temporary))
        if key and not (definition and definition.if_not_exists and session.state.routines.get(key)):
            is_local = self._call_site is None
            routine = definition and ResolvedRoutine(definition, session.project, is_local, session.in_string_literal)
            session.state.routines[key] = routine

    def _run_call(self, call: ast.CallStatement, statement: Statement, context: StatementContext) -> None:
        session = self.session
        if len(call.path) == 2 and call.path[0].upper() == "BQ":  # BigQuery's system procedures move no data.
            return
        routine = session.find_routine(call.path)
        argument_names = [node.path[0].lower() if isinstance(node, NameRef) else "" for node in call.arguments]
        if routine is None or not isinstance(body := routine.definition.body, Statement):
            self._skip_unknown_procedure(call, argument_names, context)
            return
        if session.count_active_calls(routine) > 1:
            return  # Two levels of recursion are enough to find what a procedure reads and writes.
        parameters = routine.definition.parameters
        arguments = {
            parameter.name: variables.coerce_variable(variables.evaluate_as_variable(node, context), parameter.type)
            if parameter.mode != "OUT"
            else variables.create_null_variable(parameter.type)
            for parameter, node in zip(parameters, call.arguments, strict=False)
        }
        self.declared_variables.update(arguments)
        run_body = partial(self.control_flow.run_routine_body, partial(self.run_statements, [body]))
        outer_call_site = self._call_site
        self._call_site = outer_call_site or (None if routine.is_local else statement)
        try:
            with session.enter_routine(routine):
                final_variables = self._run_with_local_variables(arguments, run_body)
        finally:
            self._call_site = outer_call_site
        for parameter, name in zip(parameters, argument_names, strict=False):
            if parameter.mode != "IN" and name:
                variables.set_variable(
                    name, final_variables.get(parameter.name, ScriptVariable()), context, self.outputs
                )

    def _skip_unknown_procedure(
        self, call: ast.CallStatement, argument_names: list[str], context: StatementContext
    ) -> None:
        """Report `call`, and invalidate each variable or temporary table whose name is passed to the procedure."""
        session = self.session
        temporary_tables = session.state.temporary_tables
        variable_names = tuple(name for name in argument_names if name in session.state.variables)
        for argument in call.arguments:
            session.is_literal_dependent |= bool(temporary_tables)
            for key in temporary_tables.keys() & get_distinct_texts(fold_expression(argument, session)):
                temporary_tables[key] = TemporaryTable()
        reason = f"The body of the procedure {context.mask_name('.'.join(call.path))} is not known"
        self._skip_statement(ast.UnparsedStatement(reason, variables=variable_names, runs_unknown_sql=True), context)

    def _run_with_local_variables(
        self, local_variables: dict[str, ScriptVariable], run_body: Callable[[], None]
    ) -> dict[str, ScriptVariable]:
        """Call `run_body` with only `local_variables` and the system variables in scope. Return their final values."""
        outer_variables = self.session.state.variables
        self.session.state.variables = {**variables.filter_system_variables(outer_variables), **local_variables}
        try:
            run_body()
        finally:
            final_variables = self.session.state.variables
            self.session.state.variables = {**outer_variables, **variables.filter_system_variables(final_variables)}
        return final_variables

    def _run_execute_immediate(
        self, node: ast.ExecuteImmediateStatement, statement: Statement, context: StatementContext
    ) -> None:
        """Run each constant string that the SQL expression of `node` may produce, as a separate branch."""
        outputs = self.outputs
        self.session.is_literal_dependent = True
        value, inputs, strings = variables.evaluate_as_variable(node.sql, context)
        parameters = {
            f"@{name.lower()}" if name else str(index): variables.evaluate_as_variable(argument, context)
            for index, (name, argument) in enumerate(node.using)
        }
        sql_dependency = ControlDependency(inputs, make_indirect_sources(value, "CONDITIONAL"))
        run_sql = partial(self._run_dynamic_sql, node.into, parameters, statement, context)
        bodies = [partial(run_sql, sql) for sql in get_distinct_texts(strings or UNKNOWN_STRING)]
        outer_dependency = outputs.dependency
        outer_call_site = self._call_site
        outputs.dependency = outer_dependency.union(sql_dependency)
        self._call_site = outer_call_site or statement
        try:
            if len(bodies) == 1:
                bodies[0]()
            else:
                self.control_flow.run_branches([(ControlDependency, body) for body in bodies], is_exhaustive=True)
        finally:
            outputs.dependency = outer_dependency
            self._call_site = outer_call_site

    def _run_dynamic_sql(
        self,
        into_names: list[str],
        parameters: dict[str, ScriptVariable],
        statement: Statement,
        context: StatementContext,
        sql: str,
    ) -> None:
        """Run `sql` with the USING `parameters`, and assign the result of its last query to `into_names`."""
        nodes = parse_dynamic_sql(sql, context)
        if into_names and nodes and isinstance(last_node := nodes[-1], ast.QueryStatement):
            nodes[-1] = ast.SetStatement(into_names, Subquery(last_node.query, "SCALAR"))
        run_body = partial(self.run_statements, [statement._replace(node=node) for node in nodes])
        with self.session.enter_string_literal(True):
            final_variables = self._run_with_local_variables(parameters, run_body)
        self.session.state.variables.update({name: final_variables.get(name, ScriptVariable()) for name in into_names})


def _convert_to_unparsed(node: ast.StatementNode, reason: str) -> ast.UnparsedStatement:
    """Return an `UnparsedStatement` that lists the table or variables that `node` may change."""
    match node:
        case ast.CreateStatement():
            return ast.UnparsedStatement(reason, node.path, node.temporary)
        case ast.ModifyStatement():
            return ast.UnparsedStatement(reason, node.table.path, may_change_schema=False)
        case ast.AlterStatement():
            return ast.UnparsedStatement(reason, node.path)
        case ast.DeclareStatement() | ast.SetStatement():
            return ast.UnparsedStatement(reason, variables=tuple(node.names))
        case ast.ExecuteImmediateStatement():
            return ast.UnparsedStatement(reason, variables=tuple(node.into))
        case ast.CallStatement():
            names = (argument.path[0].lower() for argument in node.arguments if isinstance(argument, NameRef))
            return ast.UnparsedStatement(reason, variables=tuple(names))
    return ast.UnparsedStatement(reason)
