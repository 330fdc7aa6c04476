"""Deduplicate stored jobs, and join child jobs to their scripts at the end of the input."""

import pickle
import re
from collections.abc import Iterator

from bq_lineage.model import BigQueryJob
from bq_lineage.sources.bigquery.formats.job_fields import UnfinishedJob
from bq_lineage.sources.bigquery.record_detail import get_detail_score, may_have_better_record
from bq_lineage.sources.bigquery.related_jobs import RelatedJobIndex, needs_related_jobs, open_temporary_database
from bq_lineage.sources.bigquery.runs import get_job_sort_key
from bq_lineage.temporary_tables.patterns import TemporaryTableMatcher
from bq_lineage.temporary_tables.usage import NO_USAGE, find_table_usage

MAX_SCRIPT_DEPTH = 64
"""The nesting limit for scripts. BigQuery allows 50 nested procedure calls."""

_CREATE_TABLES = """
    PRAGMA cache_size = -16384;
    CREATE TABLE seen (project, id, is_reported, PRIMARY KEY (project, id)) WITHOUT ROWID;
    CREATE TABLE deferred (project, id, parent_id, detail_score, is_script, start_time, end_time, job,
        UNIQUE (project, id));
    BEGIN;
"""
_UPSERT_DEFERRED_JOB = """
    INSERT INTO deferred VALUES (?, ?, ?, ?, ?, ?, ?, ?) ON CONFLICT (project, id) DO UPDATE
    SET parent_id = excluded.parent_id, detail_score = excluded.detail_score, is_script = excluded.is_script,
        job = excluded.job
    WHERE excluded.detail_score > detail_score
"""
_MARK_REPORTED = """
    INSERT INTO seen VALUES (?, ?, 1) ON CONFLICT (project, id) DO UPDATE SET is_reported = 1 WHERE NOT is_reported
"""
_SELECT_TOP_LEVEL_JOBS = "SELECT project, id, job FROM deferred WHERE parent_id ISNULL"
_SELECT_DETAIL_SCORE = "SELECT detail_score FROM deferred WHERE project = ? AND id = ?"
_SELECT_CHILDREN = "SELECT job FROM deferred WHERE project = ? AND parent_id = ?"
_SELECT_MISSING_PARENTS = """
    SELECT DISTINCT project, parent_id FROM deferred AS child
    WHERE parent_id NOTNULL
        AND NOT EXISTS (SELECT 1 FROM deferred WHERE project = child.project AND id = child.parent_id)
"""
_CREATE_ORPHAN_GROUPS = """
    CREATE TEMP TABLE orphan_groups AS
    SELECT project, parent_id, min(start_time), max(end_time) FROM deferred WHERE parent_id GLOB '[?]*' GROUP BY 1, 2
"""
_SELECT_ENCLOSING_SCRIPTS = """
    SELECT job FROM deferred
    WHERE is_script AND parent_id ISNULL AND project = ? AND start_time BETWEEN ? AND ? AND end_time >= ?
"""
# The legacy audit format has no parent id. Siblings are recognized by their ids, which differ only in the last number.
_CHILD_ID_PATTERN = re.compile(r"(script_job_[0-9a-f]+)_\d+")
_INDIRECT_SQL_PATTERN = re.compile(r"\b(?:call|execute\s+immediate)\s", re.IGNORECASE)
_ORPHAN_GROUP_PREFIX = "?"
_MAX_SCRIPT_DURATION_SECONDS = 48 * 3600


