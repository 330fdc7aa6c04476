"""The `gcp` destination: select each event's project and location, and the quota that applies there."""

import logging
import os
import re
from datetime import UTC, datetime, timedelta
from typing import Any

from bq_lineage import names
from bq_lineage.credentials import DEFAULT_UNIVERSE_DOMAIN, CallerIdentity, get_universe_domain, load_credentials
from bq_lineage.delivery.destinations.google import endpoints, links, quota
from bq_lineage.delivery.destinations.google.channels import ChannelPool
from bq_lineage.delivery.destinations.google.connection import GoogleConnection
from bq_lineage.delivery.protocol import DestinationSettings, Route, SendPolicy
from bq_lineage.environment import get_task_shard
from bq_lineage.errors import InvalidArgumentError, LineageError, MissingLocationError, UnroutableEventError
from bq_lineage.json_utils import get_nested
from bq_lineage.model import Dataset, Event

log = logging.getLogger("bq_lineage")

ROUTE_KIND = "gcp"

_RETENTION_PERIOD = timedelta(days=30)
# These are strict because the values come from events, and go into host names, headers and suggested shell commands.
_PROJECT_PATTERN = re.compile(r"(?:[a-z0-9][a-z0-9.-]{0,100}:)?[a-z0-9][a-z0-9_-]{0,62}")
_LOCATION_PATTERN = re.compile(r"[a-z][a-z0-9-]{0,62}")
_JOB_ID_PATTERN = re.compile(r"(?P<project>.+)[.:](?P<location>[^.:]+)\.[^.:]+")


