"""Loopback fakes of the Data Lineage API: a gRPC server that enforces Google's limits, and a redirecting server."""

import re
import socketserver
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import unquote

import grpc
from google.cloud import datacatalog_lineage_v1 as api
from google.longrunning.operations_pb2 import Operation
from google.protobuf.empty_pb2 import Empty
from google.protobuf.json_format import MessageToDict
from google.rpc.error_details_pb2 import ErrorInfo, RetryInfo
from google.rpc.status_pb2 import Status
from grpc_status import rpc_status

from tests.fakes.lineage_store import LineageStore, find_link_error, get_process_name, list_dataset_names

_SERVICE_NAME = "google.cloud.datacatalog.lineage.v1.Lineage"
_NAMESPACE_PATTERN = re.compile(r"custom|file|pubsub|(gs|s3[an]?|abfss|wasbs|mysql|postgres|snowflake|kafka|hdfs)://.+")
_PARENT_PATTERN = re.compile(r"projects/[a-z0-9.:-]+/locations/[a-z0-9-]+")

# HTTP/2 frame types and flags (RFC 9113).
_HEADERS_FRAME = 1
_SETTINGS_FRAME = 4
_PING_FRAME = 6
_ACK_FLAG = 1
_END_STREAM_FLAG = 1
_END_HEADERS_FLAG = 4


@dataclass
class GrpcFault:
    """An error response to inject. With `store_event`, the event is stored first, as when a response is lost."""

    code: str = "UNAVAILABLE"
    message: str = "Try again."
    reasons: tuple = ()
    retry_after_seconds: float | None = None
    store_event: bool = False
    metadata: dict | None = None


@dataclass
class RecordedCall:
    """One ProcessOpenLineageRunEvent call. `accepted` is whether it passed validation, even as a duplicate."""

    request: object
    metadata: dict
    time: float
    code: str = "OK"
    accepted: bool = False

    @property
    def parent(self):
        return self.request.parent

    @property
    def request_id(self):
        return self.request.request_id

    @cached_property
    def event(self):
        return _restore_integers(MessageToDict(self.request.open_lineage))


