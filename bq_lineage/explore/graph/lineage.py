"""Combine the current run of each job into one graph."""

from __future__ import annotations

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import islice, takewhile

from bq_lineage.explore.graph.facets import get_list, get_object, get_strings, parse_identifier, parse_pass_throughs
from bq_lineage.explore.graph.jobs import JobSummary, summarize_job
from bq_lineage.explore.graph.nodes import LineageNode, Transformation
from bq_lineage.explore.graph.routine_names import find_defined_routines
from bq_lineage.explore.graph.routines import link_routines
from bq_lineage.explore.graph.runs import MergedRun, select_current_runs
from bq_lineage.explore.graph.stars import add_star_columns
from bq_lineage.model import Dataset, Event
from bq_lineage.names import BIGQUERY_NAMESPACE


class LineageGraph:
    """The union of the lineage of each job's latest successful run in `events`."""

    def __init__(self, events: Iterable[Event]) -> None:
        self.tables: dict[Dataset, LineageNode] = {}
        self.nodes: list[LineageNode] = []
        self.jobs: list[JobSummary] = []
        self.declarations: set[str] = set()
        self.disabled_actions: dict[str, tuple[str, ...]] = {}
        """The dependencies of each disabled Dataform action, by target."""
        current_runs = select_current_runs(events)
        enclosing_runs = {run.enclosing_run for run, _ in current_runs if run.outputs}
        for run, last_run in current_runs:
            self._add_run(run, summarize_job(run, last_run), has_output_parts=run in enclosing_runs)
        for name in self.declarations:
            self._get_or_add_table(Dataset(BIGQUERY_NAMESPACE, name)).is_declared = True
        link_routines(self.nodes)
        self._link_wildcard_tables()
        self.nodes.sort(key=lambda node: (node.name, node.is_job, node.dataset))
        self._assign_labels()
        add_star_columns(self.nodes)

    def _get_or_add_table(self, dataset: Dataset) -> LineageNode:
        if dataset not in self.tables:
            self.tables[dataset] = LineageNode(dataset)
            self.nodes.append(self.tables[dataset])
        return self.tables[dataset]

    def _add_run(self, run: MergedRun, job: JobSummary, *, has_output_parts: bool) -> None:
        """Add the nodes and transformations of `run`. `has_output_parts` means that other runs report its outputs."""
        facet = get_object(run.facets, "bq_lineage")
        self.jobs.append(job)
        self.declarations.update(get_strings(facet, "declarations"))
        for target, dependencies in get_object(facet, "disabled").items():
            self.disabled_actions[target] = get_strings(dependencies)
        for name, tags in get_object(facet, "declaredTags").items():
            self._get_or_add_table(Dataset(BIGQUERY_NAMESPACE, name)).declared_tags = get_list(tags)
        routines = self._add_routines(job) if run.enclosing_run is None else []
        inputs = {dataset: self._get_or_add_table(dataset) for dataset in run.inputs}
        for dataset, input_facets in run.inputs.items():
            inputs[dataset].input_facets.update(input_facets)
        is_schema_complete = facet.get("schemaComplete") is not False
        pass_throughs = tuple(entry for entry in parse_pass_throughs(facet) if entry.source.dataset in inputs)
        for dataset, output_facets in run.outputs.items():
            if partial_schema := get_object(facet, "partialSchema"):
                output_facets.setdefault("schema", partial_schema)
            transformation = Transformation(
                job,
                self._get_or_add_table(dataset),
                inputs,
                output_facets,
                is_schema_complete=is_schema_complete and not pass_throughs,
                pass_throughs=pass_throughs,
                is_pass_through_complete=facet.get("passThroughComplete") is True,
            )
            _link_nodes(transformation)
        # The reads that affect no output are the inputs of a node for the job itself.
        other_inputs = filter(None, map(parse_identifier, get_list(facet, "otherReads", "inputs")))
        job_inputs = {dataset: self._get_or_add_table(dataset) for dataset in other_inputs}
        if not run.outputs:
            job_inputs = inputs | job_inputs
        if job_inputs or (not (run.outputs or has_output_parts or routines) and (job.target or job.unresolved)):
            job_node = LineageNode(run.job, is_job=True)
            self.nodes.append(job_node)
            read_fields = get_list(facet, "reads") + get_list(facet, "otherReads", "fields")
            _link_nodes(Transformation(job, job_node, job_inputs, read_fields=read_fields))

    def _add_routines(self, job: JobSummary) -> list[LineageNode]:
        """Add and return a node for each function or procedure that `job` creates."""
        routine_names = find_defined_routines(job.sql, job.project) if job.sql and job.has_analyzed_sql else []
        routines = [self._get_or_add_table(Dataset(BIGQUERY_NAMESPACE, name)) for name in dict.fromkeys(routine_names)]
        for routine in routines:
            routine.is_routine = True
            _link_nodes(Transformation(job, routine, {}))
        return routines

    def _link_wildcard_tables(self) -> None:
        """Make each wildcard table, such as `events_*`, read the written tables that match it."""
        written_datasets = sorted(
            dataset for dataset, node in self.tables.items() if node.data_writers and not dataset.name.endswith("*")
        )
        for dataset, node in self.tables.items():
            if dataset.namespace == BIGQUERY_NAMESPACE and dataset.name.endswith("*"):
                shards = {shard: self.tables[shard] for shard in _find_by_prefix(written_datasets, dataset.name[:-1])}
                if shards:
                    job = JobSummary(namespace="", name="wildcard")
                    _link_nodes(Transformation(job, node, shards, is_wildcard=True))

    def _assign_labels(self) -> None:
        for node in self.nodes:
            if node.group_name == node.dataset.namespace:
                node.label = node.name
            else:
                node.label = f"{node.group_name.rpartition('.')[2]}.{node.short_name}"
        label_counts = Counter(label for label, _ in {(node.label, node.name) for node in self.nodes})
        for node in self.nodes:
            if label_counts[node.label] > 1:
                node.label = node.name


def _link_nodes(transformation: Transformation) -> None:
    """Register `transformation` as a writer of its output and a reader of its inputs."""
    transformation.output.writers.append(transformation)
    for node in transformation.inputs.values():
        node.readers.append(transformation)


def _find_by_prefix(sorted_datasets: list[Dataset], prefix: str) -> Iterator[Dataset]:
    """Yield the BigQuery tables in `sorted_datasets` whose names start with `prefix`."""
    start_index = bisect_left(sorted_datasets, Dataset(BIGQUERY_NAMESPACE, prefix))
    return takewhile(
        lambda dataset: dataset.namespace == BIGQUERY_NAMESPACE and dataset.name.startswith(prefix),
        islice(sorted_datasets, start_index, None),
    )