class JobIndex:
    """The jobs of one replay. Call `add_job` for every job, and then `iterate_deferred_jobs`."""

    def __init__(self, matcher: TemporaryTableMatcher) -> None:
        self._matcher = matcher
        self._has_indexed_scripts = False
        self._has_deferred_statement = False
        self._database = open_temporary_database()
        self._database.executescript(_CREATE_TABLES)
        self._execute = self._database.cursor().execute
        self._related_index = RelatedJobIndex(self._database, matcher)
        self.unjoined_child_count = 0
        """After `iterate_deferred_jobs`: the children of no top-level job, as when parent ids form a cycle."""
        self.placeholder_parent_count = 0
        """After `iterate_deferred_jobs`: the scripts of which only the children were found."""

    def close(self) -> None:
        self._database.close()

    def add_job(self, job: BigQueryJob) -> bool:
        """Add `job`. Return True if it can be reported now, and False if it is a duplicate or is deferred."""
        parent_id = job.parent_id
        if parent_id is None and (match := _CHILD_ID_PATTERN.fullmatch(job.id)):
            parent_id = _ORPHAN_GROUP_PREFIX + match[1]
        is_script = job.statement_type == "SCRIPT" or bool(job.child_count)
        may_be_script = is_script or (job.type == "QUERY" and not job.statement_type)
        if parent_id is None and not may_be_script:
            is_final = not may_have_better_record(job)
            if job.transaction_id or find_table_usage(job, self._matcher) is not NO_USAGE:
                self._related_index.add_job(job)
                is_final &= not needs_related_jobs(job, self._matcher)
            if is_final and not (self._has_deferred_statement and self._has_better_record(job)):
                return self._mark_reported(job.project, job.id)
            self._has_deferred_statement = True
        # Of two records of the same job, the one with the higher score is kept.
        detail_score = get_detail_score(job)
        timestamps = job.start_time.timestamp(), job.end_time.timestamp()
        row = job.project, job.id, parent_id, detail_score, is_script, *timestamps, pickle.dumps(job)
        self._execute(_UPSERT_DEFERRED_JOB, row)
        return False

    def add_unfinished_job(self, job: UnfinishedJob) -> None:
        """Record `job` as unfinished, unless another record shows that it finished."""
        if job.parent_id is None and not _CHILD_ID_PATTERN.fullmatch(job.id):
            self._execute("INSERT OR IGNORE INTO seen VALUES (?, ?, 0)", (job.project, job.id))

    def iterate_unfinished_ids(self) -> Iterator[str]:
        """Yield the ids of the top-level jobs that never finished. Call this after `iterate_deferred_jobs`."""
        return (job_id for (job_id,) in self._database.execute("SELECT id FROM seen WHERE NOT is_reported"))

    def iterate_deferred_jobs(self) -> Iterator[BigQueryJob]:
        """Yield the deferred top-level jobs with their children, then a placeholder for each missing script."""
        self._execute("CREATE INDEX children ON deferred (project, parent_id) WHERE parent_id NOTNULL")
        self._assign_orphan_jobs()
        [self.unjoined_child_count] = self._execute("SELECT count(*) FROM deferred WHERE parent_id NOTNULL").fetchone()
        for project, job_id, pickled in self._database.execute(_SELECT_TOP_LEVEL_JOBS):
            job = self._load_job(pickled, None, 0)
            if self._mark_reported(project, job_id):
                yield self._attach_related_jobs(job)
        for project, parent_id in self._database.execute(_SELECT_MISSING_PARENTS):
            children = self._load_children(project, parent_id, 0)
            # A script that is still running is left, with its children, for a later export.
            if not self._execute("SELECT 1 FROM seen WHERE project = ? AND id = ?", (project, parent_id)).fetchone():
                self.placeholder_parent_count += 1
                yield self._attach_related_jobs(_build_placeholder_parent(children))

    def _has_better_record(self, job: BigQueryJob) -> bool:
        row = self._execute(_SELECT_DETAIL_SCORE, (job.project, job.id)).fetchone()
        return row is not None and row[0] > get_detail_score(job)

    def _attach_related_jobs(self, job: BigQueryJob) -> BigQueryJob:
        if not needs_related_jobs(job, self._matcher):
            return job
        if not self._has_indexed_scripts:
            self._has_indexed_scripts = True
            self._index_scripts()
        return self._related_index.attach_related_jobs(job)

    def _index_scripts(self) -> None:
        """Add each script to the related job index, which requires its children."""
        unjoined_child_count = self.unjoined_child_count
        for _, _, pickled in self._database.execute(_SELECT_TOP_LEVEL_JOBS):
            job = self._load_job(pickled, None, 0)
            if job.children or not self._related_index.contains_job(job):
                self._related_index.add_job(job)
        for project, parent_id in self._database.execute(_SELECT_MISSING_PARENTS):
            self._related_index.add_job(_build_placeholder_parent(self._load_children(project, parent_id, 0)))
        self.unjoined_child_count = unjoined_child_count

    def _mark_reported(self, project: str, job_id: str) -> bool:
        """Mark the job as reported. Return False if it already was."""
        return self._execute(_MARK_REPORTED, (project, job_id)).rowcount > 0

    def _load_job(self, pickled: bytes, parent_id: str | None, depth: int) -> BigQueryJob:
        job: BigQueryJob = pickle.loads(pickled)
        children = self._load_children(job.project, job.id, depth) if depth < MAX_SCRIPT_DEPTH else ()
        parent_id = parent_id and parent_id.removeprefix(_ORPHAN_GROUP_PREFIX)
        return job._replace(parent_id=parent_id, children=children) if children or parent_id != job.parent_id else job

    def _load_children(self, project: str, parent_id: str, depth: int) -> tuple[BigQueryJob, ...]:
        rows = self._execute(_SELECT_CHILDREN, (project, parent_id)).fetchall()
        self.unjoined_child_count -= len(rows)
        children = (self._load_job(pickled, parent_id, depth + 1) for (pickled,) in rows)
        return tuple(sorted(children, key=get_job_sort_key))

    def _assign_orphan_jobs(self) -> None:
        """Assign each group of children without a parent id to the script that spans their times and has their SQL."""
        self._execute(_CREATE_ORPHAN_GROUPS)
        if not self._execute("SELECT 1 FROM orphan_groups").fetchone():
            return
        self._execute(
            "CREATE INDEX scripts ON deferred (project, start_time, end_time) WHERE is_script AND parent_id ISNULL"
        )
        for project, group_id, start_time, end_time in self._database.execute("SELECT * FROM orphan_groups"):
            bounds = project, start_time - _MAX_SCRIPT_DURATION_SECONDS, start_time, end_time
            scripts = [pickle.loads(pickled) for (pickled,) in self._execute(_SELECT_ENCLOSING_SCRIPTS, bounds)]
            child_rows = self._execute(_SELECT_CHILDREN, (project, group_id))
            statements = {(pickle.loads(pickled).sql or "").strip().rstrip(";") for (pickled,) in child_rows} - {""}
            # The script that contains the most statements is selected. One that may run others scores half a match.
            scores = {
                script.id: sum(statement in (script.sql or "") for statement in statements)
                + _may_run_other_sql(script) / 2
                for script in scripts
            }
            best_score = max(scores.values(), default=0)
            best_ids = [script_id for script_id, score in scores.items() if score == best_score]
            if best_score and len(best_ids) == 1:
                self._execute(
                    "UPDATE deferred SET parent_id = ? WHERE project = ? AND parent_id = ?",
                    (best_ids[0], project, group_id),
                )


def _may_run_other_sql(script: BigQueryJob) -> bool:
    """Return whether `script` may run statements that its record does not contain."""
    return script.sql_truncated or _INDIRECT_SQL_PATTERN.search(script.sql or "") is not None


def _build_placeholder_parent(children: tuple[BigQueryJob, ...]) -> BigQueryJob:
    """Build a script from its `children`. It has the script's id, so the script's own record gives the same run id."""
    first_child = children[0]
    last_child = children[-1]
    return BigQueryJob(
        id=first_child.parent_id or first_child.id,
        project=first_child.project,
        location=first_child.location,
        statement_type="SCRIPT",
        status=last_child.status,
        error=last_child.error,
        start_time=first_child.start_time,
        end_time=max(child.end_time for child in children),
        labels=first_child.labels,
        children=children,
    )
