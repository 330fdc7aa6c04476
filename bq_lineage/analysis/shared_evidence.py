"""Share what each action or script proves about tables of unknown schema with the others in the same input."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from bq_lineage.analysis.catalog import CatalogEntries
from bq_lineage.analysis.result import AnalysisResult
from bq_lineage.flows import iter_flow_sources
from bq_lineage.model import ColumnSource, Dataset, Run
from bq_lineage.sql.column_evidence import DEFINING_CHANGES, ColumnEvidence, ColumnKey

MAX_EVIDENCE_PASSES = 3
"""A name that one pass resolves can prove further columns. The limit keeps the analysis linear."""


def collect_evidence(
    results: Sequence[AnalysisResult], proven_paths: Iterable[Mapping[Dataset, Collection[str]]]
) -> ColumnEvidence:
    """Return the evidence of `results` and of the `proven_paths` of their scripts."""
    writes = [flow for result in results for flow in result.flows if flow.output]
    definition_counts = Counter(flow.output for flow in writes if flow.lifecycle_change in DEFINING_CHANGES)
    redefined_tables = {table for table, count in definition_counts.items() if table and count > 1}
    named_sources = (source for result in results for source in _iter_external_sources(result))
    return ColumnEvidence(writes, proven_paths, named_sources, redefined_tables)


def _iter_external_sources(result: AnalysisResult) -> Iterator[ColumnSource]:
    """Yield the sources of `result`, except in the tables that it fills by a star, which it may read before that."""
    own_tables = {flow.output for flow in result.flows if flow.pass_throughs}
    for flow in filter(None, (*result.flows, result.other_reads)):
        yield from (source for source in iter_flow_sources(flow) if source.dataset not in own_tables)


def find_proven_columns(evidence: ColumnEvidence, lookups: Iterable[CatalogEntries]) -> CatalogEntries:
    """Return a catalog entry for each column in `lookups` that was not found and that `evidence` proves."""
    return {
        key: True
        for entries in lookups
        for key, value in entries.items()
        if value is None and isinstance(key, ColumnKey) and evidence.has_column(key)
    }


def expand_run_stars(run: Run, evidence: ColumnEvidence) -> Run:
    """Return `run` with edges for the columns that it copies by a star and that other runs name."""
    if not any(flow.pass_throughs for flow in run.flows):
        return run
    return run.replace(flows=tuple(map(evidence.expand_stars, run.flows)))
