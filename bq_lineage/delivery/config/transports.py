"""Create destinations from the `transport` section of the OpenLineage config.

A transport type that bq_lineage does not implement is delegated to openlineage-python.
"""

import json
import os
from collections.abc import Iterator
from typing import Any

from bq_lineage.delivery.config.loader import OpenLineageConfig
from bq_lineage.delivery.config.models import (
    AuthSection,
    CompositeMemberSection,
    CompositeSection,
    FileSection,
    GoogleSection,
    HttpSection,
    SectionT,
    TransformSection,
    parse_section,
)
from bq_lineage.delivery.destinations.errors import ConfigError, InvalidUrlError
from bq_lineage.delivery.destinations.file import FileWriter, StdoutWriter
from bq_lineage.delivery.destinations.http.backend import (
    DEFAULT_RETRY_STATUSES,
    BackendUrl,
    HttpBackend,
    parse_backend_url,
)
from bq_lineage.delivery.destinations.http.destination import HttpDestination
from bq_lineage.delivery.destinations.http.tokens import create_token_provider
from bq_lineage.delivery.destinations.library_errors import convert_setup_errors
from bq_lineage.delivery.destinations.openlineage.failover import FailoverDestination
from bq_lineage.delivery.destinations.openlineage.routes import build_transport_route
from bq_lineage.delivery.protocol import DestinationSet, DestinationSettings
from bq_lineage.errors import LineageError

_HTTP_TRANSPORT_TYPES = ("http", "async_http")
_MAX_KEY_FILE_BYTES = 2**20
_MAX_CONCURRENT_REQUESTS = 256
_MIN_DELAY_SECONDS = 0.001


