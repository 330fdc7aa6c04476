"""A loopback DNS server that resolves no name."""

import socketserver
import threading

NO_DATA, SERVFAIL, NXDOMAIN = 0, 2, 3


class FakeDns:
    """A context manager that responds to every query with the DNS response code `code`."""

    def __init__(self, code):
        self.code = code
        self.query_count = 0

    def get_endpoint(self, host):
        """Return a gRPC target that resolves `host` through this server only."""
        return f"dns://127.0.0.1:{self._server.server_address[1]}/{host}:443"

    def __enter__(self):
        fake = self

        class Handler(socketserver.BaseRequestHandler):
            def handle(self):
                query, socket = self.request
                fake.query_count += 1
                question = query[12 : query.index(b"\0", 12) + 5]
                flags_and_counts = bytes([0x81, 0x80 | fake.code, 0, 1, 0, 0, 0, 0, 0, 0])
                socket.sendto(query[:2] + flags_and_counts + question, self.client_address)

        self._server = socketserver.UDPServer(("127.0.0.1", 0), Handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *error):
        self._server.shutdown()
        self._server.server_close()
