"""A Data Lineage server, in a separate process, that only counts calls and responds after 50 ms.

It shares the senders' cores, so it implements only the minimum of HTTP/2 that gRPC needs. A full gRPC server uses as
much CPU per call as the senders do, and would dominate the measurement.
"""

import asyncio
import subprocess
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LATENCY_SECONDS = 0.05

_DATA, _HEADERS, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 4, 6, 8
_END_STREAM = _ACK = 1
_END_HEADERS = 4
_INITIAL_WINDOW_SIZE = 4
_PREFACE_BYTES = 24
_FRAME_HEADER_BYTES = 9
_MESSAGE_HEADER_BYTES = 5
_WINDOW_BYTES = 2**30
# In HPACK: `:status: 200` and `content-type` from the static table, and `grpc-status` as a literal.
_RESPONSE_HEADERS = b"\x88\x0f\x10\x10application/grpc"
_TRAILERS = b"\x00\x0bgrpc-status\x010"


@contextmanager
def run_server() -> Iterator[tuple[int, Callable[[], tuple[int, int]]]]:
    """Start the server. Yield its port, and a function that returns and resets the call and byte counts."""
    with subprocess.Popen(
        [sys.executable, "-m", __spec__.name], stdin=subprocess.PIPE, stdout=subprocess.PIPE
    ) as server:

        def pop_counts() -> tuple[int, int]:
            server.stdin.write(b"\n")
            server.stdin.flush()
            call_count, byte_count = server.stdout.readline().split()
            return int(call_count), int(byte_count)

        yield int(server.stdout.readline()), pop_counts


def _encode_frame(frame_type: int, flags: int, stream_id: bytes = bytes(4), body: bytes = b"") -> bytes:
    return len(body).to_bytes(3) + bytes([frame_type, flags]) + stream_id + body


class _Connection(asyncio.Protocol):
    def __init__(self, counts: Counter) -> None:
        self.counts = counts
        self.buffer = b""
        self.bytes_to_skip = _PREFACE_BYTES

    def connection_made(self, transport: asyncio.Transport) -> None:
        self.write = transport.write
        self.write(_encode_frame(_SETTINGS, 0, body=_INITIAL_WINDOW_SIZE.to_bytes(2) + _WINDOW_BYTES.to_bytes(4)))
        self.write(_encode_frame(_WINDOW_UPDATE, 0, body=_WINDOW_BYTES.to_bytes(4)))

    def data_received(self, data: bytes) -> None:
        data = self.buffer + data
        offset = self.bytes_to_skip
        replies = []
        received_bytes = 0
        while (end := offset + _FRAME_HEADER_BYTES + int.from_bytes(data[offset : offset + 3])) <= len(data):
            frame_type = data[offset + 3]
            flags = data[offset + 4]
            body_start = offset + _FRAME_HEADER_BYTES
            stream_id = data[offset + 5 : body_start]
            if frame_type == _DATA:
                received_bytes += end - body_start
                if flags & _END_STREAM:
                    replies.append(
                        _encode_frame(_HEADERS, _END_HEADERS, stream_id, _RESPONSE_HEADERS)
                        + _encode_frame(_DATA, 0, stream_id, bytes(_MESSAGE_HEADER_BYTES))
                        + _encode_frame(_HEADERS, _END_HEADERS | _END_STREAM, stream_id, _TRAILERS)
                    )
            elif frame_type in (_SETTINGS, _PING) and not flags & _ACK:
                self.write(_encode_frame(frame_type, _ACK, body=data[body_start:end] if frame_type == _PING else b""))
            offset = end
        self.buffer = data[offset:]
        self.bytes_to_skip = max(0, offset - len(data))
        self.counts["calls"] += len(replies)
        self.counts["bytes"] += received_bytes
        if received_bytes:
            replies.append(_encode_frame(_WINDOW_UPDATE, 0, body=received_bytes.to_bytes(4)))
        if replies:
            asyncio.get_running_loop().call_later(LATENCY_SECONDS, self.write, b"".join(replies))


async def _serve() -> None:
    counts = Counter()
    server = await asyncio.get_running_loop().create_server(lambda: _Connection(counts), "127.0.0.1", 0)
    print(server.sockets[0].getsockname()[1], flush=True)
    while await asyncio.to_thread(sys.stdin.readline):
        print(counts["calls"], counts["bytes"], flush=True)
        counts.clear()


if __name__ == "__main__":
    asyncio.run(_serve())
