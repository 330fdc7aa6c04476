"""Send a Dataform run's events to a loopback Data Lineage server that responds in 50 ms, and compare with peers.

Rate limiting is disabled and the local outbox is enabled. bq_lineage's events contain schemas and column lineage, so
they are larger than Dataform CLI's; bq_lineage is timed with both kinds. Imports, reading and analysis are not timed.
Dataform CLI's emitter builds each event as it sends it, so its time includes that. CPU time is per sender process.
"""

import argparse
import gc
import json
import os
import random
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from pathlib import Path

from benchmarks import peers
from benchmarks.delivery_server import run_server
from benchmarks.queries import QueryGenerator
from bq_lineage.credentials import CallerIdentity
from bq_lineage.delivery.destinations.google import wire
from bq_lineage.delivery.destinations.google.channels import open_channel
from bq_lineage.delivery.destinations.google.connection import CALL_TIMEOUT_SECONDS
from bq_lineage.delivery.emitter import LineageEmitter
from bq_lineage.events.builder import LineagePayloadBuilder
from bq_lineage.model import Event
from bq_lineage.pipeline import read_dataform

MAX_IN_FLIGHT = 512

Timing = tuple[int, float, float]
"""The event count, wall seconds and CPU seconds."""


def _make_target(name: str) -> dict[str, str]:
    return dict(zip(("database", "schema", "name"), name.split("."), strict=True))


def generate_events(directory: Path, seed: int, action_count: int) -> list[Event]:
    """Return the events of a generated project's run, and write its execution graph to `directory`/graph.json."""
    rng = random.Random(seed)
    generator = QueryGenerator(rng)
    sources = generator.generate_source_tables(50)
    graph = []
    results = []
    for index in range(action_count):
        name = f"acme.marts.table_{index}"
        inputs = rng.sample(sources, rng.randint(1, 3))
        statement = f"create or replace table `{name}` as {generator.generate_query(name, inputs)[0]}"
        action = {"target": _make_target(name), "type": "table", "tableType": "table"}
        action["dependencyTargets"] = [_make_target(table.name) for table in inputs]
        graph.append(action | {"tasks": [{"type": "statement", "statement": statement}]})
        task = {"status": "SUCCESSFUL", "metadata": {"bigquery": {"jobId": f"dataform-{seed}-{index}"}}}
        results.append({"target": _make_target(name), "status": "SUCCESSFUL", "tasks": [task]})
    config = {"warehouse": "bigquery", "defaultDatabase": "acme", "defaultSchema": "marts", "defaultLocation": "US"}
    (directory / "graph.json").write_text(json.dumps({"projectConfig": config, "runConfig": {}, "actions": graph}))
    (directory / "results.json").write_text(json.dumps({"status": "SUCCESSFUL", "actions": results}))
    builder = LineagePayloadBuilder()
    runs = read_dataform(directory / "graph.json", results=directory / "results.json", project="acme")
    return [event for run in runs for event in builder.build(run)]


def _time_sender(count: int, send_events: Callable[[], None]) -> Timing:
    gc.freeze()  # a real run streams its events, so the garbage collector never scans this many
    wall_start = time.perf_counter()
    cpu_start = time.process_time()
    send_events()
    return count, time.perf_counter() - wall_start, time.process_time() - cpu_start


def time_bq_lineage(events: list[Event], port: int, state_directory: Path) -> Timing:
    emitter = LineageEmitter(
        "gcp", location="us", endpoints=[f"http://127.0.0.1:{port}"], state=state_directory, rate=0
    )

    def send_events() -> None:
        with emitter:
            for start in range(0, len(events), 2):
                emitter.emit(events[start : start + 2])

    return _time_sender(len(events), send_events)


def time_grpc_calls(events: list[Event], port: int) -> Timing:
    """Time the gRPC calls alone, which is the lower bound for any sender that uses grpcio."""
    channel = open_channel(f"http://127.0.0.1:{port}", CallerIdentity())
    method = channel.unary_unary("/Lineage/Process", _registered_method=True)
    semaphore = threading.Semaphore(MAX_IN_FLIGHT)
    requests = [wire.serialize_event(event) for event in events]

    def send_events() -> None:
        for request in requests:
            semaphore.acquire()
            method.future(request, timeout=CALL_TIMEOUT_SECONDS).add_done_callback(lambda _: semaphore.release())
        for _ in range(MAX_IN_FLIGHT):
            semaphore.acquire()

    with channel:
        return _time_sender(len(events), send_events)


