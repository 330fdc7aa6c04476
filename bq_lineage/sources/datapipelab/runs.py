"""Build declared runs from a datapipelab configuration: a parent run for the pipeline, and one run per node."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from pathlib import PurePath

from bq_lineage.model import Dataset, Run, Schema, Task
from bq_lineage.sources.datapipelab.config import PipelineNode, parse_nodes, read_config
from bq_lineage.sources.datapipelab.flows import PipelineAnalyzer
from bq_lineage.sources.files import StrPath, get_display_name, get_modified_time, is_stream
from bq_lineage.tally import Tally

NAMESPACE = "datapipelab"
INTEGRATION = "DATAPIPELAB"


def get_pipeline_name(config: StrPath) -> str:
    """Return the job name of the pipeline in the file `config`."""
    return "pipeline" if is_stream(config) else PurePath(config).name.removesuffix(".gz").rsplit(".", 1)[0]


def build_node_task(pipeline: Task, node: PipelineNode) -> Task:
    """Return the task for `node` within the run `pipeline`."""
    return Task(
        namespace=pipeline.namespace,
        name=f"{pipeline.name}.{node.name}",
        id=f"{pipeline.id}/{node.role}/{node.name}",
        integration=INTEGRATION,
        type=node.role.upper(),
        dialect="spark" if node.kind == "spark_sql" else "bigquery",
        file=pipeline.file,
    )


def get_node_statements(node: PipelineNode) -> tuple[str, ...]:
    """Return the SQL statements that `node` runs."""
    runs_sql = node.kind in ("spark_sql", "bigquery_api", "bigquery_spark")
    return (node.options.query,) if runs_sql and node.options.query else ()


def _hash_pipeline(name: str, project: str | None, nodes: Sequence[PipelineNode]) -> str:
    """Return the digest from which declared run ids are derived.

    Only values are hashed, so renaming a class or field does not change run ids. Changing this list does.
    """
    node_values = [
        [
            node.name,
            node.role,
            node.kind,
            node.is_runnable,
            node.options.parents,
            node.options.query,
            node.options.format,
            node.options.database,
            node.options.table,
            node.options.path,
            node.options.mode,
            node.options.overwrite,
            node.options.project_name,
            node.options.parent_project,
            node.options.return_as_spark_df,
        ]
        for node in nodes
    ]
    return hashlib.sha256(json.dumps([name, project, node_values]).encode()).hexdigest()


def read_pipeline_runs(
    config: StrPath,
    *,
    params: Mapping[str, str],
    project: str | None,
    location: str | None,
    event_time: datetime | None,
    tally: Tally,
    schemas: Mapping[Dataset, Schema] | None = None,
) -> list[Run]:
    """Return the run of the pipeline in `config`, then its nodes' runs in execution order. Nothing is executed."""
    config_name = get_display_name(config)
    nodes = parse_nodes(read_config(config, params), config_name)
    timestamp = event_time or get_modified_time(config)
    name = get_pipeline_name(config)
    digest = _hash_pipeline(name, project, nodes)
    pipeline = Task(
        namespace=NAMESPACE,
        name=name,
        id=f"declared/{digest}/{timestamp.astimezone(UTC).date()}",
        integration=INTEGRATION,
        type="PIPELINE",
        file=None if is_stream(config) else PurePath(config).name,
    )

    analyzer = PipelineAnalyzer(project, schemas)
    pipeline_project = project or next(filter(None, map(analyzer.get_node_project, nodes)), None)
    pipeline_run = Run(
        status="COMPLETE",
        start_time=timestamp,
        end_time=timestamp,
        project=pipeline_project,
        location=location,
        task=pipeline,
        declared=True,
    )
    runs = [pipeline_run]
    for node in nodes:
        flows, unresolved = analyzer.analyze_node(node)
        if node.kind is None:
            tally.record_skipped("unknown node type")
            tally.warn_once(
                f"{config_name}: node {node.name} has a type that datapipelab does not support, so it is skipped."
            )
            continue
        runs.append(
            replace(
                pipeline_run,
                task=build_node_task(pipeline, node),
                parent=pipeline,
                project=analyzer.get_node_project(node) or pipeline_project,
                statements=get_node_statements(node),
                flows=flows,
                unresolved=unresolved,
            )
        )
    return runs
