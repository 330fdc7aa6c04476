"""The loopback HTTP server that the fake services subclass."""

import json
import sys
import threading
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, unquote, urlsplit


@dataclass
class FakeRequest:
    method: str
    path: str
    query: dict
    headers: object
    body: bytes

    def parse_json(self):
        return json.loads(self.body)


@dataclass
class FakeResponse:
    """`body` is bytes, or a value to encode as JSON."""

    status: int = 200
    body: object = b""
    headers: dict = field(default_factory=dict)


class _ThreadingServer(ThreadingHTTPServer):
    request_queue_size = 512

    def handle_error(self, request, client_address):
        """Ignore connection errors, because tests kill clients deliberately."""
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class LoopbackServer:
    """A context manager that serves HTTP at `url` and records each request in `requests`."""

    def __init__(self):
        self.requests = []
        self.lock = threading.RLock()

    def handle_request(self, request):
        """Return a `FakeResponse`, or None to drop the connection."""
        raise NotImplementedError

    def __enter__(self):
        fake_server = self

        class RequestHandler(BaseHTTPRequestHandler):
            protocol_version = "HTTP/1.1"
            disable_nagle_algorithm = True

            def dispatch_request(self):
                url = urlsplit(self.path)
                body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
                request = FakeRequest(self.command, unquote(url.path), dict(parse_qsl(url.query)), self.headers, body)
                fake_server.requests.append(request)
                response = fake_server.handle_request(request)
                if response is None:
                    self.close_connection = True
                    return
                response_body = (
                    response.body if isinstance(response.body, bytes) else json.dumps(response.body).encode()
                )
                self.send_response(response.status)
                for name, value in {"Content-Type": "application/json", **response.headers}.items():
                    self.send_header(name, value)
                self.send_header("Content-Length", str(len(response_body)))
                self.end_headers()
                self.wfile.write(response_body)

            do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = dispatch_request

            def log_message(self, *args):
                pass

        self._server = _ThreadingServer(("127.0.0.1", 0), RequestHandler)
        self.url = f"http://127.0.0.1:{self._server.server_port}"
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exc_info):
        self._server.shutdown()
        self._server.server_close()
