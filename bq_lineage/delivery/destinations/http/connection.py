"""Post events to one backend, individually or in batches, over keep-alive connections."""

import gzip
import logging
import ssl
from collections.abc import Iterator, Sequence
from urllib.parse import parse_qsl, unquote

import urllib3
from requests.adapters import HTTPAdapter
from requests.utils import get_environ_proxies, select_proxy

from bq_lineage.delivery.destinations.http.backend import HttpBackend
from bq_lineage.delivery.destinations.http.datahub import UnknownProducerDetector, get_request_body
from bq_lineage.delivery.destinations.http.responses import (
    INVALID_CONTENT_STATUSES,
    UNKNOWN_PATH_STATUSES,
    HttpResponse,
    classify_request_error,
    classify_response,
)
from bq_lineage.delivery.destinations.http.tokens import TokenManager
from bq_lineage.delivery.message import Message
from bq_lineage.delivery.protocol import SendPolicy, SendResult
from bq_lineage.delivery.url_paths import find_hidden_segments, hide_url_path
from bq_lineage.errors import LineageError
from bq_lineage.masking.credentials import contains_secret, mask_values
from bq_lineage.version import __version__

log = logging.getLogger("bq_lineage")

_MAX_RESPONSE_BYTES = 4 * 2**20
_GZIP_LEVEL = 3
_WATSONX_PATH = "/data-obs/v1/"
"""watsonx.data has a single endpoint, which accepts either an event or an array of events."""
_url_secrets: set[str] = set()


def _mask_url_secrets(record: logging.LogRecord) -> bool:
    """Mask query strings and paths, which can contain API keys, in the URLs that urllib3 writes to its debug log."""
    record.msg = mask_values(record.getMessage(), tuple(_url_secrets))
    record.args = None
    return True


