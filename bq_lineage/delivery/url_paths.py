"""Keep the path of a backend URL out of logs and state, because some backends take their API key there.

A key cannot be recognized by its form, so only segments that consist of known words are shown.
"""

import re
from functools import lru_cache
from hashlib import blake2b

from bq_lineage.delivery.protocol import Route

HIDDEN_SEGMENT = "HIDDEN"

_URL_PATTERN = re.compile(r"(?P<origin>\s*https?://[^/?#]*)(?P<path>[^?#]*)(?P<suffix>.*)", re.IGNORECASE | re.DOTALL)
_PUBLIC_WORD = (
    r"v\d{1,2}|api|apis|openapi|rest|open|openlineage|ol|lineage|batch|bulk|event|events|run|runs|ingest|ingestion"
    r"|intake|collect|collector|receiver|hook|hooks|webhook|webhooks|data|obs|metadata|catalog|marquez|datahub|gms"
    r"|openmetadata|rentgen|atlan|egeria|collibra|alation|bigquery|bq|dataform|airflow|spark|proxy|gateway|service"
    r"|services|backend|server|internal|public|default|custom|base|prod|production|staging|dev|test|tenant|tenants"
    rf"|org|orgs|project|projects|team|teams|workspace|workspaces|{HIDDEN_SEGMENT}"
)
_PUBLIC_SEGMENT_PATTERN = re.compile(rf"(?:(?:{_PUBLIC_WORD})(?:[-_.]|$))*", re.IGNORECASE)


def find_hidden_segments(url: str) -> list[str]:
    """Return the path segments of `url` that may be a key. A value that is not an HTTP URL has none."""
    match = _URL_PATTERN.fullmatch(url)
    segments = match["path"].split("/") if match else []
    return [segment for segment in segments if not _PUBLIC_SEGMENT_PATTERN.fullmatch(segment)]


@lru_cache(maxsize=256)
def hide_url_path(url: str) -> str:
    """Return `url` with a placeholder for each path segment that may be a key.

    >>> hide_url_path("https://example.com/ingest/k3y/api/v1/lineage")
    'https://example.com/ingest/HIDDEN/api/v1/lineage'
    """
    hidden_segments = find_hidden_segments(url)
    match = _URL_PATTERN.fullmatch(url)
    if not match or not hidden_segments:
        return url
    segments = [HIDDEN_SEGMENT if segment in hidden_segments else segment for segment in match["path"].split("/")]
    return match["origin"] + "/".join(segments) + match["suffix"]


def hide_route_paths(route: Route) -> Route:
    """Return `route` as it is stored. A hash suffix keeps URLs apart that differ only in a hidden segment."""
    urls = [
        f"{hide_url_path(url).partition('#')[0]}#{blake2b(url.encode(), digest_size=8).hexdigest()}"
        if find_hidden_segments(url)
        else url
        for url in route.urls
    ]
    return route._replace(urls=tuple(urls))
