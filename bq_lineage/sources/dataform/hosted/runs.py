"""Read the finished invocations of hosted Dataform as runs."""

import functools
import logging
import re
import time
from collections.abc import Iterator
from dataclasses import replace
from datetime import datetime
from typing import Any

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError
from bq_lineage.model import Action, DataformGraph, Dataset, Invocation, Run, RunStatus
from bq_lineage.sources.dataform.hosted.client import DataformApi, Resource
from bq_lineage.sources.dataform.hosted.compilation import (
    CompilationResult,
    parse_compilation_result,
    resolve_action_target,
)
from bq_lineage.sources.dataform.hosted.resource_names import format_workflow_name, parse_resource_name
from bq_lineage.sources.dataform.hosted.wrapper_script import detect_incremental_run, find_job_location, infer_action
from bq_lineage.sources.dataform.results import (
    format_failure_summary,
    format_unknown_kind,
    format_unknown_status,
    format_unreadable_summary,
)
from bq_lineage.sources.google_errors import InaccessibleResourceError
from bq_lineage.tally import Tally

log = logging.getLogger("bq_lineage")

_STATUS_BY_FINAL_STATE: dict[str, RunStatus] = {"SUCCEEDED": "COMPLETE", "FAILED": "FAIL", "CANCELLED": "ABORT"}
_RUNNING_INVOCATION_STATES = ("RUNNING", "CANCELING")
_KNOWN_ACTION_STATES = (*_STATUS_BY_FINAL_STATE, "PENDING", "QUEUED", "RUNNING", "SKIPPED", "DISABLED")
_KNOWN_ACTION_KINDS = ("bigqueryAction", "notebookAction", "dataPreparationAction", "bigqueryUnitTestAction")
_INITIAL_POLL_INTERVAL_SECONDS = 0.25
_MAX_POLL_INTERVAL_SECONDS = 15.0
_URL_USERINFO = re.compile(r"^(\w[\w+.-]*://)?.*@", re.DOTALL)


def read_hosted_runs(
    name: str,
    *,
    since: datetime | None = None,
    wait: float | None = None,
    project: str | None = None,
    location: str | None = None,
    credentials: Any = None,
    tally: Tally,
    retry_timeout: float = 120,
) -> Iterator[Run]:
    """Yield the parent run of each invocation, followed by the runs of its actions.

    `name` is one invocation, or a repository whose invocations are read if they ended at or after `since`. Running
    invocations are polled for `wait` seconds in total. A failed API call is retried for `retry_timeout` seconds.
    """
    resource_name = parse_resource_name(name)
    if resource_name is None:
        raise InvalidArgumentError(
            "name",
            HIDDEN_VALUE,
            "must have the format projects/PROJECT/locations/REGION/repositories/REPOSITORY[/workflowInvocations/ID]",
        )
    repository_name = resource_name.partition("/workflowInvocations/")[0]
    is_repository = resource_name == repository_name
    if is_repository and since is None:
        raise InvalidArgumentError(
            "since",
            HIDDEN_VALUE,
            f"is required to read the repository {resource_name}. Set it, for example to 24h, or name one invocation",
        )
    with DataformApi(resource_name, credentials, retry_timeout) as api:
        reader = _InvocationReader(api, repository_name, project, location, tally)
        invocations = api.list_invocations(repository_name) if is_repository else [api.fetch_invocation(resource_name)]
        for invocation in _poll_finished_invocations(
            api, invocations, since if is_repository else None, wait or 0, tally
        ):
            try:
                yield from reader.read_runs(invocation)
            except InaccessibleResourceError as error:
                if not is_repository:
                    raise
                tally.record_invalid("Dataform", str(error))


def _parse_timing(resource: Resource) -> tuple[datetime, datetime] | None:
    """Return the start and end times of `resource`. If only one is present, it is used for both."""
    timing = resource.get("invocationTiming", {})
    start_time = timing.get("startTime") or timing.get("endTime")
    end_time = timing.get("endTime") or start_time
    return (datetime.fromisoformat(start_time), datetime.fromisoformat(end_time)) if start_time else None


def _get_invocation_state(invocation: Resource) -> str:
    return str(invocation.get("state", "STATE_UNSPECIFIED"))


def _is_finished(invocation: Resource) -> bool:
    """Return whether `invocation` has a final state, or an unknown state and an end time."""
    state = _get_invocation_state(invocation)
    has_end_time = "endTime" in invocation.get("invocationTiming", {})
    return state in _STATUS_BY_FINAL_STATE or (has_end_time and state not in _RUNNING_INVOCATION_STATES)


