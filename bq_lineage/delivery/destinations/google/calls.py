"""The sequence of API calls that delivers one message: its event, its column links, and deletions after an update.

A sequence is a generator that does no I/O. It yields each call and receives the response, so that `GoogleConnection`
can resume it at the call that failed.
"""

import logging
import uuid
from collections.abc import Generator
from typing import Any, Literal, NamedTuple

from google.cloud import datacatalog_lineage_v1 as api

from bq_lineage.credentials import CallerIdentity
from bq_lineage.delivery.column_request import REQUEST_ID_MEMBER
from bq_lineage.delivery.destinations.google import limits, links, superseded
from bq_lineage.delivery.destinations.google.errors import ApiFailure, format_grant_command
from bq_lineage.delivery.edges import get_own_facet, has_committed_work
from bq_lineage.delivery.message import STAGE_FINAL, Message
from bq_lineage.delivery.protocol import Route
from bq_lineage.model import Event
from bq_lineage.spec import EVENT_SCHEMA_URL

log = logging.getLogger("bq_lineage")

_MAX_OPEN_RUN_COUNT = 10_000
_LIST_PAGE_SIZE = 100
_DATASET_KEYS = ("inputs", "outputs")


class ApiCall(NamedTuple):
    method: Literal["ProcessOpenLineageRunEvent", "CreateLineageEvent", "ListLineageEvents", "DeleteLineageEvent"]
    request: bytes
    routing_parameter: tuple[str, str]
    """The name and value of the request's field that names its resource."""


CallSequence = Generator[ApiCall, bytes, None]


class CallFailedError(Exception):
    """Thrown into a sequence when a call other than ProcessOpenLineageRunEvent fails permanently."""

    def __init__(self, failure: ApiFailure) -> None:
        super().__init__(failure.message)
        self.failure = failure


def format_parent(route: Route) -> str:
    """Return the API's `parent` resource name for `route`."""
    return f"projects/{route.project}/locations/{route.location}"


class CallPlanner:
    """Create the call sequences for the messages of `route`."""

    def __init__(self, route: Route, caller: CallerIdentity) -> None:
        self._route = route
        self._caller = caller
        self._parent = format_parent(route)
        self._start_datasets: dict[int, dict[str, Any]] = {}
        """The datasets in the START events of other producers, which need not repeat them, by `run_id_hash`."""
        self._can_delete = True
        self._has_logged_delete_error = False

    def generate_calls(self, message: Message) -> CallSequence:
        """Yield the calls that deliver `message`, or raise UnsendableEventError."""
        event = message.decode_event()
        column_request_id = event.pop(REQUEST_ID_MEMBER, None)
        request_id = str(column_request_id or message.request_id)
        if "run" not in event and "job" in event:
            # The API accepts only run events, so a JobEvent becomes one run whose id is derived from its content.
            event |= {"eventType": "COMPLETE", "run": {"runId": request_id}, "schemaURL": EVENT_SCHEMA_URL}
        self._select_datasets(event, message.run_id_hash)
        # An event that was already sent is repeated only for its run's name. It may have been superseded since.
        is_update = message.is_update and request_id == message.request_id and superseded.can_supersede(event)
        requests = limits.build_requests(event, self._parent, request_id)
        if not (is_update or column_request_id):
            event = {}  # Decoded events that stay alive during their calls slow down the garbage collector.
        responses = []
        for request in requests:
            responses.append((yield ApiCall("ProcessOpenLineageRunEvent", request, ("parent", self._parent))))
        if message.stage == STAGE_FINAL:
            self._start_datasets.pop(message.run_id_hash, None)
        if not (is_update or column_request_id):
            return
        replies = [api.ProcessOpenLineageRunEventResponse.pb().FromString(response) for response in responses]
        run_name = replies[0].run
        if is_update and run_name and self._can_delete:
            current_names = {name for reply in replies for name in reply.lineage_events}
            yield from self._delete_superseded_events(event, run_name, current_names)
        if column_request_id:
            yield from self._create_column_links(event, run_name, request_id)

    def _select_datasets(self, event: Event, run_id_hash: int) -> None:
        """Leave in `event` only the datasets of work that happened, because the API links those of every event."""
        if has_committed_work(event):
            if event.get("eventType") == "COMPLETE":
                for key, datasets in self._start_datasets.get(run_id_hash, {}).items():
                    event[key] = event.get(key) or datasets
            return
        datasets_by_key = {key: event[key] for key in _DATASET_KEYS if event.get(key)}
        event.update({key: [] for key in datasets_by_key})
        is_foreign_start = event.get("eventType") == "START" and get_own_facet(event) is None
        if is_foreign_start and datasets_by_key and len(self._start_datasets) < _MAX_OPEN_RUN_COUNT:
            self._start_datasets[run_id_hash] = datasets_by_key

    def _create_column_links(self, event: Event, run_name: str, event_request_id: str) -> CallSequence:
        try:
            column_links = links.list_column_links(event)
        except (AttributeError, KeyError, TypeError):
            raise _build_column_error("the columnLineage facet is malformed") from None
        if column_links and not run_name:
            raise _build_column_error("the API's response names no run")
        for lineage_event in links.build_lineage_events(run_name, column_links, event.get("eventTime")):
            request_id = uuid.uuid5(uuid.UUID(event_request_id), lineage_event.name.rpartition("/")[2])
            request = api.CreateLineageEventRequest.pb()(
                parent=run_name, lineage_event=lineage_event, request_id=str(request_id)
            )
            try:
                yield ApiCall("CreateLineageEvent", request.SerializeToString(), ("parent", run_name))
            except CallFailedError as error:
                if error.failure.status != "ALREADY_EXISTS":
                    raise _build_column_error(self._describe_error(error, "producer")) from None

    def _delete_superseded_events(self, event: Event, run_name: str, current_names: set[str]) -> CallSequence:
        """Delete the superseded lineage events of `run_name`. A permanent failure is only logged."""
        try:
            stored_events: list[Any] = []
            list_request = api.ListLineageEventsRequest.pb()(parent=run_name, page_size=_LIST_PAGE_SIZE)
            while True:
                response = yield ApiCall("ListLineageEvents", list_request.SerializeToString(), ("parent", run_name))
                page = api.ListLineageEventsResponse.pb().FromString(response)
                stored_events += page.lineage_events
                if not page.next_page_token:
                    break
                list_request.page_token = page.next_page_token
            for name in superseded.find_superseded_names(event, stored_events, current_names):
                delete_request = api.DeleteLineageEventRequest.pb()(name=name, allow_missing=True)
                yield ApiCall("DeleteLineageEvent", delete_request.SerializeToString(), ("name", name))
        except CallFailedError as error:
            if not self._has_logged_delete_error:
                self._has_logged_delete_error = True
                log.warning(
                    "%s: superseded lineage events cannot be deleted, so an edge that an update removed stays in "
                    "Google's graph for up to 30 days. %s",
                    self._route.label,
                    self._describe_error(error, "editor"),
                )
            if error.failure.kind != "rejected":  # The error is not specific to this run.
                self._can_delete = False

    def _describe_error(self, error: CallFailedError, role: str) -> str:
        if error.failure.kind != "permission_denied":
            return error.failure.message
        return f"Permission was denied. Run: {format_grant_command(self._route, self._caller.iam_member, role)}"


def _build_column_error(cause: str) -> limits.UnsendableEventError:
    return limits.UnsendableEventError(f"The event and its table links were stored, but not its column links: {cause}")
