"""Create destinations from `--to` targets or from the OpenLineage config. Add new destination types here."""

import logging
import re
from collections.abc import Sequence

from bq_lineage.delivery.config.file_targets import check_file_target, check_single_target
from bq_lineage.delivery.config.loader import OpenLineageConfig, is_openlineage_disabled, load_config
from bq_lineage.delivery.destinations.errors import InvalidUrlError
from bq_lineage.delivery.destinations.file import FileWriter, StdoutWriter
from bq_lineage.delivery.protocol import Destination, DestinationSet, DestinationSettings, Route
from bq_lineage.delivery.url_paths import hide_route_paths
from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError, LineageError

log = logging.getLogger("bq_lineage")

_URL_PATTERN = re.compile(r"\s*([A-Za-z][A-Za-z0-9+.-]+)://(.*)", re.DOTALL)
_DISABLED_MESSAGE = "OPENLINEAGE_DISABLED is true, so no event is sent to a server or to the configured transport."


def resolve_destinations(to: Sequence[str], settings: DestinationSettings) -> DestinationSet:
    """Return the destinations in `to`. If it is empty, use the configured transport, or else standard output."""
    if is_openlineage_disabled():
        if not settings.dry_run:
            log.warning(_DISABLED_MESSAGE)
        local_targets = [target for target in to if _split_scheme(target)[0] in (None, "file")]
        return _resolve_targets(local_targets, settings, None)
    config = load_config(settings.config)
    process_event = None
    if config and config.values.keys() & {"tags", "filters", "facets"}:
        from bq_lineage.delivery.config.event_processor import create_event_processor

        process_event = create_event_processor(config)
    if not (config and config.values.get("transport")):
        config = None
    if config and not to:
        from bq_lineage.delivery.config.transports import TransportResolver

        destinations = TransportResolver(config, settings).create_destinations()
    else:
        destinations = _resolve_targets(to or ["-"], settings, config)
    destinations.is_default = not (to or config)
    destinations.process_event = process_event
    return destinations


def _split_scheme(target: str) -> tuple[str | None, str]:
    """Return the lower-case scheme of `target`, or None if it has none, and the text after the scheme."""
    if target.lower() == "gcp":
        return "gcp", ""
    match = _URL_PATTERN.fullmatch(target)
    return (match[1].lower(), match[2]) if match else (None, target)


def _resolve_targets(
    targets: Sequence[str], settings: DestinationSettings, config: OpenLineageConfig | None
) -> DestinationSet:
    destinations = DestinationSet()
    http_urls = []
    for target in dict.fromkeys(targets):
        scheme, path = _split_scheme(target)
        if target == "-":
            destinations.writers.append(StdoutWriter())
        elif scheme == "gcp":
            from bq_lineage.delivery.destinations.google.destination import GoogleDestination

            project, _, location = path.rstrip("/").partition("/")
            destinations.servers.append(GoogleDestination(settings, project or None, location or None))
        elif scheme in ("http", "https"):
            check_single_target(target)
            http_urls.append(target)
        elif scheme not in (None, "file") or not path:
            raise InvalidArgumentError(
                "to",
                f"{scheme}://…" if scheme else target,  # the rest of a URL may contain credentials
                "not a destination. Use -, a local file, gcp, gcp://PROJECT/LOCATION or an http(s):// URL",
            )
        else:
            if scheme is None:
                check_file_target(target)
            if not settings.dry_run:
                destinations.writers.append(FileWriter(path))
    if http_urls:
        destinations.servers += _create_http_destinations(http_urls, settings, config)
    return destinations


def _create_http_destinations(
    urls: Sequence[str], settings: DestinationSettings, config: OpenLineageConfig | None
) -> list[Destination]:
    """Return a destination for each of `urls`. A URL that is also in `config` gets the configured settings."""
    from bq_lineage.delivery.destinations.http.backend import HttpBackend, parse_backend_url
    from bq_lineage.delivery.destinations.http.destination import HttpDestination

    try:
        backends = [HttpBackend(url=parse_backend_url(url)) for url in urls]
    except InvalidUrlError as error:
        raise InvalidArgumentError("to", HIDDEN_VALUE, str(error)) from None
    if config:
        from bq_lineage.delivery.config.transports import TransportResolver

        resolver = TransportResolver(config, settings)
        backends = [resolver.find_backend(backend.url) or backend for backend in backends]
    return [HttpDestination(backend, settings, backends[:index]) for index, backend in enumerate(backends)]


def rebuild_destination(route: Route, settings: DestinationSettings) -> Destination:
    """Return the destination of a `route` in the outbox, or raise `LineageError` if it needs more settings."""
    label = hide_route_paths(route).label
    if is_openlineage_disabled():
        raise LineageError(f"{label}: {_DISABLED_MESSAGE}")
    if route.kind == "gcp":
        from bq_lineage.delivery.destinations.google.destination import GoogleDestination

        return GoogleDestination.from_route(route, settings)
    if route.kind == "http":
        from bq_lineage.delivery.destinations.http.destination import HttpDestination

        return HttpDestination.from_route(route, settings)
    raise LineageError(
        f"{label}: events are pending for this transport. Run flush with the OpenLineage config that defines it."
    )