def _poll_finished_invocations(
    api: DataformApi, invocations: list[Resource], since: datetime | None, timeout: float, tally: Tally
) -> Iterator[Resource]:
    """Yield the finished `invocations` in order of end time, polling the running ones for `timeout` seconds.

    `since` is compared with the end time, so that a long invocation is not missed between two time windows.
    """
    deadline = time.monotonic() + timeout
    poll_interval = _INITIAL_POLL_INTERVAL_SECONDS
    while True:
        finished_invocations = []
        running_names = []
        for invocation in invocations:
            if _is_finished(invocation) and (timing := _parse_timing(invocation)):
                finished_invocations.append((timing[1], invocation))
            else:
                running_names.append(invocation["name"])
        finished_invocations.sort(key=lambda pair: pair[0])
        yield from (invocation for end_time, invocation in finished_invocations if since is None or end_time >= since)
        remaining_seconds = deadline - time.monotonic()
        if not running_names or remaining_seconds <= 0:
            tally.unfinished += len(running_names)
            return
        log.debug("Waiting for %d Dataform invocations to finish.", len(running_names))
        time.sleep(min(poll_interval, remaining_seconds))
        invocations = [api.fetch_invocation(name) for name in running_names]
        poll_interval = min(poll_interval * 2, _MAX_POLL_INTERVAL_SECONDS)


def _strip_url_credentials(url: str) -> str:
    """Remove the user, password and query from `url`, since each may contain a token. SSH's `git@` is kept."""
    url = url.strip()
    if not re.match(r"(?:ssh://)?git@[^@]*$", url):
        url = _URL_USERINFO.sub(lambda match: match[1] or "git@", url)
    return re.split(r"[?#]", url)[0]