class TransportResolver:
    """Creates the destinations for the transport in `config`."""

    def __init__(self, config: OpenLineageConfig, settings: DestinationSettings) -> None:
        self._config = config
        self._settings = settings
        self._http_backends: list[HttpBackend] = []

    def create_destinations(self) -> DestinationSet:
        return self._resolve_transport(self._config.values["transport"])

    def find_backend(self, url: BackendUrl) -> HttpBackend | None:
        """Return the configured backend whose endpoint is `url`. No other backend's credentials may go to `url`."""
        for transport in self._iter_http_transports(self._config.values["transport"]):
            nested_settings = transport.get("config")
            url_settings = {
                "url": (nested_settings if isinstance(nested_settings, dict) else transport).get("url"),
                "endpoint": transport.get("endpoint"),
            }
            try:
                configured_url = _build_http_backend(url_settings, self._config).url
            except LineageError:  # an error in another backend's settings does not affect `url`
                continue
            if _is_same_endpoint(configured_url, url):
                return _build_http_backend(transport, self._config)
        return None

    def _parse_transport(self, section_class: type[SectionT], transport: dict[str, Any]) -> SectionT:
        return parse_section(section_class, transport, self._config.source, "transport")

    def _iter_http_transports(self, transport: dict[str, Any]) -> Iterator[dict[str, Any]]:
        transport_type = _get_transport_type(transport)
        if transport_type in _HTTP_TRANSPORT_TYPES:
            yield transport
        elif transport_type == "composite":
            for member in self._parse_transport(CompositeSection, transport).transports:
                yield from self._iter_http_transports(member)

    def _resolve_transport(self, transport: dict[str, Any]) -> DestinationSet:
        transport_type = _get_transport_type(transport)
        if not transport_type:
            raise ConfigError(self._config.source, "a transport has no `type`. Add one, such as `type: http`.")
        if transport_type in _HTTP_TRANSPORT_TYPES:
            return self._resolve_http(transport)
        if transport_type == "gcplineage":
            return self._resolve_google(transport)
        if transport_type == "composite":
            return self._resolve_composite(transport)
        if transport_type == "transform":
            return self._resolve_transform(transport)
        if transport_type == "file":
            return self._resolve_file(transport)
        if transport_type in ("console", "noop"):
            return DestinationSet(writers=[StdoutWriter()] if transport_type == "console" else [])
        return self._resolve_library_transport({**transport, "type": transport_type})

    def _resolve_http(self, transport: dict[str, Any]) -> DestinationSet:
        backend = _build_http_backend(transport, self._config)
        destination = HttpDestination(backend, self._settings, self._http_backends)
        self._http_backends.append(backend)
        return DestinationSet(servers=[destination])

    def _resolve_google(self, transport: dict[str, Any]) -> DestinationSet:
        from bq_lineage.delivery.destinations.google.destination import GoogleDestination

        section = self._parse_transport(GoogleSection, transport)
        settings = self._settings
        if path := section.credentials_path:
            try:
                with open(os.path.expanduser(path), "rb") as file:
                    settings = settings._replace(credentials=dict(json.loads(file.read(_MAX_KEY_FILE_BYTES))))
            except (OSError, TypeError, ValueError, RecursionError):
                raise ConfigError(
                    self._config.source, "`credentials_path` must be the path of a readable JSON key file."
                ) from None
        return DestinationSet(servers=[GoogleDestination(settings, section.project_id, section.location)])

    def _resolve_file(self, transport: dict[str, Any]) -> DestinationSet:
        section = self._parse_transport(FileSection, transport)
        path = section.log_file_path.removeprefix("file://")
        if self._settings.dry_run:
            return DestinationSet()
        if section.append and "://" not in path and not section.filesystem:
            return DestinationSet(writers=[FileWriter(path)])
        from bq_lineage.delivery.destinations.openlineage.adapter import TransportAdapter

        adapter = TransportAdapter({**transport, **section.model_dump(), "type": "file"}, self._config.source)
        adapter.validate_settings()
        return DestinationSet(writers=[adapter])

    def _resolve_composite(self, transport: dict[str, Any]) -> DestinationSet:
        section = self._parse_transport(CompositeSection, transport)
        if section.sort_transports:
            section.transports.sort(key=lambda member: -self._parse_transport(CompositeMemberSection, member).priority)
        members = [self._resolve_transport(member) for member in section.transports]
        if section.continue_on_success:
            return DestinationSet(
                writers=[writer for member in members for writer in member.writers],
                servers=[server for member in members for server in member.servers],
            )
        if not section.continue_on_failure or not members[0].servers:
            return members[0]
        route = build_transport_route({"type": "composite", "of": section.transports})
        return DestinationSet(servers=[FailoverDestination(members, route)])

    def _resolve_transform(self, transport: dict[str, Any]) -> DestinationSet:
        from bq_lineage.delivery.destinations.openlineage.transform import (
            TransformerAdapter,
            TransformingDestination,
            TransformingWriter,
        )

        section = self._parse_transport(TransformSection, transport)
        transformer = TransformerAdapter(section.transformer_class, section.transformer_properties, self._config.source)
        wrapped = self._resolve_transport(section.transport)
        return DestinationSet(
            writers=[TransformingWriter(transformer, writer) for writer in wrapped.writers],
            servers=[TransformingDestination(transformer, server) for server in wrapped.servers],
        )

    def _resolve_library_transport(self, transport: dict[str, Any]) -> DestinationSet:
        from bq_lineage.delivery.destinations.openlineage.adapter import TransportAdapter, TransportDestination

        adapter = TransportAdapter(transport, self._config.source)
        if not self._settings.dry_run:
            adapter.validate_settings()
        return DestinationSet(servers=[TransportDestination(adapter, build_transport_route(transport))])


def _get_transport_type(transport: dict[str, Any]) -> str:
    """Return the `type` of `transport`, in lower case unless it is a class path."""
    transport_type = str(transport.get("type") or "").strip()
    return transport_type if "." in transport_type else transport_type.lower()


def _is_same_endpoint(configured: BackendUrl, requested: BackendUrl) -> bool:
    """Return whether `requested` has the endpoint of `configured`, and no other query string or credentials."""
    has_same_endpoint_path = configured.candidate_paths[0] == requested.candidate_paths[0]
    has_same_original_path = configured.original_path.rstrip("/") == requested.original_path.rstrip("/")
    return (
        configured.origin == requested.origin
        and (has_same_endpoint_path or has_same_original_path)
        and requested.query in ("", configured.query)
        and not requested.basic_auth_header
    )


