"""Collect a script's writes: as flows for persistent tables, and as session state for temporary tables."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset, DatasetKind, Flow, LifecycleChange, Schema
from bq_lineage.sql.resolving.collector import ColumnCollector
from bq_lineage.sql.resolving.scope import StatementContext
from bq_lineage.sql.resolving.session import TemporaryTable
from bq_lineage.sql.resolving.values import NO_SOURCES, Relation, SourceSet


class ControlDependency(NamedTuple):
    """The datasets and columns that determine whether a statement runs."""

    inputs: frozenset[Dataset] = frozenset()
    sources: SourceSet = NO_SOURCES
    is_conditional: bool = False

    def union(self, other: ControlDependency) -> ControlDependency:
        return ControlDependency(
            self.inputs | other.inputs, self.sources | other.sources, self.is_conditional or other.is_conditional
        )


class OutputCollector:
    """Records writes, adding the current control dependency to each."""

    def __init__(self) -> None:
        self.flows: dict[Dataset, list[Flow]] = {}
        self.dependency = ControlDependency()
        self.has_conditional_writes = False
        """A table or variable was written inside a branch, loop or exception handler."""

    def write_temporary_table(
        self, key: str, relation: Relation, context: StatementContext, previous_inputs: Iterable[Dataset] = ()
    ) -> None:
        """Set the temporary table `key` to `relation`. `previous_inputs` are the earlier inputs that it keeps."""
        self.has_conditional_writes |= self.dependency.is_conditional
        context.session.state.temporary_tables[key] = TemporaryTable(
            Relation(relation.row, relation.row_sources | self.dependency.sources),
            self.dependency.inputs.union(context.inputs, previous_inputs),
        )

    def add_flow(
        self,
        output: Dataset,
        context: StatementContext,
        collector: ColumnCollector | None = None,
        row_sources: SourceSet = NO_SOURCES,
        *,
        schema: Schema | None = None,
        kind: DatasetKind = "table",
        lifecycle_change: LifecycleChange | None = None,
        renamed_from: Dataset | None = None,
        description: str | None = None,
    ) -> None:
        """Add a flow from `context.inputs` to `output`, with the columns in `collector`."""
        dependency = self.dependency
        collector = collector or ColumnCollector()
        # A conditional DROP may only prepare for an unconditional CREATE. If it does not, its flow is `possible`.
        self.has_conditional_writes |= dependency.is_conditional and lifecycle_change != "DROP"
        flow = Flow(
            output,
            tuple(sorted(context.inputs | dependency.inputs)),
            "possible" if dependency.is_conditional else "sql",
            collector.build_columns(),
            collector.normalize_sources(row_sources | dependency.sources | collector.shared_sources),
            schema,
            kind,
            lifecycle_change,
            renamed_from,
            tuple(sorted(collector.pass_throughs)),
            tuple(collector.unresolved_columns),
            description,
        )
        context.session.proven_columns.record_write(flow)
        self.flows.setdefault(output, []).append(flow)
        _report_omitted_edges(collector, context)


def _report_omitted_edges(collector: ColumnCollector, context: StatementContext) -> None:
    """Add an unresolved reference to `context` for each kind of column edge that `collector` could not list."""
    unexpanded_sources = {source[:2] for source in collector.unexpanded_sources}
    for dataset, field in sorted(unexpanded_sources | {entry.source[:2] for entry in collector.pass_throughs}):
        subject = f"fields of {context.mask_name(field)} in" if field else "columns of"
        context.add_unresolved(
            f"Some {subject} {names.format_dataset(dataset)} are unknown and were omitted: supply its schema",
            line=context.star_lines.get((dataset, field)),
            is_pass_through=(dataset, field) not in unexpanded_sources,
        )
    if any(source.type == "DIRECT" for source in collector.shared_sources):
        context.add_unresolved(
            "There are too many column edges, so the sources that many columns share are listed once"
        )
    elif collector.has_computed_unknown_columns:
        context.add_unresolved("Some computed columns have unknown names and were omitted")
