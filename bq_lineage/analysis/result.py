"""The result of analyzing a run, and the rules for skipping jobs that write nothing."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from bq_lineage.analysis.effects import sum_output_statistics
from bq_lineage.flows import merge_flows
from bq_lineage.model import Dataset, Flow, Run, UnresolvedItem
from bq_lineage.sql.context import ScriptLineage, TableContents

_TABLE_WRITE_STATEMENT_TYPES = ("INSERT", "UPDATE", "DELETE", "MERGE", "CREATE_TABLE_AS_SELECT", "LOAD_DATA")
_WRITE_STATEMENT_TYPES = (*_TABLE_WRITE_STATEMENT_TYPES, "EXPORT_DATA")


class AnalysisResult(NamedTuple):
    """The fields of a `Run` that analysis sets, and the state that later jobs may use."""

    flows: tuple[Flow, ...] = ()
    unresolved: tuple[UnresolvedItem, ...] = ()
    statement_count: int = 0
    planned_flows: tuple[Flow, ...] = ()
    other_reads: Flow | None = None
    temporary_tables: Mapping[str, TableContents] = {}
    variables: frozenset[str] = frozenset()
    calls_unknown_routine: bool = False

    def apply_to_run(self, run: Run) -> Run:
        """Return a copy of `run` with this result and the output statistics of its jobs."""
        return run.replace(
            flows=self.flows,
            unresolved=self.unresolved,
            statement_count=self.statement_count,
            planned_flows=self.planned_flows,
            other_reads=self.other_reads,
            output_statistics=sum_output_statistics(run.jobs),
        )


def get_script_flows(script: ScriptLineage) -> tuple[Flow, ...]:
    """Return the writes of `script`, or its reads if it writes nothing."""
    return script.flows or ((script.result,) if script.result else ())


def build_script_result(script: ScriptLineage) -> AnalysisResult:
    return AnalysisResult(
        get_script_flows(script),
        script.unresolved,
        script.statement_count,
        other_reads=script.other_reads,
        temporary_tables=script.temporary_tables,
        variables=script.variables,
        calls_unknown_routine=bool(script.unknown_routines),
    )


def all_tables_resolved(unresolved: Iterable[UnresolvedItem]) -> bool:
    """Return whether `unresolved` concerns only columns, so that the table lineage is complete."""
    return all(item.level == "column" for item in unresolved)


def get_skip_reason(run: Run) -> str | None:
    """Return why the job of `run` is skipped, or None if it wrote, or may have tried to write, a persistent dataset."""
    job = run.jobs[0]
    if job.skipped:
        return "moves no data"
    if any(flow.output for flow in (*run.flows, *run.planned_flows)):
        return None
    if job.type != "QUERY":
        return "writes a temporary table" if job.output_datasets else None
    if run.status != "COMPLETE" and job.statement_type != "SCRIPT":
        return None if job.statement_type in _WRITE_STATEMENT_TYPES else "failed with no known write"
    if job.statement_type == "SELECT" or (job.statement_type is None and job.output_datasets and not job.children):
        return "only reads"
    if job.statement_type in _TABLE_WRITE_STATEMENT_TYPES and job.output_datasets:
        return "writes a temporary table"
    if all_tables_resolved(run.unresolved):
        return "only reads" if run.flows else "moves no data"
    return None


def merge_flows_by_output(flows: Iterable[Flow]) -> tuple[Flow, ...]:
    """Merge `flows` into one flow per output. A flow without an output is kept only if there are no writes."""
    flows_by_output: dict[Dataset | None, list[Flow]] = {}
    for flow in flows:
        flows_by_output.setdefault(flow.output, []).append(flow)
    return tuple(merge_flows(group) for output, group in flows_by_output.items() if output or len(flows_by_output) == 1)
