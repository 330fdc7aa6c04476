"""Run every path through branches, loops and exception handlers, and merge the states where paths join."""

from collections.abc import Callable, Iterable, Iterator, Sequence

from bq_lineage.sql.interpreting.outputs import ControlDependency, OutputCollector
from bq_lineage.sql.limits import MAX_UNROLLED_TOKENS
from bq_lineage.sql.resolving.session import SessionState, SqlSession
from bq_lineage.sql.resolving.string_values import LoopUnrolling

_MIN_BODY_TOKENS = 50  # The approximate fixed cost, in tokens, of running a loop body.

_Branch = tuple[Callable[[], ControlDependency], Callable[[], None]]
"""A function that evaluates the branch's condition, and a function that runs its body."""


class ControlFlow:
    """Tracks the execution paths through a script. `session.state` is the state of the current path."""

    def __init__(self, session: SqlSession, outputs: OutputCollector) -> None:
        self.session = session
        self.outputs = outputs
        self.is_reachable = True
        """False after a jump, until the next point where paths join."""
        self._jump_states: dict[str, list[SessionState]] = {"RETURN": [], "RAISE": [], "BREAK": []}
        """The states at pending jumps, keyed by the kind of jump or by the enclosing label that it exits."""
        self._handler_depth = 0
        self._open_transaction: tuple[object, Callable[[], None]] | None = None
        """The statement list that began the open transaction, and a function that rolls it back."""

    def run_transaction_statement(self, verb: str, block: object) -> None:
        """Run the statement `verb` (BEGIN, COMMIT or ROLLBACK), which is in the statement list `block`.

        A ROLLBACK discards writes only if it always runs: in the same `block` as the BEGIN, with no COMMIT between.
        """
        transaction = self._open_transaction
        self._open_transaction = None
        if verb == "BEGIN":
            temporary_tables = self.session.state.temporary_tables.copy()
            flow_counts = {output: len(flows) for output, flows in self.outputs.flows.items()}
            self.session.consume_budget((len(flow_counts) + len(temporary_tables)) // 25)

            def restore_snapshot() -> None:
                self.session.state.temporary_tables = temporary_tables
                flows = self.outputs.flows
                self.outputs.flows = {output: flows[output][:count] for output, count in flow_counts.items()}

            self._open_transaction = (block, restore_snapshot)
        elif verb == "ROLLBACK" and transaction:
            begin_block, roll_back = transaction
            if begin_block is block:
                roll_back()

    def record_jump(self, kind: str, label: str | None) -> None:
        """End the current path, and save its state for the jump's destination."""
        key = label if label and label in self._jump_states else kind
        self._jump_states[key].append(self.session.state.copy())
        self.is_reachable = False

    def save_state_for_handlers(self) -> None:
        """Save the current state for the enclosing exception handlers, before a statement discards part of it."""
        if self._handler_depth:
            self.session.consume_budget(self.session.state.entry_count // 250)
            self._jump_states["RAISE"].append(self.session.state.copy())

    def _get_fallthrough_states(self) -> list[SessionState]:
        return [self.session.state] if self.is_reachable else []

    def _merge_states(self, states: Sequence[SessionState]) -> None:
        self.is_reachable = bool(states)
        if states:
            self.session.state = self.session.merge_states(states)

    def _count_pending_exits(self) -> int:
        """Return the number of pending jumps other than RAISE."""
        return sum(len(states) for key, states in self._jump_states.items() if key != "RAISE")

    def run_branches(self, branches: Iterable[_Branch], *, is_exhaustive: bool) -> None:
        """Run each of `branches` from the current state. A branch depends on its own condition and all earlier ones.

        `is_exhaustive` is True if one of the branches always runs.
        """
        session = self.session
        outputs = self.outputs
        start_state = session.state
        exit_count = self._count_pending_exits()
        branch_dependency = outputs.dependency._replace(is_conditional=True)
        final_dependency = outputs.dependency
        end_states = [] if is_exhaustive else [start_state]
        for evaluate_condition, run_body in branches:
            session.state = start_state.copy()
            self.is_reachable = True
            outputs.dependency = branch_dependency = branch_dependency.union(evaluate_condition())
            run_body()
            end_states += self._get_fallthrough_states()
            if self._count_pending_exits() > exit_count:  # Later statements run only if this branch does not jump.
                final_dependency = final_dependency.union(outputs.dependency)
                exit_count = self._count_pending_exits()
        outputs.dependency = final_dependency
        self._merge_states(end_states)

    def run_loop(self, run_body: Callable[[], None], token_count: int, *, is_skippable: bool) -> None:
        """Call `run_body` until the state reaches a fixed point. Each repetition consumes `token_count` of the budget.

        `is_skippable` is True if the loop may run zero times.
        """
        session = self.session
        outputs = self.outputs
        outer_dependency = outputs.dependency
        outer_break_states = self._jump_states["BREAK"]
        exit_count = self._count_pending_exits()
        outputs.dependency = outer_dependency._replace(is_conditional=True)
        try:
            while True:
                start_state = session.state
                start_dependency = outputs.dependency
                session.state = start_state.copy()
                self._jump_states["BREAK"] = []
                run_body()
                end_states = [*self._get_fallthrough_states(), *self._jump_states["BREAK"]]
                session.state = session.merge_states([start_state, *end_states], widen=True)
                self.is_reachable = True
                if session.state == start_state and outputs.dependency == start_dependency:
                    break
                session.consume_budget(token_count)
            if end_states and not is_skippable:  # Values that the body overwrites do not survive the loop.
                session.state = session.merge_states(end_states, widen=True)
        finally:
            self._jump_states["BREAK"] = outer_break_states
            if self._count_pending_exits() == exit_count:
                outputs.dependency = outer_dependency

    def run_unrolled(self, run_body: Callable[[], None], token_count: int) -> None:
        """Call `run_body` as a separate branch for each constant that the loop's counter selects."""
        session = self.session
        token_count = max(token_count, _MIN_BODY_TOKENS)
        unrolling = LoopUnrolling(MAX_UNROLLED_TOKENS // token_count)

        def generate_branches() -> Iterator[_Branch]:
            yield ControlDependency, run_body
            while unrolling.pending_indexes[1:]:
                del unrolling.pending_indexes[0]
                session.consume_budget(token_count)
                yield ControlDependency, run_body

        session.unrolled_loops.append(unrolling)
        try:
            self.run_branches(generate_branches(), is_exhaustive=True)
        finally:
            session.unrolled_loops.pop()

    @property
    def has_exception_handler(self) -> bool:
        return self._handler_depth > 0

    def run_with_handler(self, run_body: Callable[[], None], run_handler: Callable[[], None]) -> None:
        """Call `run_body`, then call `run_handler` with the merged states in which the body may fail."""
        session = self.session
        outputs = self.outputs
        start_state = session.state.copy()
        outer_raise_states = self._jump_states["RAISE"]
        self._jump_states["RAISE"] = []
        self._handler_depth += 1
        try:
            run_body()
        finally:
            self._handler_depth -= 1
        body_end_states = self._get_fallthrough_states()
        outer_dependency = outputs.dependency
        self._merge_states([start_state, session.state, *self._jump_states["RAISE"]])
        self._jump_states["RAISE"] = outer_raise_states
        outputs.dependency = outer_dependency._replace(is_conditional=True)
        run_handler()
        outputs.dependency = outer_dependency
        self._merge_states(body_end_states + self._get_fallthrough_states())

    def run_with_label(self, label: str | None, run_body: Callable[[], None]) -> None:
        """Call `run_body` as a block or loop that `LEAVE label` exits."""
        if label is None:
            run_body()
            return
        outer_dependency = self.outputs.dependency
        exit_count = self._count_pending_exits()
        outer_leave_states = self._jump_states.get(label)
        self._jump_states[label] = leave_states = list[SessionState]()
        try:
            run_body()
        finally:
            del self._jump_states[label]
            if outer_leave_states is not None:  # A calling script or procedure uses the same label.
                self._jump_states[label] = outer_leave_states
        self._merge_states(self._get_fallthrough_states() + leave_states)
        if self._count_pending_exits() == exit_count:
            self.outputs.dependency = outer_dependency

    def run_routine_body(self, run_body: Callable[[], None]) -> None:
        """Call `run_body` as a procedure or script that RETURN exits."""
        outer_dependency = self.outputs.dependency
        outer_return_states = self._jump_states["RETURN"]
        self._jump_states["RETURN"] = []
        run_body()
        self._merge_states(self._get_fallthrough_states() + self._jump_states["RETURN"] or [self.session.state])
        self.outputs.dependency = outer_dependency
        self._jump_states["RETURN"] = outer_return_states
