"""The `http(s)://` destination, with its route and its send policy."""

from collections.abc import Sequence

from bq_lineage.delivery.destinations.errors import InvalidUrlError
from bq_lineage.delivery.destinations.http.backend import HttpBackend, hash_settings, parse_backend_url
from bq_lineage.delivery.destinations.http.connection import HttpConnection
from bq_lineage.delivery.destinations.http.tls import create_tls_context
from bq_lineage.delivery.protocol import DestinationSettings, Route, SendPolicy
from bq_lineage.delivery.url_paths import hide_route_paths, hide_url_path
from bq_lineage.errors import InvalidArgumentError, LineageError
from bq_lineage.model import Event

MAX_BATCH_SIZE = 10_000

_ROUTE_KIND = "http"
_DEFAULT_BATCH_SIZE = 100
_DEFAULT_WORKER_COUNT = 100
_DEFAULT_BATCH_WORKER_COUNT = 8


class HttpDestination:
    """Sends events to `backend`.

    `previous_backends` are the backends listed before it, which may include other accounts at the same endpoint.
    """

    def __init__(
        self, backend: HttpBackend, settings: DestinationSettings, previous_backends: Sequence[HttpBackend] = ()
    ) -> None:
        url = backend.url
        batch_size = backend.batch_size if settings.batch_size is None else settings.batch_size
        if batch_size is not None and not 1 <= batch_size <= MAX_BATCH_SIZE:
            raise InvalidArgumentError("batch_size", batch_size, f"must be from 1 to {MAX_BATCH_SIZE}")
        self._backend = backend
        self._batch_size = batch_size or (_DEFAULT_BATCH_SIZE if url.is_batch_endpoint else 1)
        self._tls_context = create_tls_context(backend) if url.origin.startswith("https") else None
        self._set_route(_build_route(backend, previous_backends))
        self.flush_options: tuple[str, ...] = ()
        has_unstored_parts = url.basic_auth_header or url.query or len(url.candidate_paths) > 1 or self.legacy_routes
        if has_unstored_parts and not backend.is_from_config:
            origin = url.origin.replace("://", "://USER:PASSWORD@") if url.basic_auth_header else url.origin
            self.flush_options = (
                "--to",
                hide_url_path(origin + url.original_path) + ("?PARAMETERS" if url.query else ""),
            )

    def _set_route(self, full_route: Route) -> None:
        self._route = hide_route_paths(full_route)
        self.legacy_routes: tuple[Route, ...] = () if self._route == full_route else (full_route,)

    @classmethod
    def from_route(cls, route: Route, settings: DestinationSettings) -> "HttpDestination":
        """Return the destination of a `route` in the outbox. It has no credentials, since others may write there."""
        if len(route.urls) != 1 or "#" in route.urls[0]:
            raise LineageError(
                f"{hide_route_paths(route).label}: pending events for this backend need a path, query parameters or "
                "headers that are not stored. "
                "Run flush with the --to value or the OpenLineage config that they were emitted with."
            )
        try:
            url = parse_backend_url(route.urls[0], endpoint="")
        except InvalidUrlError as error:
            raise InvalidUrlError(f"Route in the outbox: {error}") from None
        destination = cls(HttpBackend(url=url), settings)
        destination._set_route(route)
        return destination

    def get_route(self, event: Event) -> Route:
        return self._route

    def serves_route(self, route: Route) -> bool:
        return route == self._route

    def get_policy(self, route: Route) -> SendPolicy:
        backend = self._backend
        default_worker_count = _DEFAULT_WORKER_COUNT if self._batch_size == 1 else _DEFAULT_BATCH_WORKER_COUNT
        return SendPolicy(
            max_workers=backend.max_concurrent_requests or default_worker_count,
            max_batch_size=self._batch_size,
            timeout_seconds=backend.timeout_seconds,
            max_retries=backend.max_retries,
            initial_delay_seconds=backend.initial_delay_seconds,
            max_delay_seconds=backend.max_delay_seconds,
        )

    def connect(self, route: Route) -> HttpConnection:
        return HttpConnection(self._backend, self.get_policy(route), self._tls_context)


def _build_route(backend: HttpBackend, previous_backends: Sequence[HttpBackend]) -> Route:
    """Return the route of `backend`. A hash suffix separates the receipts of accounts that share an endpoint."""
    endpoint = backend.url.endpoint
    tenant_parameters = backend.tenant_parameters
    account_keys = [
        other.account_key
        for other in (*previous_backends, backend)
        if other.url.endpoint == endpoint and other.tenant_parameters == tenant_parameters
    ]
    account_index = account_keys.index(backend.account_key)
    suffix = f"#{hash_settings([tenant_parameters, account_index])}" if tenant_parameters or account_index else ""
    return Route(_ROUTE_KIND, (endpoint + suffix,))
