"""Send events to an HTTP backend that responds after 50 ms, and compare with openlineage-python's HTTP transports.

The events are those of the fixture project, repeated with new run ids. The outbox and receipts are enabled. Each sender
runs in a separate process and is timed from its first event until it has closed, which excludes imports and building
events. The openlineage-python version is the one installed with this package.
"""

import argparse
import asyncio
import json
import multiprocessing
import random
import sys
import tempfile
import time
import uuid
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from pathlib import Path

import orjson

from bq_lineage import LineageEmitter, LineagePayloadBuilder, read_dataform

LATENCY_SECONDS = 0.05
FIXTURES = Path(__file__).parents[1] / "fixtures"


def make_events(count, seed):
    builder = LineagePayloadBuilder()
    rng = random.Random(seed)
    runs = read_dataform(FIXTURES / "graph.json", results=FIXTURES / "run.log", project="acme-billing")
    fixture_events = [event for run in runs for event in builder.build(run)]
    events = []
    while len(events) < count:
        text = json.dumps(fixture_events)
        for run_id in sorted({event["run"]["runId"] for event in fixture_events}):
            text = text.replace(run_id, str(uuid.UUID(int=rng.getrandbits(128), version=4)))
        events += json.loads(text)
    return events[:count]


class MinimalBackend:
    """A minimal HTTP server, so that its CPU use does not dominate the measurement."""

    def __init__(self):
        self.received_event_keys = []

    async def handle_connection(self, reader, writer):
        try:
            while True:
                headers = (await reader.readuntil(b"\r\n\r\n")).lower()
                body = orjson.loads(await reader.readexactly(int(headers.partition(b"content-length:")[2].split()[0])))
                await asyncio.sleep(LATENCY_SECONDS)
                events = body if isinstance(body, list) else [body]
                self.received_event_keys += [(event["run"]["runId"], event["eventType"]) for event in events]
                writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n")
        except (asyncio.IncompleteReadError, ConnectionError):
            writer.close()


def time_bq_lineage(url, events, batch_size):
    with tempfile.TemporaryDirectory() as state, LineageEmitter(url, state=state, batch_size=batch_size) as emitter:
        start_times = time.perf_counter(), time.process_time()
        emitter.emit(events)
        emitter.close()
        return time.perf_counter() - start_times[0], time.process_time() - start_times[1]


def time_openlineage_transport(url, events, transport_type):
    from openlineage.client.transport import get_default_factory

    from bq_lineage.delivery.destinations.openlineage.event_classes import convert_to_event_class

    transport = get_default_factory().create({"type": transport_type, "url": url})
    typed_events = [*map(convert_to_event_class, events)]
    start_times = time.perf_counter(), time.process_time()
    for event in typed_events:
        transport.emit(event)
    transport.close()
    return time.perf_counter() - start_times[0], time.process_time() - start_times[1]


async def measure_sender(sender, events, option):
    """Return events per second and CPU milliseconds per event. Exits unless each event arrives exactly once."""
    backend = MinimalBackend()
    async with await asyncio.start_server(backend.handle_connection, "127.0.0.1", 0, backlog=1024) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, cpu_seconds = await asyncio.wrap_future(executor.submit(sender, url, events, option))
    if sorted(backend.received_event_keys) != sorted((event["run"]["runId"], event["eventType"]) for event in events):
        raise SystemExit(
            f"{sender.__name__} ({option}) delivered {len(backend.received_event_keys)} of {len(events)} events."
        )
    return len(events) / seconds, cpu_seconds / len(events) * 1000


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(2**32))
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    events = make_events(2000 if args.quick else 10_000, args.seed)
    peer = f"openlineage-python {version('openlineage-python')}"
    senders = [
        ("bq-lineage", time_bq_lineage, events, None),
        ("bq-lineage `--batch 100`", time_bq_lineage, events, 100),
        (f"{peer} `async_http`", time_openlineage_transport, events, "async_http"),
        # The `http` transport is sequential, so it sends fewer events.
        (f"{peer} `http`", time_openlineage_transport, events[: len(events) // 50], "http"),
    ]
    average_kilobytes = len(orjson.dumps(events)) / len(events) / 1000
    print(
        f"Seed {args.seed}; events of {average_kilobytes:.1f} KB on average; "
        f"{LATENCY_SECONDS * 1000:.0f} ms per response.\n"
    )
    print("| Sender | Events | Events/s | CPU ms per event |\n|---|---|---|---|")
    rates = {}
    for name, sender, sender_events, option in senders:
        rates[option], cpu_ms = asyncio.run(measure_sender(sender, sender_events, option))
        print(f"| {name} | {len(sender_events):,} | {rates[option]:,.0f} | {cpu_ms:.2f} |", flush=True)
    sync_speedup = rates[None] / rates["http"]
    async_speedup = rates[None] / rates["async_http"]
    print(
        f"\nWithout batches: {sync_speedup:.0f} times `http` (goal 10) "
        f"and {async_speedup:.1f} times `async_http` (goal 1)."
    )
    sys.exit(sync_speedup < 10 or async_speedup < 1)


if __name__ == "__main__":
    main()