class _InvocationReader:
    """Reads the invocations of one repository, and caches the compilation results that they share."""

    def __init__(
        self, api: DataformApi, repository_name: str, project: str | None, location: str | None, tally: Tally
    ) -> None:
        self._api = api
        self._repository_name = repository_name
        self._project = project or repository_name.split("/")[1]
        self._location = location
        self._tally = tally
        self._get_compilation = functools.lru_cache(maxsize=4)(self._fetch_compilation)
        if self._project.isdigit():
            tally.warn_once(
                f"{repository_name}: BigQuery jobs are identified by project id, but {self._project} is a project "
                "number. Set --project to the project id."
            )

    @functools.cached_property
    def _git_url(self) -> str | None:
        try:
            url = self._api.fetch_repository(self._repository_name).get("gitRemoteSettings", {}).get("url")
        except InaccessibleResourceError:
            self._tally.warn_once(
                f"{self._repository_name}: permission dataform.repositories.get is denied, "
                "so the events have no link to the source code."
            )
            return None
        return _strip_url_credentials(url) if url else None

    def _fetch_compilation(self, name: str | None) -> CompilationResult | None:
        try:
            if name:
                result = self._api.fetch_compilation_result(name)
                return parse_compilation_result(result, self._api.list_compilation_actions(name), self._project)
        except InaccessibleResourceError:
            pass
        self._tally.warn_once(
            f"{self._repository_name}: a compilation result has expired, or the caller lacks roles/dataform.viewer. "
            "Lineage is derived from the executed scripts instead, without file names, tags or descriptions."
        )
        return None

    def read_runs(self, resource: Resource) -> Iterator[Run]:
        """Yield the parent run of the finished invocation `resource`, then its actions' runs by start time."""
        entries = self._api.list_invocation_actions(resource["name"])
        config = resource.get("invocationConfig", {})
        if config.get("effectiveLineageEmissionMode") == "ENABLED":
            self._tally.warn_once(
                f"{self._repository_name}: Dataform already sent its own table lineage to Google, so these events "
                "would appear there as a second process. To avoid duplicates, set `lineage.enabled: false` in "
                "workflow_settings.yaml."
            )
        fetched_compilation = self._get_compilation(
            resource.get("resolvedCompilationResult") or resource.get("compilationResult")
        )
        compilation = fetched_compilation or self._infer_compilation(entries)
        script_location = next(filter(None, (find_job_location(_get_script(entry)) for entry in entries)), None)
        # The API uses US for a compilation result that specifies no location.
        default_location = "US" if fetched_compilation else None
        timing = _parse_timing(resource)
        assert timing is not None
        start_time, end_time = timing
        invocation = Invocation(
            id=resource["name"].rpartition("/")[2],
            name=format_workflow_name(self._project, self._repository_name.rpartition("/")[2]),
            run_type="hosted",
            graph=compilation.graph,
            start_time=start_time,
            repository_url=self._git_url,
            commit=compilation.commit,
        )
        parent_run = Run(
            status=_STATUS_BY_FINAL_STATE.get(_get_invocation_state(resource), "FAIL"),
            start_time=start_time,
            end_time=end_time,
            project=self._project,
            location=self._location or compilation.graph.location or script_location or default_location,
            invocation=invocation,
        )
        # Only the compilation result lists the tables that are protected from a full refresh.
        is_full_refresh = bool(fetched_compilation and config.get("fullyRefreshIncrementalTablesEnabled"))
        actions_by_target = {action.target: action for action in compilation.graph.actions}
        errors_by_target = {
            target: format_unknown_kind(target, kind) for target, kind in compilation.unknown_kinds.items()
        }
        action_runs = []
        for entry in entries:
            target = resolve_action_target(entry, compilation.resolver)
            if "bigqueryUnitTestAction" in entry:
                self._tally.record_skipped("unit test")
            elif error := errors_by_target.get(target) or _describe_unknown_entry(entry, target):
                errors_by_target[target] = error
            else:
                action = actions_by_target.get(target) or _infer_entry_action(target, entry)
                is_rebuilt = is_full_refresh and target not in compilation.protected_tables
                if run := self._build_action_run(entry, action, parent_run, is_rebuilt):
                    action_runs.append(run)
        failed_targets = [run.action.target.name for run in action_runs if run.action and run.status == "FAIL"]
        parent_run = replace(parent_run, error=format_failure_summary(failed_targets) if failed_targets else None)
        yield self._record_unknown_values(resource, parent_run, list(errors_by_target.values()))
        yield from sorted(action_runs, key=lambda run: (run.start_time, run.end_time))

    def _record_unknown_values(self, resource: Resource, parent_run: Run, action_errors: list[str]) -> Run:
        """Record `action_errors` and an unknown state of `resource` as invalid. Return the updated `parent_run`."""
        for message in action_errors:
            self._tally.record_invalid(resource["name"], message)
        state = _get_invocation_state(resource)
        if state not in _STATUS_BY_FINAL_STATE:
            self._tally.record_invalid(resource["name"], format_unknown_status("the invocation", state))
            return replace(parent_run, error=parent_run.error or "bq-lineage could not read the invocation's status.")
        if action_errors and parent_run.status == "COMPLETE":
            return replace(parent_run, status="FAIL", error=format_unreadable_summary(len(action_errors)))
        return parent_run

    def _infer_compilation(self, entries: list[Resource]) -> CompilationResult:
        """Build a graph from the executed scripts in `entries`, for an invocation without a compilation result."""
        compilation = parse_compilation_result({}, [], self._project)
        actions = (
            _infer_entry_action(resolve_action_target(entry, compilation.resolver), entry)
            for entry in entries
            if "bigqueryUnitTestAction" not in entry
        )
        return compilation._replace(graph=DataformGraph(actions=tuple(actions)))

    def _build_action_run(self, entry: Resource, action: Action, parent_run: Run, is_rebuilt: bool) -> Run | None:
        """Return the run of the WorkflowInvocationAction `entry`, or count it as skipped and return None.

        `is_rebuilt` is whether a full refresh applies to `action`.
        """
        state = entry.get("state", "PENDING")
        is_cancelled_before_start = state == "CANCELLED" and not entry.get("invocationTiming", {}).get("startTime")
        if state not in _STATUS_BY_FINAL_STATE or is_cancelled_before_start:
            self._tally.record_skipped("disabled" if state == "DISABLED" else "not run")
            return None
        script = _get_script(entry)
        is_incremental = None
        if action.incremental_query:
            is_incremental = detect_incremental_run(script, action)
            if is_incremental is None and is_rebuilt:
                is_incremental = False
        start_time, end_time = _parse_timing(entry) or (parent_run.end_time, parent_run.end_time)
        job_id = _get_bigquery_details(entry).get("jobId")
        return replace(
            parent_run,
            status=_STATUS_BY_FINAL_STATE[state],
            start_time=start_time,
            end_time=end_time,
            error=entry.get("failureReason"),
            statements=(script,) if script else (),
            job_ids=(job_id,) if job_id else (),
            action=action,
            is_incremental=is_incremental,
        )


def _describe_unknown_entry(entry: Resource, target: Dataset) -> str | None:
    """Return an error message if the kind or the state of the WorkflowInvocationAction `entry` is unknown."""
    kinds = [key for key in entry if key.endswith("Action")]
    if kinds and not any(kind in _KNOWN_ACTION_KINDS for kind in kinds):
        return format_unknown_kind(target, kinds[0])
    state = str(entry.get("state", "PENDING"))
    return None if state in _KNOWN_ACTION_STATES else format_unknown_status(f"action {target.name}", state)


def _get_bigquery_details(entry: Resource) -> Resource:
    """Return the member of `entry` that describes its BigQuery job. A notebook's `jobId` is not a BigQuery job id."""
    return entry.get("bigqueryAction") or entry.get("dataPreparationAction") or {}


def _get_script(entry: Resource) -> str:
    details = _get_bigquery_details(entry)
    return details.get("sqlScript") or details.get("generatedSql") or ""


def _infer_entry_action(target: Dataset, entry: Resource) -> Action:
    if "notebookAction" in entry:
        return Action(target=target, type="notebook", file=entry["notebookAction"].get("filePath"))
    if "dataPreparationAction" in entry:
        return Action(target=target, type="dataPreparation", kind="table", outputs=(target,))
    return infer_action(target, _get_script(entry))
