"""Run a datapipelab pipeline with that package's own node classes, and report the start and end of each node."""

import logging
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import PurePath
from typing import Any, Unpack

from bq_lineage.model import Flow, Task
from bq_lineage.runtime.options import IntegrationOptions
from bq_lineage.sources.datapipelab.config import PipelineNode, find_secret_values, parse_nodes, read_config
from bq_lineage.sources.datapipelab.flows import PipelineAnalyzer
from bq_lineage.sources.datapipelab.runs import (
    INTEGRATION,
    NAMESPACE,
    build_node_task,
    get_node_statements,
    get_pipeline_name,
)
from bq_lineage.storage import StrPath
from bq_lineage.tracking.interceptor import AttributePatch, ClientInterceptor, JobSubmission
from bq_lineage.tracking.recovery import suppress_and_log
from bq_lineage.tracking.registry import close_on_exit, generate_task_id, run_registry
from bq_lineage.tracking.tracked_run import TrackedRun

log = logging.getLogger("bq_lineage")


def run_pipeline(
    config: StrPath | list[dict[str, Any]],
    spark: Any = None,
    params: Mapping[str, str] | None = None,
    *,
    job: str | None = None,
    **options: Unpack[IntegrationOptions],
) -> dict[str, Any]:
    """Run a pipeline as `Engine(config, spark, params).running_travelers()` does, and return the results by node name.

    A node's exception is reported and re-raised; a lineage error is logged. `job` and `options` are as for `track`.
    """
    from datapipelab.pipeline_config import PipelineConfig
    from datapipelab.pipeline_handler import PipelineHandler

    params = dict(params or {})
    pipeline_run = TrackedRun()
    with suppress_and_log("This pipeline is not tracked"):
        task = Task(
            namespace=NAMESPACE,
            name=job or ("pipeline" if isinstance(config, list) else get_pipeline_name(config)),
            id=generate_task_id(),
            integration=INTEGRATION,
            type="PIPELINE",
            file=None if isinstance(config, list) else PurePath(config).name,
        )
        pipeline_run = run_registry.open_run(task, None, options)
        pipeline_run.secrets = find_secret_values(None, params)
    with close_on_exit(pipeline_run):
        pipeline = PipelineConfig(config if isinstance(config, list) else str(config), params)
        runner = _NodeRunner(pipeline_run)
        with suppress_and_log("This pipeline's nodes are not tracked"):
            pipeline_run.secrets = find_secret_values(pipeline.pipeline_settings, params)
            runner.load_nodes(config if isinstance(config, list) else read_config(config, params))
        pipeline.create_pipeline_nodes()
        handler = PipelineHandler(spark)
        results: dict[str, Any] = {}
        for name, node in pipeline.sources.items():
            results[name] = runner.run_node("source", name, partial(handler.create_source_node, name, node))
        for name, node in pipeline.processors.items():
            execute = partial(handler.create_processor_node, name, node, results)
            results[name] = runner.run_node("processor", name, execute)
        for name, node in pipeline.sinks.items():
            runner.run_node("sink", name, partial(handler.write_sink_node, node, results))
        return results


class _NodeRunner:
    """Runs each node of one pipeline as a child of `pipeline_run`."""

    def __init__(self, pipeline_run: TrackedRun) -> None:
        self._pipeline_task = pipeline_run.run.task if pipeline_run.run else None
        self._analyzer = PipelineAnalyzer(pipeline_run.run.project if pipeline_run.run else None)
        self._nodes: dict[tuple[str, str], PipelineNode] = {}

    def load_nodes(self, components: Any) -> None:
        """Parse the configuration's `components`. If this fails, the nodes run untracked."""
        if self._pipeline_task:
            self._nodes = {(node.role, node.name): node for node in parse_nodes(components, self._pipeline_task.name)}

    def run_node(self, role: str, name: str, execute: Callable[[], Any]) -> Any:
        """Call `execute` inside a run for the node with this `role` and `name`, and return its result."""
        node_run = TrackedRun()
        with suppress_and_log(f"Node {name} is not tracked"):
            if self._nodes:
                node_run = self._open_node_run(self._nodes[role, name])
        with close_on_exit(node_run), _intercept_new_clients(node_run):
            return execute()

    def _open_node_run(self, node: PipelineNode) -> TrackedRun:
        if not node.is_runnable:
            log.warning("datapipelab skips node %s because its type is unknown, so it is not reported.", node.name)
            self._analyzer.analyze_node(replace(node, kind=None))
        if not (node.is_runnable and self._pipeline_task):
            return TrackedRun()
        flows, unresolved = self._analyzer.analyze_node(node)
        if node.kind == "bigquery_api":  # its job is reported as a separate run, with the SQL that actually ran
            flows, unresolved = (), ()
        # Only inputs are reported until the node completes, because no write is certain before then.
        inputs = tuple(sorted({dataset for flow in flows for dataset in flow.inputs}))
        node_run = run_registry.open_run(
            build_node_task(self._pipeline_task, node),
            None,
            {},
            project=self._analyzer.get_node_project(node),
            statements=get_node_statements(node),
            flows=(Flow(None, inputs),) if inputs else (),
            unresolved=unresolved,
        )
        node_run.flows_on_success = tuple(flow for flow in flows if flow.output or flow.inputs)
        return node_run


@contextmanager
def _intercept_new_clients(node_run: TrackedRun) -> Iterator[None]:
    """Track the BigQuery clients that are created during `node_run`. datapipelab has no way to pass a client in."""
    from google.cloud import bigquery

    interceptors: list[ClientInterceptor] = []
    is_active = True

    def report_submission(submission: JobSubmission) -> None:
        # A custom node may call track() on its client itself.
        if node_run.reporter and not run_registry.is_client_tracked(submission.client):
            node_run.reporter.enqueue_submission(submission, node_run.reference)

    def wrap_constructor(initialize: Callable[..., None]) -> Callable[..., None]:
        def initialize_and_intercept(client: Any, *args: Any, **kwargs: Any) -> None:
            initialize(client, *args, **kwargs)
            if is_active and run_registry.get_current_run() is node_run:
                with suppress_and_log("A node's BigQuery client cannot be tracked"):
                    interceptors.append(ClientInterceptor(client, report_submission))

        return initialize_and_intercept

    patch = AttributePatch(bigquery.Client, "__init__", wrap_constructor)
    try:
        yield
    finally:
        is_active = False
        patch.undo()
        for interceptor in interceptors:
            interceptor.uninstall()
