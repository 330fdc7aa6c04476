"""Get short-lived bearer tokens from openlineage-python's token providers."""

import threading
import time
from collections.abc import Mapping
from typing import Any

from bq_lineage.delivery.destinations.http.responses import classify_request_error
from bq_lineage.delivery.destinations.library_errors import capture_logged_errors
from bq_lineage.delivery.protocol import SendResult

_COOLDOWN_SECONDS = 1.0
"""How long all threads reuse a failure or a renewed token, so that each of them does not try the same invalid key."""


def create_token_provider(auth: Mapping[str, Any]) -> Any:
    """Return openlineage-python's token provider for the `auth` section of a transport."""
    from openlineage.client.transport import http

    return http.create_token_provider(dict(auth))


class TokenManager:
    """Shares one token provider among threads.

    The provider renews a token before it expires. This class also replaces a token that the backend rejects.
    """

    def __init__(self, auth: Mapping[str, Any], backend_label: str) -> None:
        self._auth = auth
        self._backend_label = backend_label
        self._provider = create_token_provider(auth)
        self._lock = threading.Lock()
        self._latest_header: str | None = None
        self._last_failure = SendResult("retry")
        self._cooldown_until = 0.0
        self._next_renewal_time = 0.0

    def get_auth_header(self, rejected_header: str | None = None) -> str | SendResult | None:
        """Return the Authorization header, or the failure to get a token. `rejected_header` requests a new token."""
        with self._lock:
            if time.monotonic() < self._cooldown_until:
                return self._last_failure
            is_latest_rejected = rejected_header and rejected_header == self._latest_header
            if is_latest_rejected and time.monotonic() >= self._next_renewal_time:
                self._provider = create_token_provider(self._auth)
                self._next_renewal_time = time.monotonic() + _COOLDOWN_SECONDS
            try:
                with capture_logged_errors():
                    header: str | None = self._provider.get_bearer()
            except Exception as error:  # a user's provider class can raise any exception
                self._last_failure = self._classify_error(error)
                self._cooldown_until = time.monotonic() + _COOLDOWN_SECONDS
                return self._last_failure
            self._latest_header = header
            return header

    def _classify_error(self, error: Exception) -> SendResult:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        if isinstance(cause, ValueError):
            description = "returned no token"
        elif status and status < 500 and status not in (408, 429):
            description = f"rejected the credentials with HTTP {status}"
        elif status:
            return SendResult("retry", f"the token endpoint returned HTTP {status}")
        else:
            return classify_request_error(cause, f"Token endpoint of {self._backend_label}", "token endpoint: ")
        return SendResult(
            "stop", f"{self._backend_label}: the token endpoint {description}. Check `auth` in the OpenLineage config."
        )
