"""Add the inputs that reach a script's write through a variable, condition or function.

The child job that performs the write does not list these inputs.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from bq_lineage.analysis.jobs.statistics import TemporaryTableTracker, contains_table_name
from bq_lineage.flows import merge_flows
from bq_lineage.model import BigQueryJob, ColumnSource, Dataset, Flow
from bq_lineage.sql.context import ScriptLineage

_WORD_PATTERN = re.compile(r"\w+")


@dataclass
class _WriteSummary:
    """A summary of the statements that wrote one output."""

    listed_inputs: set[Dataset] = field(default_factory=set)
    uses_variables: bool = False
    last_statement_index: float = float("inf")


def add_indirect_inputs(
    flows: tuple[Flow, ...], script: ScriptLineage, statements: list[BigQueryJob], tracker: TemporaryTableTracker
) -> Iterator[Flow]:
    """Yield `flows` with the inputs that `script` predicts and the committed `statements` read before the write."""
    planned_flows = {flow.output: flow for flow in script.flows}
    planned_inputs = {table for flow in script.flows for table in flow.inputs}
    first_read_indexes: dict[Dataset, int] = {}
    selected_words: set[str] = set()
    writes: dict[Dataset | None, _WriteSummary] = defaultdict(_WriteSummary)
    for index, statement in enumerate(statements):
        listed_inputs = tracker.add_job(statement)
        sql = statement.sql or ""
        if statement.statement_type == "SELECT":  # BigQuery runs an expression that reads a table as a SELECT job.
            selected_words.update(_WORD_PATTERN.findall(sql.lower()))
            for table in planned_inputs.difference(first_read_indexes):
                if table in listed_inputs or contains_table_name(sql, table):
                    first_read_indexes[table] = index
        elif not statement.skipped:
            for output in statement.output_datasets:
                write = writes[output]
                write.listed_inputs |= listed_inputs
                write.uses_variables |= bool(script.variables) and _contains_variable(sql, script.variables)
                write.last_statement_index = index
    for flow in flows:
        planned_flow = planned_flows.get(flow.output) or Flow(None)
        write = writes.get(flow.output) or _WriteSummary(uses_variables=True)
        write_index = write.last_statement_index
        read_before_write = {
            table for table in planned_flow.inputs if first_read_indexes.get(table, write_index) < write_index
        }
        if inputs := read_before_write | write.listed_inputs.intersection(planned_flow.inputs).difference(flow.inputs):
            required_words = selected_words if script.has_branches else None
            confirmed = _filter_confirmed_sources(planned_flow, read_before_write, required_words, write.uses_variables)
            indirect_flow = Flow(flow.output, tuple(inputs), "job", confirmed.columns, confirmed.row_sources)
            flow = merge_flows([flow, indirect_flow])
        yield flow


def _contains_variable(sql: str, variables: frozenset[str]) -> bool:
    return not variables.isdisjoint(_WORD_PATTERN.findall(sql.lower()))


def _filter_confirmed_sources(
    planned_flow: Flow, tables: set[Dataset], selected_words: set[str] | None, uses_variables: bool
) -> Flow:
    """Return `planned_flow` with only its column sources in `tables`.

    `planned_flow` has the sources of every branch, so each column must also occur in `selected_words`, if given.
    """

    def is_confirmed(source: ColumnSource) -> bool:
        is_selected = selected_words is None or source.field.partition(".")[0].lower() in selected_words
        return source.dataset in tables and is_selected

    if uses_variables:
        return filter_column_sources(planned_flow, is_confirmed)
    return filter_column_sources(
        replace(planned_flow, columns=()), lambda source: source.subtype == "CONDITIONAL" and is_confirmed(source)
    )


def iterate_column_sources(flow: Flow) -> Iterator[ColumnSource]:
    yield from flow.row_sources
    for column in flow.columns:
        yield from column.sources


def filter_column_sources(flow: Flow, predicate: Callable[[ColumnSource], bool]) -> Flow:
    """Return `flow` with the column sources that satisfy `predicate`.

    A column that has no sources left is removed, because an empty list would describe it as a constant.
    """
    columns = tuple(
        column._replace(sources=sources)
        for column in flow.columns
        if (sources := tuple(filter(predicate, column.sources)))
    )
    return replace(
        flow,
        columns=columns,
        row_sources=tuple(filter(predicate, flow.row_sources)),
        pass_throughs=tuple(entry for entry in flow.pass_throughs if predicate(entry.source)),
    )
