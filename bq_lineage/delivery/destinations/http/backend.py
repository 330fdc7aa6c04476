"""The settings of an HTTP backend, and the parsing of its URL into endpoint paths and credentials."""

import re
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from hashlib import blake2b
from typing import Any, NamedTuple
from urllib.parse import parse_qsl, quote, unquote_to_bytes, urljoin, urlsplit

from bq_lineage.delivery.destinations.errors import InvalidUrlError
from bq_lineage.delivery.message import encode_json
from bq_lineage.masking.credentials import contains_secret

DEFAULT_ENDPOINT = "api/v1/lineage"
DEFAULT_RETRY_STATUSES = frozenset({408, 429, *range(500, 600)})

_MAX_URL_CHARACTERS = 8192
_HOST_PATTERN = re.compile(r"[\w.-]+|[0-9a-f:.]+")
_SAFE_URL_CHARACTERS = "/%:@!$&'()*+,;=?"
_DEFAULT_PORTS = {"http": 80, "https": 443}


class BackendUrl(NamedTuple):
    """A parsed URL. Only `origin` may be logged and stored as it is. A path must pass through `hide_url_path`."""

    origin: str
    candidate_paths: tuple[str, ...]
    """The possible endpoint paths, most likely first. The next one is tried only after HTTP 404 or 405."""
    original_path: str
    query: str
    basic_auth_header: str | None
    """The Authorization header for the URL's user name and password."""
    password: str
    is_batch_endpoint: bool

    @property
    def endpoint(self) -> str:
        return self.origin + self.candidate_paths[0]


@dataclass(frozen=True, kw_only=True, repr=False)
class HttpBackend:
    """The settings of one backend. It has no `repr` because it contains credentials."""

    url: BackendUrl
    is_from_config: bool = False
    """Whether the settings come from the OpenLineage config rather than from `--to`."""
    headers: Mapping[str, str] = field(default_factory=dict)
    auth: Mapping[str, Any] | None = None
    """The settings of one of openlineage-python's token providers."""
    timeout_seconds: float = 30
    use_gzip: bool = False
    verify_tls: bool = True
    ca_bundle_path: str | None = None
    client_cert_path: str | None = None
    client_key_path: str | None = None
    max_concurrent_requests: int | None = None
    batch_size: int | None = None
    retry_statuses: frozenset[int] = DEFAULT_RETRY_STATUSES
    max_retries: int | None = None
    initial_delay_seconds: float = 0.1
    max_delay_seconds: float = 8

    @property
    def account_key(self) -> object:
        """The settings that identify the caller, including credentials. Compare it, but never log or store it."""
        return self.headers, self.auth, self.url.basic_auth_header, self.url.query, self.client_cert_path

    @property
    def tenant_parameters(self) -> list[tuple[str, str]]:
        """The query parameters and headers, other than credentials, that can distinguish accounts at one endpoint."""
        pairs = [*parse_qsl(self.url.query), *((name.lower(), value) for name, value in self.headers.items())]
        return sorted(
            (name, value)
            for name, value in pairs
            if not contains_secret(name) and name not in ("content-type", "accept")
        )


def hash_settings(settings: Any) -> str:
    """Return a hash to store instead of `settings`, which may contain a credential with an unrecognized name."""
    return blake2b(encode_json(settings), digest_size=4).hexdigest()


def parse_backend_url(url: str, *, endpoint: str | None = None, prefer_exact_path: bool = False) -> BackendUrl:
    """Parse `url`, or raise `InvalidUrlError`.

    Args:
        url: A base URL or a full endpoint URL.
        endpoint: The config's `endpoint` setting, which is joined to the path of `url`.
        prefer_exact_path: Whether `url` is more likely a full endpoint URL than a base URL.
    """
    try:
        parts = urlsplit(url.strip())
        host = (parts.hostname or "").encode("idna").decode()
        port = parts.port
        path = quote(parts.path, _SAFE_URL_CHARACTERS)
        query = quote(parts.query, _SAFE_URL_CHARACTERS)
        # An unescaped / ? or # in a password ends the host early, so the rest of the password could be logged.
        has_unescaped_password = "@" in parts.path + parts.fragment or (
            "@" in parts.query and "=" not in parts.query.partition("@")[0]
        )
        if (
            len(url) > _MAX_URL_CHARACTERS
            or parts.scheme not in _DEFAULT_PORTS
            or not _HOST_PATTERN.fullmatch(host)
            or has_unescaped_password
        ):
            raise ValueError
        user = unquote_to_bytes(parts.username or "")
        password = unquote_to_bytes(parts.password or "")
    except ValueError:
        raise InvalidUrlError(
            "invalid URL. Use https://HOST[:PORT][/PATH], and percent-encode any / ? # or @ in a password."
        ) from None
    origin = f"{parts.scheme}://{f'[{host}]' if ':' in host else host}"
    if port not in (None, _DEFAULT_PORTS[parts.scheme]):
        origin += f":{port}"
    if endpoint is None:
        candidate_paths = _infer_endpoint_paths(path, prefer_exact_path)
    else:
        endpoint_path, _, endpoint_query = quote(endpoint.strip(), _SAFE_URL_CHARACTERS).partition("?")
        if "://" in endpoint_path:
            raise InvalidUrlError(f"`endpoint` must be a path, such as {DEFAULT_ENDPOINT}. Put the host in `url`.")
        candidate_paths = _join_endpoint_paths(path, endpoint_path)
        query = "&".join(filter(None, (query, endpoint_query)))
    is_batch_endpoint = candidate_paths[0].rstrip("/").endswith("/lineage/batch")
    if is_batch_endpoint:
        candidate_paths = [candidate_paths[0].rstrip("/").removesuffix("/batch")]
    return BackendUrl(
        origin=origin,
        candidate_paths=tuple(dict.fromkeys(candidate_paths)),
        original_path=path,
        query=query,
        basic_auth_header=f"Basic {b64encode(user + b':' + password).decode()}" if user or password else None,
        password=(password or user).decode(errors="replace"),
        is_batch_endpoint=is_batch_endpoint,
    )


def _infer_endpoint_paths(path: str, prefer_exact_path: bool) -> list[str]:
    """Return the endpoint paths that `path` can refer to, most likely first."""
    base_path = path.rstrip("/")
    default_path = f"{base_path}/{DEFAULT_ENDPOINT}"
    if base_path.endswith(("/v1/lineage", "/lineage/batch")):
        return [base_path]
    if base_path.endswith(("/api/v1", "/data-obs/v1")):
        return [f"{base_path}/lineage"]
    if not base_path:
        return [default_path, "/"] if prefer_exact_path else [default_path]
    return [path, default_path] if prefer_exact_path or base_path.endswith("/lineage") else [default_path, path]


def _join_endpoint_paths(path: str, endpoint: str) -> list[str]:
    """Return the possible results of joining `path` and `endpoint`, most likely first.

    openlineage-python joins them with `urljoin`, which drops the last segment of a `path` with no trailing slash.
    """
    base_path = path.rstrip("/")
    suffix = endpoint.strip("/")
    if not suffix or base_path.endswith(f"/{suffix}"):
        return [path or "/"]
    appended_path = f"{base_path}/{endpoint.lstrip('/')}"
    urljoin_path = urljoin(path or "/", endpoint)
    return [urljoin_path, appended_path] if endpoint.startswith("/") else [appended_path, urljoin_path]