class GoogleDestination:
    """Route events to the Data Lineage API.

    `project` and `location` come from `gcp://PROJECT/LOCATION`, and override the values in events. The project and
    location in `settings` apply only to events that have none.
    """

    legacy_routes: tuple[Route, ...] = ()

    def __init__(self, settings: DestinationSettings, project: str | None = None, location: str | None = None) -> None:
        self._project_override = _parse_project(project)
        self._location_override = _parse_location(location)
        if project and not self._project_override:
            raise _build_target_error("project id", project)
        if location and not self._location_override:
            raise _build_target_error("location", location)
        self._default_project = _parse_project(settings.project)
        self._default_location = _parse_location(settings.location)
        if settings.project and not self._default_project:
            raise InvalidArgumentError("project", settings.project[:80], "must be a project id, such as acme-billing")
        if settings.location and not self._default_location:
            raise InvalidArgumentError("location", settings.location[:80], "must be a location, such as us-central1")
        self._endpoint_templates = endpoints.normalize_endpoints(settings.endpoints)
        self._has_explicit_endpoints = bool(settings.endpoints)
        tls_endpoints = [endpoint for endpoint in self._endpoint_templates if not endpoints.is_plaintext(endpoint)]
        domain = get_universe_domain(settings.credentials)
        if domain != DEFAULT_UNIVERSE_DOMAIN and any(map(endpoints.is_google_endpoint, tls_endpoints)):
            raise LineageError(
                f"Destination 'gcp' is in {DEFAULT_UNIVERSE_DOMAIN}, but the credentials have the universe domain "
                f"{domain[:80]!r}. Set --endpoint to a Data Lineage endpoint in that universe, or use another --to."
            )
        if settings.column_links and not links.SUPPORTS_COLUMN_LINKS:
            raise InvalidArgumentError("column_links", True, "requires google-cloud-datacatalog-lineage 0.7 or later")
        self._sends_column_links = settings.column_links
        self._task_count = max(1, settings.task_count or get_task_shard()[1])
        needs_credentials = tls_endpoints and not settings.dry_run
        self.caller = load_credentials(settings.credentials) if needs_credentials else CallerIdentity()
        self.flush_options: tuple[str, ...] = ()
        if not all(map(endpoints.is_google_endpoint, tls_endpoints)):
            self.flush_options = tuple(argument for url in self._endpoint_templates for argument in ("--endpoint", url))
        self._routes: dict[tuple[str, str], Route] = {}
        self._channel_pool_by_pid: dict[int, ChannelPool] = {}
        self._retention_cutoff = (datetime.now(UTC) - _RETENTION_PERIOD).isoformat()

    @classmethod
    def from_route(cls, route: Route, settings: DestinationSettings) -> "GoogleDestination":
        """Return the destination for a `route` that was read from the outbox. It serves other projects too.

        Other users may be able to write to the outbox, so credentials are sent only to Google's endpoints and to those
        in `settings.endpoints`. Those may be a subset of the route's endpoints, to avoid one that is unreachable.
        """
        templates = endpoints.normalize_endpoints(settings.endpoints)
        matches_settings = set(endpoints.expand_templates(templates, route.location or "")) <= set(route.urls)
        is_safe = all(endpoints.is_plaintext(url) or endpoints.is_google_endpoint(url) for url in route.urls)
        if not (matches_settings if settings.endpoints else is_safe):
            options = " ".join(f"--endpoint {url}" for url in endpoints.normalize_endpoints(route.urls))
            raise LineageError(
                f"{route.label}: the outbox has events for other endpoints. To send them, run flush with: {options}"
            )
        if not _parse_project(route.project):
            raise _build_target_error("project id", str(route.project))
        return cls(settings._replace(endpoints=settings.endpoints or route.urls), location=route.location)

    def get_route(self, event: Event) -> Route:
        if isinstance(event_time := event.get("eventTime"), str) and event_time < self._retention_cutoff:
            self._retention_cutoff = ""  # Warn only once.
            log.warning("Some events are older than Google's 30-day retention period and may not appear in its graph.")
        facets = get_nested(event, "run", "facets")
        job_id_match = _JOB_ID_PATTERN.fullmatch(str(get_nested(facets, "externalQuery", "externalQueryId")))
        project = (
            self._project_override
            or _parse_project(get_nested(facets, "bq_lineage", "project"))
            or _find_output_project(event)
            or _parse_project(job_id_match and job_id_match["project"])
        )
        location = (
            self._location_override
            or _parse_location(get_nested(facets, "bq_lineage", "location"))
            or _parse_location(job_id_match and job_id_match["location"])
        )
        return self.resolve_route(project, location)

    def resolve_route(self, project: str | None = None, location: str | None = None) -> Route:
        """Return the route for `project` and `location`, using this destination's default for a missing value."""
        project = project or self._project_override or self._default_project or _parse_project(self.caller.project)
        location = location or self._location_override or self._default_location
        if not project or not location:
            missing = [name for name, value in (("project", project), ("location", location)) if not value]
            error_type = UnroutableEventError if location else MissingLocationError
            raise error_type(
                f"Destination 'gcp' requires a {' and a '.join(missing)}, and none was found. "
                f"Set --{' and --'.join(missing)} or use gcp://PROJECT/LOCATION."
            )
        if (project, location) not in self._routes:
            urls = endpoints.expand_templates(self._endpoint_templates, location)
            self._routes[project, location] = Route(ROUTE_KIND, urls, project, location)
        return self._routes[project, location]

    def serves_route(self, route: Route) -> bool:
        if route.kind != ROUTE_KIND or not _parse_location(route.location) or not _parse_project(route.project):
            return False
        project = self._project_override or route.project
        location = self._location_override or route.location
        own_route = self.resolve_route(project, location)
        is_subset = self._has_explicit_endpoints and set(own_route.urls) < set(route.urls)
        return route == (own_route._replace(urls=route.urls) if is_subset else own_route)

    def get_policy(self, route: Route) -> SendPolicy:
        return SendPolicy(
            max_workers=16,
            max_batch_size=32,
            quota_per_minute=quota.get_event_quota(route.location),
            sends_retractions=True,
            sends_column_links=self._sends_column_links,
        )

    def connect(self, route: Route) -> GoogleConnection:
        new_pool = ChannelPool(self.caller)
        channel_pool = self._channel_pool_by_pid.setdefault(os.getpid(), new_pool)
        write_quota = quota.QuotaWindow(quota.get_write_quota(route.location) // self._task_count)
        own_route = self.resolve_route(route.project, route.location)
        return GoogleConnection(own_route, self.caller, channel_pool, write_quota)


def _parse_project(value: Any) -> str | None:
    """Return `value` as a lower-case project id, or None if it is not one."""
    match = _PROJECT_PATTERN.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    return match and match[0]


def _parse_location(value: Any) -> str | None:
    """Return `value` as a lower-case location, or None if it is not one."""
    match = _LOCATION_PATTERN.fullmatch(value.strip().lower()) if isinstance(value, str) else None
    return match and match[0]


def _build_target_error(field_name: str, value: str) -> LineageError:
    return LineageError(
        f"Destination 'gcp' has an invalid {field_name}: {value[:80]!r}. Example: gcp://acme-billing/us-central1."
    )


def _find_output_project(event: Event) -> str | None:
    """Return the project of the first BigQuery output table of `event`."""
    outputs = event.get("outputs")
    for output in outputs if isinstance(outputs, list | tuple) else ():
        if get_nested(output, "namespace") == names.BIGQUERY_NAMESPACE and isinstance(name := output.get("name"), str):
            project, _, table = names.split_table_name(Dataset(names.BIGQUERY_NAMESPACE, name))
            if table and (project_id := _parse_project(project)):
                return project_id
    return None