def _build_http_backend(transport: dict[str, Any], config: OpenLineageConfig) -> HttpBackend:
    """Convert the settings of an `http` or `async_http` transport to an `HttpBackend`."""
    # The TypeScript client's README nests the settings under `config`, but its source code reads them next to `type`.
    nested_settings = transport.get("config")
    settings = transport | nested_settings if isinstance(nested_settings, dict) else transport
    section = parse_section(HttpSection, settings, config.source, "transport")
    is_typescript_format = config.is_typescript_file or bool(transport.keys() & {"config", "token", "options"})
    auth_headers, provider_settings = _resolve_auth(section, config.source)
    headers = {**auth_headers, **section.options.headers, **section.headers, **section.custom_headers}
    tls = section.ssl_context
    if tls.client_key_path and not tls.client_cert_path:
        raise ConfigError(config.source, "`clientKeyPath` requires `clientCertPath`.")
    try:
        url = parse_backend_url(section.url, endpoint=section.endpoint, prefer_exact_path=is_typescript_format)
    except InvalidUrlError as error:
        raise ConfigError(config.source, str(error)) from None
    python_retry = section.retry
    typescript_retry = section.options.retry
    initial_delay_seconds = _resolve_delay_seconds(
        typescript_retry.initial_retry_delay, python_retry.backoff_factor, HttpBackend.initial_delay_seconds
    )
    max_delay_seconds = _resolve_delay_seconds(
        typescript_retry.max_retry_delay,
        python_retry.backoff_max,
        max(initial_delay_seconds, HttpBackend.max_delay_seconds),
    )
    retry_statuses = typescript_retry.retry_status_codes
    if retry_statuses is None:
        retry_statuses = DEFAULT_RETRY_STATUSES
    concurrency = section.max_concurrent_requests
    return HttpBackend(
        url=url,
        is_from_config=True,
        headers=headers,
        auth=None if any(name.lower() == "authorization" for name in headers) else provider_settings,
        timeout_seconds=section.options.timeout / 1000 or section.timeout or HttpBackend.timeout_seconds,
        use_gzip=bool(section.compression),
        verify_tls=section.verify is not False,
        ca_bundle_path=tls.ca_cert_path or (section.verify if isinstance(section.verify, str) else None),
        client_cert_path=tls.client_cert_path,
        client_key_path=tls.client_key_path,
        max_concurrent_requests=concurrency and min(concurrency, _MAX_CONCURRENT_REQUESTS),
        batch_size=section.batch_size,
        retry_statuses=retry_statuses | python_retry.status_forcelist,
        max_retries=python_retry.total if typescript_retry.max_retries is None else typescript_retry.max_retries,
        initial_delay_seconds=initial_delay_seconds,
        max_delay_seconds=max_delay_seconds,
    )


def _resolve_delay_seconds(milliseconds: float | None, seconds: float | None, default_seconds: float) -> float:
    """Return the first of the three delays that is set, in seconds."""
    configured_seconds = seconds if milliseconds is None else milliseconds / 1000
    return default_seconds if configured_seconds is None else max(configured_seconds, _MIN_DELAY_SECONDS)


def _resolve_auth(section: HttpSection, config_source: str) -> tuple[dict[str, str], dict[str, Any] | None]:
    """Return `(static headers, token provider settings)`. Only a token provider imports openlineage-python."""
    token = section.token
    if section.auth:
        auth = parse_section(AuthSection, section.auth, config_source, "transport.auth")
        if auth.type != "api_key":
            settings = {key: value.strip() if isinstance(value, str) else value for key, value in section.auth.items()}
            with convert_setup_errors(config_source, "the token provider for `transport.auth`", settings):
                create_token_provider(settings)
            return {}, settings
        if not (token := auth.api_key):
            raise ConfigError(config_source, "`transport.auth.apiKey` is missing. Correct the OpenLineage config.")
    if token[:7].lower() == "bearer ":
        token = token[7:].strip()
    return {"Authorization": f"Bearer {token}"} if token else {}, None
