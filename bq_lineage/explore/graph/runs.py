"""Group events, in any order, into runs, and select the run that defines each job's lineage."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import UTC, datetime

from bq_lineage.explore.graph.facets import JsonObject, get_list, get_object, get_string, parse_identifier
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Dataset, Event

_FINAL_EVENT_TYPES = ("COMPLETE", "FAIL", "ABORT")
_UNKNOWN_TIME = datetime.min.replace(tzinfo=UTC)
# A parent run of these integrations may include only some of its jobs, so a job that a later run omits still exists.
_SCHEDULER_INTEGRATIONS = ("AIRFLOW", "BIGQUERY_PIPELINES", "DBT")


@dataclass(eq=False, slots=True)
class MergedRun:
    """The combined contents of all events of one run."""

    job: Dataset
    first_event_index: int
    status: str = "RUNNING"
    time: datetime = _UNKNOWN_TIME
    is_declared: bool = False
    unmerged_events: list[tuple[datetime, Event]] = field(default_factory=list)
    facets: JsonObject = field(default_factory=dict)
    job_facets: JsonObject = field(default_factory=dict)
    inputs: dict[Dataset, JsonObject] = field(default_factory=dict)
    """The facets of each input."""
    outputs: dict[Dataset, JsonObject] = field(default_factory=dict)
    """The facets of each output."""
    enclosing_run: MergedRun | None = None
    """The run that this one is a part of, such as the script run of which it reports one output."""

    @property
    def sort_key(self) -> tuple[datetime, int]:
        return self.time, self.first_event_index

    @property
    def iso_time(self) -> str | None:
        return None if self.time == _UNKNOWN_TIME else self.time.isoformat(timespec="seconds")


def _parse_event_time(event: Event) -> datetime:
    try:
        time = datetime.fromisoformat(get_string(event, "eventTime") or "")
    except ValueError:
        return _UNKNOWN_TIME
    return time if time.tzinfo else time.replace(tzinfo=UTC)


def _add_event(run: MergedRun, event: Event) -> None:
    time = _parse_event_time(event)
    event_type = event.get("eventType")
    facets = get_object(event, "run", "facets")
    if "run" not in event:  # A JobEvent declares lineage without a run.
        event_type = "COMPLETE"
        run.is_declared = True
    if event_type in _FINAL_EVENT_TYPES and (run.status == "RUNNING" or time >= run.time):
        run.status = event_type
        run.time = time
        if "bq_lineage" in facets:
            # This package's final event is self-contained, and an update with better evidence replaces the first one.
            run.unmerged_events.clear()
        run_type = get_nested(facets, "gcp_bq_pipelines_run", "runType")
        if get_nested(facets, "bq_lineage", "declared") or run_type == "declared":
            run.is_declared = True
    elif run.status == "RUNNING":
        run.time = max(run.time, time)
    elif "bq_lineage" in facets:
        return
    run.unmerged_events.append((time, event))


def _merge_events(run: MergedRun) -> None:
    """Merge the facets and datasets of `run.unmerged_events` into `run`. Later events take precedence."""
    for _, event in sorted(
        run.unmerged_events, key=lambda pair: (pair[0], pair[1].get("eventType") in _FINAL_EVENT_TYPES)
    ):
        run.facets.update(get_object(event, "run", "facets"))
        run.job_facets.update(get_object(event, "job", "facets"))
        for key, facets_by_dataset in (("inputs", run.inputs), ("outputs", run.outputs)):
            for entry in get_list(event, key):
                if dataset := parse_identifier(entry):
                    facets = get_object(entry, "facets") | get_object(entry, "inputFacets")
                    facets_by_dataset.setdefault(dataset, {}).update(facets)
    run.unmerged_events.clear()


def _group_events(events: Iterable[Event]) -> dict[tuple[Dataset, str | None], MergedRun]:
    """Return the runs of `events` by job and run id."""
    runs: dict[tuple[Dataset, str | None], MergedRun] = {}
    latest_successful: dict[tuple[Dataset, bool], MergedRun] = {}
    datasets_by_job: dict[tuple[Dataset, str], dict[Dataset, None]] = {}
    for index, event in enumerate(events):
        if job := parse_identifier(event.get("job")):
            key = (job, get_string(event, "run", "runId") or get_string(event, "eventTime"))
            run = runs.get(key) or runs.setdefault(key, MergedRun(job, index))
            _add_event(run, event)
            if run.status != "COMPLETE":
                continue
            for member in ("inputs", "outputs") if _has_variable_datasets(event) else ():
                datasets = filter(None, map(parse_identifier, get_list(event, member)))
                datasets_by_job.setdefault((job, member), {}).update(dict.fromkeys(datasets))
            previous_run = latest_successful.setdefault((job, run.is_declared), run)
            if previous_run is not run:
                older_run, latest_successful[job, run.is_declared] = sorted((run, previous_run), key=_get_precedence)
                # Release superseded events, so that a long history needs little more memory than its latest runs.
                older_run.unmerged_events.clear()
    for (job, _), run in latest_successful.items():
        for member, facets_by_dataset in (("inputs", run.inputs), ("outputs", run.outputs)):
            facets_by_dataset.update((dataset, {}) for dataset in datasets_by_job.get((job, member), ()))
    return runs


def _has_variable_datasets(event: Event) -> bool:
    """Return whether runs with the job name of `event` can have different datasets, all of which are current.

    The name of a BigQuery job does not cover its files, or the sources of the temporary tables that it reads. The runs
    of a script differ by branch instead.
    """
    job_type = get_object(event, "job", "facets", "jobType")
    is_own_event = "bq_lineage" in get_object(event, "run", "facets")
    return is_own_event and job_type.get("integration") == "BIGQUERY" and job_type.get("jobType") != "SCRIPT"


def _get_precedence(run: MergedRun) -> tuple[bool, bool, tuple[datetime, int]]:
    """Return a sort key that ranks successful runs highest, then finished runs, then later runs."""
    return run.status == "COMPLETE", run.status != "RUNNING", run.sort_key


def _is_part_of_parent(run: MergedRun, parent: MergedRun, current_parent: MergedRun) -> bool:
    """Return whether `run` is a part of `parent`, and not an independent job that `parent` schedules."""
    if "bq_lineage" in run.facets:
        return "bq_lineage" in current_parent.facets and get_string(run.facets, "bq_lineage", "target") is None
    integration = (get_string(run.job_facets, "jobType", "integration") or "").upper()
    return integration not in _SCHEDULER_INTEGRATIONS and run.job.name.startswith(parent.job.name)


def select_current_runs(events: Iterable[Event]) -> list[tuple[MergedRun, MergedRun | None]]:
    """Return `(current run, last executed run)` for each job in `events`, oldest first.

    The current run is the job's latest successful run, or its latest attempt if it never succeeded. The last executed
    run is None if all runs are declared. A part of a run is dropped when a later run replaces its enclosing run.
    """
    runs = _group_events(events)
    runs_by_job: dict[Dataset, list[MergedRun]] = {}
    for run in runs.values():
        runs_by_job.setdefault(run.job, []).append(run)
    current_runs = {job: max(job_runs, key=_get_precedence) for job, job_runs in runs_by_job.items()}
    last_runs = {
        job: max((run for run in job_runs if not run.is_declared), key=lambda run: run.sort_key, default=None)
        for job, job_runs in runs_by_job.items()
    }
    for run in filter(None, (*current_runs.values(), *last_runs.values())):
        _merge_events(run)

    selected = []
    for run in current_runs.values():
        parent_facet = get_object(run.facets, "bq_lineage", "partOf") or get_object(run.facets, "parent")
        parent_job = parse_identifier(parent_facet.get("job"))
        parent = runs.get((parent_job, get_string(parent_facet, "run", "runId"))) if parent_job else None
        if parent and parent.job != run.job and _is_part_of_parent(run, parent, current_runs[parent.job]):
            current_parent = current_runs[parent.job]
            is_superseded = parent.sort_key < current_parent.sort_key or run.status != "COMPLETE"
            if parent is not current_parent and current_parent.status == "COMPLETE" and is_superseded:
                continue
            run.enclosing_run = current_parent
        selected.append((run, last_runs[run.job]))
    return sorted(selected, key=lambda pair: pair[0].sort_key)
