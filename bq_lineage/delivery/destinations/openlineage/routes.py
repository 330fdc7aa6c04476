"""Derive the route of a configured transport from its settings, excluding its credentials."""

import re
from collections.abc import Mapping
from typing import Any

from bq_lineage.delivery.destinations.http.backend import hash_settings
from bq_lineage.delivery.protocol import Route
from bq_lineage.masking.credentials import contains_secret, mask_credentials
from bq_lineage.model import Event

_MAX_ROUTE_KIND_CHARACTERS = 80
_IGNORED_SETTINGS = ("name", "priority", "auth", "timeout", "retry", "flush", "verify", "compression", "options")
"""Settings that users change to fix a failing transport. Its pending events must keep their route after the change."""


def build_transport_route(settings: Mapping[str, Any]) -> Route:
    """Return a route made of the `type` in `settings` and a hash of the settings that identify the destination."""
    kind = re.sub(r"[^\w.-]", "", settings["type"])[:_MAX_ROUTE_KIND_CHARACTERS]
    return Route(kind, (f"{kind}#{hash_settings(_extract_identifying_settings(settings))}",))


def _extract_identifying_settings(value: Any) -> Any:
    """Return `value` in a canonical form, without credentials and `_IGNORED_SETTINGS`."""
    if isinstance(value, Mapping):
        if value.get("type") in ("kafka", "msk-iam") and isinstance(producer_config := value.get("config"), Mapping):
            value = {"topic": value.get("topic"), "servers": producer_config.get("bootstrap.servers")}
        names = [name for name in value if name not in _IGNORED_SETTINGS and not contains_secret(str(name))]
        return [(str(name), _extract_identifying_settings(value[name])) for name in sorted(names, key=str)]
    if isinstance(value, list | tuple):
        return [_extract_identifying_settings(item) for item in value]
    return mask_credentials(str(value)) if isinstance(value, str | int | float) else None


class SingleRouteDestination:
    """Base class of a `Destination` that has one route and can be recreated only from the OpenLineage config."""

    flush_options: tuple[str, ...] = ()
    legacy_routes: tuple[Route, ...] = ()

    def __init__(self, route: Route) -> None:
        self._route = route

    def get_route(self, event: Event) -> Route:
        return self._route

    def serves_route(self, route: Route) -> bool:
        return route == self._route
