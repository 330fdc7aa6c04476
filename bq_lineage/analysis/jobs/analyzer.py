"""Derive the flows of BigQuery jobs.

Job history repeats the same queries with different literals, so results are cached by SQL fingerprint.
"""

import math
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Hashable
from typing import NamedTuple

from bq_lineage.analysis.catalog import Catalog
from bq_lineage.analysis.effects import has_taken_effect, is_script
from bq_lineage.analysis.jobs.query import analyze_job_sql, build_statement_result, split_temporary_tables
from bq_lineage.analysis.jobs.routines import find_called_ids, get_routine_ids
from bq_lineage.analysis.jobs.scope import JobScope
from bq_lineage.analysis.jobs.script import analyze_script_job
from bq_lineage.analysis.jobs.temporary_tables import TemporaryTableStore, remove_temporary_inputs
from bq_lineage.analysis.jobs.transfer import analyze_transfer_job
from bq_lineage.analysis.result import AnalysisResult
from bq_lineage.model import BigQueryJob
from bq_lineage.sql.context import ScriptLineage
from bq_lineage.sql.fingerprint import fingerprint_sql
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.temporary_tables.usage import find_table_usage

_MAX_CACHE_CHARACTERS = 4 * 2**20  # The cached results take about ten bytes per character of SQL.
_CACHE_ENTRY_OVERHEAD_CHARACTERS = 1500


class _CachedQuery(NamedTuple):
    script: ScriptLineage
    result: AnalysisResult
    character_count: int


class _QueryCache:
    """Evicts the least recently used entries when their SQL exceeds `max_character_count`."""

    def __init__(self, max_character_count: int) -> None:
        self._entries: OrderedDict[Hashable, _CachedQuery] = OrderedDict()
        self._free_character_count = max_character_count

    def get_entry(self, key: Hashable) -> _CachedQuery | None:
        if entry := self._entries.get(key):
            self._entries.move_to_end(key)
        return entry

    def add_entry(self, key: Hashable, entry: _CachedQuery) -> None:
        self._entries[key] = entry
        self._free_character_count -= entry.character_count
        while self._free_character_count < 0:
            self._free_character_count += self._entries.popitem(last=False)[1].character_count


class JobAnalyzer:
    """Analyzes each job with only its `related_jobs`, so neither their order nor their sharding changes an edge."""

    def __init__(self, catalog: Catalog, matcher: TemporaryTableMatcher) -> None:
        self.catalog = catalog
        self._matcher = matcher
        routines = catalog.fetched_routines
        self._routine_ids = get_routine_ids(routines)
        self._routine_times = sorted(routine.modified_time for routine in routines.values())
        self._empty_scope = JobScope(matcher, {}, -math.inf)
        self._cache = _QueryCache(_MAX_CACHE_CHARACTERS)
        # Most temporary tables have a new name in each run, so their queries must not evict those that repeat.
        self._shared_table_cache = _QueryCache(_MAX_CACHE_CHARACTERS // 8)

    def analyze_job(self, job: BigQueryJob) -> AnalysisResult:
        """Return the lineage of `job`. Writes that did not take effect are returned as `planned_flows` only."""
        reads = find_table_usage(job, self._matcher).reads
        calls_known_routine = self._routine_ids and any(
            not self._routine_ids.isdisjoint(find_called_ids(statement.sql)) for statement in (job, *job.children)
        )
        if not (reads or calls_known_routine):
            return self._analyze_effects(job, self._empty_scope)
        store = TemporaryTableStore(self._matcher, self.catalog, self._analyze_in_scope)
        # The job name comes from the job's record alone, so that it is the same whatever else is available.
        own_result = self._analyze_effects(job, self._empty_scope._replace(temporary_tables=store.get_contents(reads)))
        for related_job in job.related_jobs:
            store.apply_job(related_job)
        result = self._analyze_effects(
            job, JobScope(self._matcher, store.get_contents(reads), job.start_time.timestamp())
        )
        return result._replace(
            unresolved=tuple(dict.fromkeys((*result.unresolved, *store.get_unresolved(reads)))),
            planned_flows=own_result.planned_flows or own_result.flows,
        )

    def _analyze_effects(self, job: BigQueryJob, scope: JobScope) -> AnalysisResult:
        result = remove_temporary_inputs(self._analyze_in_scope(job, scope), self._matcher)
        if has_taken_effect(job) or is_script(job) or not any(flow.output for flow in result.flows):
            return result
        return result._replace(flows=(), planned_flows=result.planned_flows or result.flows)

    def _analyze_in_scope(self, job: BigQueryJob, scope: JobScope) -> AnalysisResult:
        if job.type != "QUERY":
            return analyze_transfer_job(job, scope, self.catalog)
        if is_script(job):
            return analyze_script_job(job, scope, self._analyze_sql, self.catalog)
        return self._analyze_with_cache(job, scope).result

    def _analyze_sql(self, job: BigQueryJob, scope: JobScope) -> ScriptLineage:
        return self._analyze_with_cache(job, scope).script

    def _analyze_with_cache(self, job: BigQueryJob, scope: JobScope) -> _CachedQuery:
        sql = job.sql or ""
        key: Hashable = (
            fingerprint_sql(sql),
            job.sql_truncated,
            job.legacy_sql,
            job.statement_type,
            job.lifecycle_change,
            scope.variables,
            scope.staging_tables,
            tuple(scope.get_tables_by_key(sql).items()) if scope.temporary_tables else None,
            bisect_right(self._routine_times, scope.max_routine_time),
            job.project,
            job.default_dataset,
            job.external_tables,
            split_temporary_tables(job.input_datasets),
            job.referenced_views,
            split_temporary_tables(job.output_datasets),
        )
        listed_tables = job.input_datasets + job.output_datasets
        uses_shared_table = (
            scope.temporary_tables or scope.staging_tables or any(map(self._matcher.is_staging, listed_tables))
        )
        cache = self._shared_table_cache if uses_shared_table else self._cache
        entry = cache.get_entry(key)
        if entry and entry.script.literal_dependent:
            key = key, sql
            entry = cache.get_entry(key)
        if entry is None:
            script = analyze_job_sql(job, scope, self.catalog)
            result = build_statement_result(job, script, scope)
            entry = _CachedQuery(script, result, len(sql) + _CACHE_ENTRY_OVERHEAD_CHARACTERS)
            cache.add_entry(key, entry)
        return entry
