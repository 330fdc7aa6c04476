"""Report the stored or live jobs that Dataform ran as the actions of a graph."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from datetime import datetime
from typing import TYPE_CHECKING

from bq_lineage.model import DataformGraph, Event, Run
from bq_lineage.pipeline.selection import ShardFilter, get_shard_key
from bq_lineage.pipeline.stages import analyze_items, attach_fetched_jobs, select_runs
from bq_lineage.spec import get_event_shard_key
from bq_lineage.tally import Tally

if TYPE_CHECKING:
    from bq_lineage.analysis.analyzer import RunAnalyzer
    from bq_lineage.sources.bigquery.client import BigQueryClient


def analyze_items_with_graph(
    items: Iterable[Run | Event],
    graph: DataformGraph,
    analyzer: RunAnalyzer,
    *,
    bigquery: BigQueryClient | None,
    include_reads: bool,
    select: Sequence[str],
    exclude: Sequence[str],
    is_in_shard: ShardFilter | None,
    tally: Tally,
    min_end_time: datetime | None = None,
    now: datetime | None = None,
) -> Iterator[Run | Event]:
    """Yield the jobs in `items` that match no action of `graph`, then the matched actions, then the stored events.

    Runs that ended before `min_end_time` are dropped after matching. `now` is the time at which live jobs were listed.
    """
    from bq_lineage.sources.dataform.job_matching.matcher import match_jobs_to_actions

    stored_events: list[Event] = []
    action_runs: list[Run] = []

    def iterate_job_runs() -> Iterator[Run]:
        for item in items:
            if isinstance(item, Run):
                yield item
            elif is_in_shard is None or is_in_shard(get_event_shard_key(item)):
                stored_events.append(item)

    def iterate_unmatched_runs() -> Iterator[Run]:
        for run in match_jobs_to_actions(iterate_job_runs(), graph, tally, now):
            if min_end_time and run.end_time < min_end_time:
                continue
            if run.kind == "action":
                action_runs.append(run)
            elif is_in_shard is None or is_in_shard(get_shard_key(run)):
                yield run

    yield from analyze_items(
        iterate_unmatched_runs(), analyzer, bigquery=bigquery, include_reads=include_reads, tally=tally
    )
    analyzed_runs = analyzer.analyze_graph(graph, attach_fetched_jobs(action_runs, bigquery))
    yield from select_runs(analyzed_runs, tally, select=select, exclude=exclude, is_in_shard=is_in_shard)
    yield from stored_events
