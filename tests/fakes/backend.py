"""Fake OpenLineage backends, IBM token service and HTTP proxy. Each rejects the requests that the real one would."""

import base64
import gzip
import json
import secrets
import selectors
import socket
import time
from contextlib import suppress
from http.client import HTTPConnection
from urllib.parse import parse_qsl, urlsplit

from jsonschema import ValidationError

from tests.fakes.http import FakeResponse, LoopbackServer
from tests.spec import validate_events


class FakeBackend(LoopbackServer):
    """Accepts an event at `path`, and an array of events at `path`/batch.

    Args:
        authorization: The required Authorization header.
        fault: A function of the request. It can return a `FakeResponse`, or "drop" to close the connection.
        reject_event: A function of each event in a batch. It can return that event's entry in `failed_events`.
    """

    def __init__(
        self,
        path="/api/v1/lineage",
        *,
        authorization=None,
        fault=None,
        reject_event=None,
        latency_seconds=0,
        tls_context=None,
    ):
        super().__init__()
        self.path = path
        self.batch_path = f"{path}/batch"
        self.authorization = authorization
        self.fault = fault
        self.reject_event = reject_event
        self.latency_seconds = latency_seconds
        self.tls_context = tls_context
        self.events = []
        self.batches = []
        self.connection_count = 0
        self.max_concurrent_requests = 0
        self._in_flight_count = 0

    def __enter__(self):
        super().__enter__()
        accept_connection = self._server.get_request

        def accept_and_count():
            connection, peer = accept_connection()
            self.connection_count += 1
            return self.tls_context.wrap_socket(connection, server_side=True) if self.tls_context else connection, peer

        self._server.get_request = accept_and_count
        self.url = self.url.replace("http", "https") if self.tls_context else self.url
        return self

    def is_authorized(self, authorization):
        return authorization == self.authorization

    def handle_request(self, request):
        with self.lock:
            self._in_flight_count += 1
            self.max_concurrent_requests = max(self.max_concurrent_requests, self._in_flight_count)
        time.sleep(self.latency_seconds)
        with self.lock:
            self._in_flight_count -= 1
            if self.fault and (response := self.fault(request)):
                return None if response == "drop" else response
            return self._accept_events(request)

    def _accept_events(self, request):
        if request.method != "POST" or request.path not in (self.path, self.batch_path):
            return FakeResponse(404, {"message": "no such path"})
        if not self.is_authorized(authorization := request.headers["Authorization"]):
            return FakeResponse(401, {"message": f"{authorization} is not authorized"})
        if request.headers.get_all("Content-Type") != ["application/json"]:
            return FakeResponse(415)
        body = json.loads(gzip.decompress(request.body) if request.headers["Content-Encoding"] else request.body)
        is_batch = isinstance(body, list)
        try:
            if request.path != (self.batch_path if is_batch else self.path):
                raise TypeError
            events = validate_events(body if is_batch else [body])
            assert all(event["job"]["name"] for event in events)
        except (AssertionError, KeyError, TypeError, ValidationError):
            return FakeResponse(422, {"errors": ["the body is invalid for this path"]})
        if not is_batch:
            self.events += events
            return FakeResponse(201)
        self.batches.append(events)
        failure_entries = [self.reject_event and self.reject_event(event) for event in events]
        self.events += [event for event, entry in zip(events, failure_entries, strict=True) if not entry]
        failed_events = [{"index": index, **entry} for index, entry in enumerate(failure_entries) if entry]
        return (
            FakeResponse(200, {"status": "partial_success", "failed_events": failed_events})
            if failed_events
            else FakeResponse(204)
        )


class FakeIam(LoopbackServer):
    """IBM Cloud IAM, which exchanges an API key for a JWT. `tokens` maps each issued token to its expiry time."""

    def __init__(self, api_key="ibm-key-0123", token_lifetime_seconds=3600):
        super().__init__()
        self.api_key = api_key
        self.token_lifetime_seconds = token_lifetime_seconds
        self.tokens = {}
        self.outage_count = 0

    def handle_request(self, request):
        if self.outage_count:
            self.outage_count -= 1
            return FakeResponse(503)
        expected_form = {
            "grant_type": "urn:ibm:params:oauth:grant-type:apikey",
            "response_type": "cloud_iam",
            "apikey": self.api_key,
        }
        if (request.path, request.headers["Content-Type"]) != ("/identity/token", "application/x-www-form-urlencoded"):
            return FakeResponse(404)
        if dict(parse_qsl(request.body.decode())) != expected_form:
            return FakeResponse(400, {"errorMessage": "Provided API key could not be found."})
        expiry = time.time() + self.token_lifetime_seconds
        parts = [json.dumps(part).encode() for part in ({"alg": "RS256"}, {"exp": expiry})] + [secrets.token_bytes(16)]
        token = ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts)
        self.tokens[token] = expiry
        return FakeResponse(
            200, {"access_token": token, "token_type": "Bearer", "expires_in": self.token_lifetime_seconds}
        )


class FakeWatsonx(FakeBackend):
    """Accepts an event or an array at one endpoint, and requires an unexpired token issued by `iam`."""

    def __init__(self, iam, **options):
        super().__init__("/data-obs/v1/lineage", **options)
        self.batch_path = self.path
        self.iam = iam
        self.unauthorized_count = 0

    def is_authorized(self, authorization):
        scheme, _, token = (authorization or "").partition(" ")
        is_valid = scheme == "Bearer" and self.iam.tokens.get(token, 0) > time.time()
        self.unauthorized_count += not is_valid
        return is_valid


class FakeProxy(LoopbackServer):
    """Forwards and tunnels requests to `backend`, and requires `credentials`, given as `USER:PASSWORD`."""

    def __init__(self, backend, credentials):
        super().__init__()
        self.target = urlsplit(backend.url)
        self.tunnels = []
        self.authorization = f"Basic {base64.b64encode(credentials.encode()).decode()}"

    def __enter__(self):
        super().__enter__()
        self._server.RequestHandlerClass.do_CONNECT = lambda handler: self._open_tunnel(handler)
        return self

    def handle_request(self, request):
        if request.headers["Proxy-Authorization"] != self.authorization:
            return FakeResponse(407)
        upstream = HTTPConnection(self.target.netloc)
        upstream.request(request.method, request.path, request.body, dict(request.headers))
        response = upstream.getresponse()
        return FakeResponse(response.status, response.read())

    def _open_tunnel(self, handler):
        handler.close_connection = True
        if handler.headers["Proxy-Authorization"] != self.authorization:
            handler.send_error(407)
            return
        self.tunnels.append(handler.path)
        handler.send_response(200)
        handler.end_headers()
        upstream = socket.create_connection((self.target.hostname, self.target.port))
        with upstream, selectors.DefaultSelector() as selector, suppress(OSError):
            selector.register(upstream, selectors.EVENT_READ, handler.connection)
            selector.register(handler.connection, selectors.EVENT_READ, upstream)
            while data := (ready := selector.select()[0][0]).fileobj.recv(2**16):
                ready.data.sendall(data)