def time_dataform_cli(directory: Path, port: int) -> Timing:
    modules = os.environ.get("DATAFORM_NODE_MODULES") or peers.install_node_packages("dataform", "@dataform/cli@3.5.0")
    script = Path(__file__).with_name("delivery_dataform.js")
    offline_environment = {
        "METADATA_SERVER_DETECTION": "none",
        "GOOGLE_APPLICATION_CREDENTIALS": str(directory / "none.json"),
    }
    command = ["node", script, modules, directory / "graph.json", str(port), directory / "dataform.json"]
    count, seconds, cpu_seconds = subprocess.check_output(command, env=os.environ | offline_environment).split()
    return int(count), float(seconds), float(cpu_seconds)


def time_gcplineage(events: list[Event], port: int) -> Timing:
    import grpc
    from google.cloud.datacatalog_lineage_v1 import LineageClient
    from google.cloud.datacatalog_lineage_v1.services.lineage.transports import LineageGrpcTransport
    from openlineage.client import event_v2
    from openlineage.client.transport.gcplineage import GCPLineageConfig, GCPLineageTransport

    transport = GCPLineageTransport(GCPLineageConfig(project_id="acme", location="us"))
    transport.client = LineageClient(transport=LineageGrpcTransport(channel=grpc.insecure_channel(f"127.0.0.1:{port}")))
    typed_events = [
        event_v2.RunEvent(
            eventType=event_v2.RunState(event["eventType"]),
            eventTime=event["eventTime"],
            run=event_v2.Run(**event["run"]),
            job=event_v2.Job(**event["job"]),
            inputs=[event_v2.InputDataset(**dataset) for dataset in event.get("inputs", ())],
            outputs=[event_v2.OutputDataset(**dataset) for dataset in event.get("outputs", ())],
        )
        for event in events
    ]
    return _time_sender(len(events), lambda: [transport.emit(event) for event in typed_events])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--quick", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory, run_server() as (port, pop_counts):
        directory = Path(temporary_directory)
        events = generate_events(directory, args.seed, 1500 if args.quick else 5000)
        print(f"Seed {args.seed}.\n\n| Sender | Events | KB each | Events/s | CPU µs each |\n|---|--:|--:|--:|--:|")

        def print_row(sender: str, timing: Timing) -> tuple[float, float]:
            """Print the table row of `sender`, and return its events per second and per CPU second."""
            count, seconds, cpu_seconds = timing
            call_count, byte_count = pop_counts()
            if call_count < count:  # there may be more calls, because Dataform CLI retries after a short deadline
                sys.exit(f"{sender}: the server received {call_count} calls for {count} events")
            events_per_second = count / seconds
            print(
                f"| {sender} | {count:,} | {byte_count / call_count / 1e3:.1f} "
                f"| {events_per_second:,.0f} | {cpu_seconds / count * 1e6:.0f} |"
            )
            return events_per_second, count / cpu_seconds

        own_event_rates = print_row("bq_lineage, its own events", time_bq_lineage(events, port, directory / "full"))
        dataform_rates = print_row("Dataform CLI, its own events", time_dataform_cli(directory, port))
        dataform_events = json.loads((directory / "dataform.json").read_text())
        same_event_rates = print_row(
            "bq_lineage, Dataform CLI's events", time_bq_lineage(dataform_events, port, directory / "same")
        )
        print_row("grpcio alone, our events serialized in advance", time_grpc_calls(events, port))
        gcplineage_rates = print_row(
            "openlineage-python `gcplineage`, our events", time_gcplineage(events[: 40 if args.quick else 200], port)
        )
    print("\n| bq_lineage against | Goal | By events per second | By events per CPU second |\n|---|--:|--:|--:|")
    for peer, goal, rates, peer_rates in (
        ("Dataform CLI, each with its own events", 2, own_event_rates, dataform_rates),
        ("Dataform CLI, with the same events", 2, same_event_rates, dataform_rates),
        ("`gcplineage`", 100, own_event_rates, gcplineage_rates),
    ):
        print(f"| {peer} | {goal}x | {rates[0] / peer_rates[0]:.1f}x | {rates[1] / peer_rates[1]:.1f}x |")


if __name__ == "__main__":
    main()
