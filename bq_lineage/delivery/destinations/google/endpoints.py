"""Select the Data Lineage API endpoint for a location, and fall back to the next one if it is not served."""

import logging
import re
import threading
from collections.abc import Sequence

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError

log = logging.getLogger("bq_lineage")

GLOBAL_ENDPOINT = "datalineage.googleapis.com"
DEFAULT_ENDPOINTS = ("datalineage.{location}.rep.googleapis.com", GLOBAL_ENDPOINT)
PLAINTEXT_PREFIX = "http://"

_HOST_REGEX = r"(?:[a-z0-9_.-]+|\[[0-9a-f:]+\])(?::\d{1,5})?"
_ENDPOINT_PATTERN = re.compile(rf"(?:http://|dns://{_HOST_REGEX}/)?{_HOST_REGEX}")
_active_indexes: dict[tuple[str, ...], int] = {}
"""For each `(location, *endpoints)`, the index of the endpoint that this process uses."""
_active_indexes_lock = threading.Lock()


def normalize_endpoints(endpoints: Sequence[str]) -> tuple[str, ...]:
    """Validate `endpoints` and return them in canonical form, because receipts are keyed by them.

    The result may contain `{location}`. If `endpoints` is empty, it is `DEFAULT_ENDPOINTS`.
    """
    normalized = []
    for number, endpoint in enumerate(endpoints, 1):
        url = endpoint.strip().lower().removeprefix("https://").rstrip("/")
        if not _ENDPOINT_PATTERN.fullmatch(url.replace("{location}", "us")):
            raise InvalidArgumentError(
                "endpoints",
                HIDDEN_VALUE,  # The URL may contain a password.
                f"value {number} must be HOST, HOST:PORT or http://HOST:PORT, with no user, path or query",
            )
        normalized.append(url if "://" in url else url.removesuffix(":443"))
    return tuple(dict.fromkeys(normalized)) or DEFAULT_ENDPOINTS


def expand_templates(templates: Sequence[str], location: str) -> tuple[str, ...]:
    """Replace `{location}` in `templates` with `location`, and remove duplicates."""
    return tuple(dict.fromkeys(template.replace("{location}", location) for template in templates))


def is_plaintext(endpoint: str) -> bool:
    return endpoint.startswith(PLAINTEXT_PREFIX)


def is_google_endpoint(endpoint: str) -> bool:
    return "://" not in endpoint and endpoint.endswith(".googleapis.com")


def is_regional_endpoint(endpoint: str) -> bool:
    return endpoint.endswith(".rep.googleapis.com")


def get_active_endpoint(endpoints: tuple[str, ...], location: str) -> str:
    """Return the one of `endpoints` that this process currently uses for `location`."""
    return endpoints[_active_indexes.get((location, *endpoints), 0)]


def advance_endpoint(failed_endpoint: str, endpoints: tuple[str, ...], location: str, cause: str) -> bool:
    """Fall back from `failed_endpoint` to the next of `endpoints`, and log `cause`. Return False if it is the last."""
    key = (location, *endpoints)
    index = endpoints.index(failed_endpoint)
    if index + 1 == len(endpoints):
        # If no host name resolves, the resolver is failing and the regional endpoint may exist. Start again from it.
        _active_indexes.pop(key, None)
        return False
    with _active_indexes_lock:
        if _active_indexes.get(key, 0) == index:
            _active_indexes[key] = index + 1
            log.warning("%s %s, so events for %s go to %s.", failed_endpoint, cause, location, endpoints[index + 1])
    return True