class HttpConnection:
    """The `Connection` to an HTTP backend. Worker threads share it."""

    def __init__(self, backend: HttpBackend, policy: SendPolicy, tls_context: ssl.SSLContext | None) -> None:
        url = backend.url
        self._backend = backend
        self._candidate_paths = url.candidate_paths
        self._use_batches = policy.max_batch_size > 1
        self._unknown_producer_detector = UnknownProducerDetector()
        self._query_suffix = f"?{url.query}" if url.query else ""
        self._headers = urllib3.HTTPHeaderDict(
            {"Content-Type": "application/json", "User-Agent": f"bq-lineage/{__version__}"}
        )
        if url.basic_auth_header:
            self._headers["Authorization"] = url.basic_auth_header
        if backend.use_gzip:
            self._headers["Content-Encoding"] = "gzip"
        self._headers.update(backend.headers)
        self._token_manager = TokenManager(backend.auth, hide_url_path(url.endpoint)) if backend.auth else None
        parameters = [*self._headers.items(), *parse_qsl(url.query)]
        self._secrets = [value.rpartition(" ")[2] for name, value in parameters if contains_secret(name)]
        url_secrets = [segment for path in url.candidate_paths for segment in find_hidden_segments(url.origin + path)]
        url_secrets += filter(None, [url.query])
        self._secrets += [*url_secrets, *map(unquote, url_secrets), url.password]
        self._pool_manager = _create_pool_manager(url.origin, policy.max_workers, tls_context)
        if url_secrets:
            _url_secrets.update(url_secrets)
            for module_name in ("connectionpool", "connection"):
                logging.getLogger(f"urllib3.{module_name}").addFilter(_mask_url_secrets)

    def send(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        for index, message in enumerate(messages):
            if self._use_batches and len(self._candidate_paths) == 1:
                yield from self._send_batch(messages[index:])
                return
            result = self._send_single(message)
            yield message, result
            if result.status not in ("accepted", "rejected"):
                yield from ((unsent_message, result) for unsent_message in messages[index + 1 :])
                return

    def close(self) -> None:
        self._pool_manager.clear()

    def _send_single(self, message: Message) -> SendResult:
        """Post `message` to each candidate path until one exists. A path that accepts it is used from then on."""
        unknown_path_results = []
        for path in self._candidate_paths:
            response = self._post_with_auth(path, get_request_body(message, path))
            if isinstance(response, SendResult):
                return response
            if stop_result := self._unknown_producer_detector.check_response(message, response):
                return stop_result
            result = classify_response(response, 1, self._backend.retry_statuses)[0]
            if response.status not in UNKNOWN_PATH_STATUSES:
                if result.status == "accepted":
                    self._candidate_paths = (path,)
                return result
            unknown_path_results.append(result)
        return unknown_path_results[0]

    def _send_batch(self, messages: Sequence[Message]) -> Iterator[tuple[Message, SendResult]]:
        """Post `messages` as a JSON array. A rejected array is bisected, so only invalid events end up rejected."""
        path = self._candidate_paths[0]
        if _WATSONX_PATH not in path:
            path = f"{path.rstrip('/')}/batch"
        retry_statuses = self._backend.retry_statuses
        response = self._post_with_auth(path, b"[%b]" % b",".join(message.body for message in messages))
        if isinstance(response, SendResult):
            yield from ((message, response) for message in messages)
        elif response.status in UNKNOWN_PATH_STATUSES and not self._backend.url.is_batch_endpoint:
            if self._use_batches:
                self._use_batches = False
                log.warning("%s: returned HTTP %d, so events are sent one at a time.", response.url, response.status)
            yield from self.send(messages)
        elif response.status not in INVALID_CONTENT_STATUSES or response.status in retry_statuses:
            yield from zip(messages, classify_response(response, len(messages), retry_statuses), strict=True)
        elif len(messages) > 1:
            yield from self.send(messages[: len(messages) // 2])
            yield from self.send(messages[len(messages) // 2 :])
        elif self._backend.url.is_batch_endpoint:
            yield messages[0], classify_response(response, 1, retry_statuses)[0]
        else:  # the backend may reject arrays rather than this event
            yield messages[0], self._send_single(messages[0])

    def _post_with_auth(self, path: str, body: bytes) -> HttpResponse | SendResult:
        """Post `body`, and retry once with a new token after HTTP 401. Return a `SendResult` if nothing responds."""
        if self._backend.use_gzip:
            body = gzip.compress(body, _GZIP_LEVEL)
        auth_header = self._token_manager.get_auth_header() if self._token_manager else None
        if isinstance(auth_header, SendResult):
            return auth_header
        response = self._post_once(path, body, auth_header)
        if self._token_manager and isinstance(response, HttpResponse) and response.status == 401:
            new_header = self._token_manager.get_auth_header(rejected_header=auth_header)
            if new_header != auth_header:
                return new_header if isinstance(new_header, SendResult) else self._post_once(path, body, new_header)
        return response

    def _post_once(self, path: str, body: bytes, auth_header: str | None) -> HttpResponse | SendResult:
        url = self._backend.url.origin + path
        headers = self._headers
        secrets = self._secrets
        if auth_header:
            headers = headers.copy()
            headers["Authorization"] = auth_header.strip()
            secrets = [*secrets, auth_header.rpartition(" ")[2]]
        try:
            response = self._pool_manager.urlopen(
                "POST",
                url + self._query_suffix,
                body=body,
                headers=headers,
                timeout=self._backend.timeout_seconds,
                retries=False,
                redirect=False,
                preload_content=False,
            )
            try:
                response_body = response.read(_MAX_RESPONSE_BYTES)
                if len(response_body) == _MAX_RESPONSE_BYTES:
                    response.close()
            finally:
                response.release_conn()
        except (urllib3.exceptions.HTTPError, OSError, ValueError) as error:
            return classify_request_error(error, hide_url_path(url))
        return HttpResponse(hide_url_path(url), response.status, response.headers, response_body, secrets)


def _create_pool_manager(origin: str, pool_size: int, tls_context: ssl.SSLContext | None) -> urllib3.PoolManager:
    """Return a connection pool for `origin`.

    requests selects the proxy, to match users' other tools. Events are posted with urllib3, which uses far less CPU.
    """
    options = {"ssl_context": tls_context, "cert_reqs": tls_context.verify_mode} if tls_context else {}
    try:
        proxy_url = select_proxy(origin, get_environ_proxies(origin))
        if not proxy_url:
            return urllib3.PoolManager(1, None, maxsize=pool_size, **options)
        proxy_url = proxy_url if "://" in proxy_url else f"http://{proxy_url}"
        pool_manager: urllib3.PoolManager = HTTPAdapter(1, pool_size).proxy_manager_for(proxy_url, **options)
    except (ValueError, OSError):
        raise LineageError(
            f"{origin}: the proxy URL is invalid. Set HTTP_PROXY or HTTPS_PROXY to http://HOST:PORT, "
            "or add this host to NO_PROXY."
        ) from None
    return pool_manager
