"""Open gRPC channels to the Data Lineage API, and share them between projects."""

import threading
from typing import Any

import grpc
from google.cloud.datacatalog_lineage_v1.services.lineage.transports import LineageGrpcTransport

from bq_lineage.credentials import CallerIdentity
from bq_lineage.delivery.destinations.google import endpoints
from bq_lineage.version import __version__

_CHANNEL_OPTIONS = [
    # RouteSender schedules retries, so gRPC must not retry, nor back off for minutes after an outage has ended.
    ("grpc.enable_retries", 0),
    ("grpc.initial_reconnect_backoff_ms", 200),
    ("grpc.max_reconnect_backoff_ms", 2000),
    ("grpc.dns_min_time_between_resolutions_ms", 1000),
    # With the global subchannel pool, a forked process would reuse its parent's sockets.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.primary_user_agent", f"bq-lineage/{__version__}"),
]


def open_channel(endpoint: str, caller: CallerIdentity) -> grpc.Channel:
    """Open a channel to `endpoint`. The credentials of `caller` are used only if the endpoint uses TLS."""
    if endpoints.is_plaintext(endpoint):
        target = endpoint.removeprefix(endpoints.PLAINTEXT_PREFIX)
        return grpc.insecure_channel(target if ":" in target else f"{target}:80", _CHANNEL_OPTIONS)
    return LineageGrpcTransport.create_channel(endpoint, credentials=caller.credentials, options=_CHANNEL_OPTIONS)


class ChannelPool:
    """One channel for each endpoint, in one process. The channels are closed when the last reference is released."""

    def __init__(self, caller: CallerIdentity) -> None:
        self._caller = caller
        self._lock = threading.Lock()
        self._reference_count = 0
        self._channels: dict[str, grpc.Channel] = {}
        self._methods: dict[tuple[str, str], Any] = {}

    def add_reference(self) -> None:
        with self._lock:
            self._reference_count += 1

    def release_reference(self) -> None:
        with self._lock:
            self._reference_count -= 1
            channels = [] if self._reference_count else list(self._channels.values())
        for channel in channels:
            channel.close()

    def get_rpc_method(self, endpoint: str, method_path: str) -> Any:
        """Return the callable for the unary method `method_path` at `endpoint`. It takes and returns bytes."""
        with self._lock:
            if (endpoint, method_path) not in self._methods:
                if endpoint not in self._channels:
                    self._channels[endpoint] = open_channel(endpoint, self._caller)
                # Generated stubs also pass this private argument. It makes each call about 20% cheaper.
                method = self._channels[endpoint].unary_unary(method_path, _registered_method=True)
                self._methods[endpoint, method_path] = method
            return self._methods[endpoint, method_path]