def _restore_integers(value):
    """Convert integral floats in `value` to ints, because a Struct stores every number as a double."""
    if isinstance(value, dict):
        return {key: _restore_integers(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_restore_integers(item) for item in value]
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _find_validation_error(call):
    struct = call.request.open_lineage
    if not _PARENT_PATTERN.fullmatch(call.parent):
        return "Invalid parent"
    if unquote(call.metadata.get("x-goog-request-params", "")) != f"parent={call.parent}":
        return "The routing header does not match the request"
    if len(call.request_id) > 36 or not call.request_id.isascii():
        return "Invalid request_id"
    if call.request.ByteSize() > 5_000_000:
        return "The message is over 5 MB"
    if "run" not in struct or "job" not in struct:
        return "Only run events are supported"
    inputs, outputs = list_dataset_names(struct, "inputs"), list_dataset_names(struct, "outputs")
    if len(inputs) * len(outputs) > 1000:
        return "More than 1000 links"
    for namespace, name in inputs + outputs:
        is_supported = (
            name.rpartition(":")[2].count(".") in (1, 2)
            if namespace == "bigquery"
            else _NAMESPACE_PATTERN.fullmatch(namespace)
        )
        if not is_supported or len(f"{namespace}:{name}") > 4000:
            return "Unrecognized input"
    facets = struct["job"]["facets"] if "facets" in struct["job"] else {}  # noqa: SIM401
    if "gcp_lineage" in facets and not re.fullmatch(r"[\w \-:&.]{1,200}", facets["gcp_lineage"]["displayName"]):
        return "Invalid displayName"
    if "gcp_lineage" in facets and "origin" in facets["gcp_lineage"]:
        origin = facets["gcp_lineage"]["origin"]
        if origin["sourceType"] != "CUSTOM" and not f"{origin['name']}/".startswith(f"{call.parent}/"):
            return "origin.name must be in the project and location of the request"
    return None


class FakeLineage:
    """A context manager. Send to `endpoint`, then read `events`, `calls`, `table_links` or `column_links`.

    `fault(call)` may return a GrpcFault to inject, and may be replaced at any time. `quota` is the number of calls,
    including failed ones, that each parent may make per `window` seconds. Each response is delayed by `latency`
    seconds. An event is stored once for each parent and request id. `tls_pem` is a certificate and its key.
    """

    def __init__(self, fault=None, *, quota=None, window=60.0, latency=0.0, port=0, tls_pem=None):
        self._tls_pem = tls_pem
        self.fault = fault
        self.quota = quota
        self.window = window
        self.latency = latency
        self.port = port
        self.method_faults = {}
        """For each other method's name, the GrpcFault to inject, or a function of the request that may return one."""
        self.method_calls = []
        """The method name and request of each call that is not in `calls`."""
        self.max_page_size = 100
        self.searches_fields = True
        """Whether SearchLinks returns column links. Google does not document this for custom sources."""
        self.store = LineageStore()
        self._responses = {}
        self.calls = []
        self.stored_calls = []
        self.lock = threading.Lock()
        self._stored_request_keys = set()
        self._call_counts = Counter()
        self._first_call_time = None

    @property
    def events(self):
        """The stored events, in order of arrival."""
        return [call.event for call in list(self.stored_calls)]

    @property
    def table_links(self):
        """The stored `(source FQN, target FQN)` pairs, including those of column links."""
        return {
            (link.source.fully_qualified_name, link.target.fully_qualified_name) for link in self.store.list_links()
        }

    @property
    def column_links(self):
        """The stored `(source FQN, source path, target FQN, target path, dependency type)` tuples, sorted."""
        return sorted(
            (
                link.source.fully_qualified_name,
                tuple(link.source.field),
                link.target.fully_qualified_name,
                tuple(link.target.field),
                api.DependencyType(link.dependency_info.dependency_type).name,
            )
            for link in self.store.list_links()
            if link.target.field
        )

    @property
    def call_count(self):
        return len(self.calls) + len(self.method_calls)

    def __enter__(self):
        def make_handler(behavior, request_type):
            return grpc.unary_unary_rpc_method_handler(
                behavior, request_type.pb().FromString, lambda response: response
            )

        methods = {
            "ProcessOpenLineageRunEvent": make_handler(self._process_event, api.ProcessOpenLineageRunEventRequest),
            "CreateLineageEvent": make_handler(self._create_lineage_event, api.CreateLineageEventRequest),
            "ListLineageEvents": make_handler(self._list_lineage_events, api.ListLineageEventsRequest),
            "DeleteLineageEvent": make_handler(self._delete_lineage_event, api.DeleteLineageEventRequest),
            "SearchLinks": make_handler(self._search_links, api.SearchLinksRequest),
            "DeleteProcess": make_handler(self._delete_process, api.DeleteProcessRequest),
        }
        self._server = grpc.server(
            ThreadPoolExecutor(64),
            [grpc.method_handlers_generic_handler(_SERVICE_NAME, methods)],
            options=[("grpc.max_receive_message_length", 2**26), ("grpc.so_reuseport", 0)],
        )
        if self._tls_pem:
            credentials = grpc.ssl_server_credentials([(self._tls_pem, self._tls_pem)])
            self.port = self._server.add_secure_port(f"127.0.0.1:{self.port}", credentials)
        else:
            self.port = self._server.add_insecure_port(f"127.0.0.1:{self.port}")
        self.endpoint = f"{'' if self._tls_pem else 'http://'}127.0.0.1:{self.port}"
        self._server.start()
        return self

    def __exit__(self, *error):
        self._server.stop(0).wait()

    def _consume_quota(self, call):
        """Count `call` against the quota, and return whether the quota is exceeded."""
        self._first_call_time = self._first_call_time or call.time
        key = call.parent, (call.time - self._first_call_time) // self.window
        self._call_counts[key] += 1
        return self.quota is not None and self._call_counts[key] > self.quota

    def _process_event(self, request, context):
        with self.lock:
            call = RecordedCall(request, dict(context.invocation_metadata()), time.monotonic())
            self.calls.append(call)
            fault = GrpcFault("RESOURCE_EXHAUSTED", "Quota exceeded.") if self._consume_quota(call) else None
        fault = fault or (self.fault and self.fault(call))
        if (not fault or fault.store_event) and (validation_error := _find_validation_error(call)):
            fault = GrpcFault("INVALID_ARGUMENT", validation_error)
        if not fault or fault.store_event:
            with self.lock:
                call.accepted = True
                request_key = call.parent, call.request_id
                if not call.request_id or request_key not in self._responses:
                    self._responses[request_key] = self.store.add_run_event(request).SerializeToString()
                    self.stored_calls.append(call)
        time.sleep(self.latency)
        if fault:
            call.code = fault.code
            _abort_call(context, fault)
        return self._responses[call.parent, call.request_id]

    def _record_method_call(self, method_name, request, context):
        """Record a call other than ProcessOpenLineageRunEvent. Return its fault if that follows the call's effect."""
        with self.lock:
            self.method_calls.append((method_name, request))
        fault = self.method_faults.get(method_name)
        fault = fault(request) if callable(fault) else fault
        if fault and not fault.store_event:
            _abort_call(context, fault)
        return fault

    def _create_lineage_event(self, request, context):
        fault = self._record_method_call("CreateLineageEvent", request, context)
        lineage_event = request.lineage_event
        _check_routing_header(context, "parent", request.parent)
        if request.parent not in self.store.parent_by_run_name:
            _abort_call(context, GrpcFault("NOT_FOUND", "No such run."))
        if validation_error := find_link_error(lineage_event) or (
            len(request.request_id) > 36 and "Invalid request_id"
        ):
            _abort_call(context, GrpcFault("INVALID_ARGUMENT", validation_error))
        with self.lock:
            if not request.request_id or (request.parent, request.request_id) not in self._stored_request_keys:
                lineage_event.name = lineage_event.name or f"{request.parent}/lineageEvents/{len(self.method_calls)}"
                if lineage_event.name in self.store.lineage_events:
                    _abort_call(context, GrpcFault("ALREADY_EXISTS", "The lineage event exists."))
                self._stored_request_keys.add((request.parent, request.request_id))
                self.store.lineage_events[lineage_event.name] = lineage_event
        if fault:
            _abort_call(context, fault)
        return lineage_event.SerializeToString()

    def _list_lineage_events(self, request, context):
        self._record_method_call("ListLineageEvents", request, context)
        _check_routing_header(context, "parent", request.parent)
        events = self.store.list_events(f"{request.parent}/")
        start = int(request.page_token or 0)
        end = start + min(request.page_size or 50, self.max_page_size)
        return api.ListLineageEventsResponse.pb()(
            lineage_events=events[start:end], next_page_token=str(end) if end < len(events) else ""
        ).SerializeToString()

    def _delete_lineage_event(self, request, context):
        fault = self._record_method_call("DeleteLineageEvent", request, context)
        _check_routing_header(context, "name", request.name)
        if self.store.lineage_events.pop(request.name, None) is None and not request.allow_missing:
            fault = GrpcFault("NOT_FOUND", "No such lineage event.")
        if fault:
            _abort_call(context, fault)
        return b""

    def _search_links(self, request, context):
        self._record_method_call("SearchLinks", request, context)
        links = [
            {"source": link.source, "target": link.target}
            for link in self.store.list_links(request.parent)
            if link.target == request.target and (self.searches_fields or not link.target.field)
        ]
        return api.SearchLinksResponse.pb()(links=links).SerializeToString()

    def _delete_process(self, request, context):
        self._record_method_call("DeleteProcess", request, context)
        with self.lock:
            for lineage_event in self.store.list_events(f"{request.name}/"):
                del self.store.lineage_events[lineage_event.name]
            remaining_calls = [call for call in self.stored_calls if get_process_name(call.request) != request.name]
            found = len(remaining_calls) < len(self.stored_calls)
            self.stored_calls = remaining_calls
        if not found:
            _abort_call(context, GrpcFault("NOT_FOUND", "No such process."))
        operation = Operation(name="operations/1", done=True)
        operation.response.Pack(Empty())
        return operation.SerializeToString()


def _check_routing_header(context, field_name, value):
    if unquote(dict(context.invocation_metadata()).get("x-goog-request-params", "")) != f"{field_name}={value}":
        _abort_call(context, GrpcFault("INVALID_ARGUMENT", "The routing header does not match the request"))


def _abort_call(context, fault):
    status = Status(code=grpc.StatusCode[fault.code].value[0], message=fault.message)
    for reason in fault.reasons:
        status.details.add().Pack(ErrorInfo(reason=reason, domain="googleapis.com", metadata=fault.metadata))
    if fault.retry_after_seconds is not None:
        info = RetryInfo()
        info.retry_delay.FromNanoseconds(int(fault.retry_after_seconds * 1e9))
        status.details.add().Pack(info)
    context.abort_with_status(rpc_status.to_status(status))


class FakeRedirect:
    """A context manager: an HTTP/2 server at `endpoint` that responds to every request with `status`."""

    def __init__(self, status=302):
        self.status = status
        self.request_count = 0

    def __enter__(self):
        fake = self

        class Handler(socketserver.StreamRequestHandler):
            def send_frame(self, frame_type, flags, stream=bytes(4), body=b""):
                self.wfile.write(len(body).to_bytes(3) + bytes([frame_type, flags]) + stream + body)

            def handle(self):
                self.rfile.read(24)  # Skip the client's connection preface.
                self.send_frame(_SETTINGS_FRAME, 0)
                while len(frame_header := self.rfile.read(9)) == 9:
                    frame_type, flags = frame_header[3:5]
                    body = self.rfile.read(int.from_bytes(frame_header[:3]))
                    if frame_type in (_SETTINGS_FRAME, _PING_FRAME) and not flags & _ACK_FLAG:
                        self.send_frame(frame_type, _ACK_FLAG, body=body if frame_type == _PING_FRAME else b"")
                    elif frame_type == _HEADERS_FRAME:
                        fake.request_count += 1
                        # In HPACK: a literal value for the static table's eighth name, `:status`.
                        self.send_frame(
                            _HEADERS_FRAME,
                            _END_STREAM_FLAG | _END_HEADERS_FLAG,
                            frame_header[5:],
                            b"\x08\x03%d" % fake.status,
                        )

        self._server = socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler)
        self._server.daemon_threads = True
        self._server.handle_error = lambda *_: None  # Clients may disconnect at any time.
        self.endpoint = f"http://127.0.0.1:{self._server.server_address[1]}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
