"""Derive job names and run ids that are the same on every machine and on every replay."""

import hashlib
import uuid
from collections.abc import Iterable, Sequence

from bq_lineage import names
from bq_lineage.model import Dataset, Invocation, Parent, Run, Task

DATAFORM_NAMESPACE = "dataform"
# Receipts are keyed by run id. Changing this namespace, or any seed below, would send every stored run again.
_UUID_NAMESPACE = uuid.uuid5(uuid.NAMESPACE_URL, "urn:bq-lineage:run").bytes


def _derive_run_id(*seed: str) -> str:
    # Equivalent to uuid.uuid5, but creating the UUID object takes four times as long as computing the hash.
    digest = hashlib.sha1(_UUID_NAMESPACE + "\n".join(seed).encode(errors="replace"), usedforsecurity=False).hexdigest()
    return (
        f"{digest[:8]}-{digest[8:12]}-5{digest[13:16]}-{'89ab'[int(digest[16], 16) & 3]}{digest[17:20]}-{digest[20:32]}"
    )


def _hash_datasets(datasets: Iterable[Dataset]) -> str:
    return hashlib.sha256("\n".join(map("/".join, datasets)).encode(errors="replace")).hexdigest()[:8]


def identify_invocation(invocation: Invocation) -> Parent:
    assert invocation.id is not None
    return Parent(_derive_run_id("invocation", invocation.id), DATAFORM_NAMESPACE, invocation.name)


def identify_task(task: Task) -> Parent:
    return Parent(_derive_run_id("task", task.namespace, task.name, task.id), task.namespace, task.name)


def identify_child_run(parent: Parent, output: Dataset) -> Parent:
    """Return the identity of the child run for `output`, one of several outputs of `parent`."""
    return Parent(
        _derive_run_id("child", parent.run_id, *output),
        parent.namespace,
        f"{parent.name}.{names.format_dataset(output)}",
    )


def identify_run(run: Run) -> Parent:
    """Return the id of `run`, and the namespace and name of its job."""
    if run.task:
        return identify_task(run.task)
    if run.invocation is None:
        return Parent(
            _derive_run_id("job", run.jobs[0].project, run.jobs[0].id), names.BIGQUERY_NAMESPACE, _build_job_name(run)
        )
    if run.action is None:
        return identify_invocation(run.invocation)
    target = run.action.target.name
    if run.job_ids:
        run_id = _derive_run_id("action", run.job_ids[-1])
    elif run.declared:
        run_id = _derive_run_id("declared", target, run.start_time.date().isoformat(), *run.statements)
    else:
        assert run.invocation.id is not None  # an action without a parent run is derived from its jobs
        run_id = _derive_run_id("target", run.invocation.id, target)
    return Parent(run_id, DATAFORM_NAMESPACE, target)


def get_job_type(run: Run) -> str:
    """Return the BigQuery statement type or job type of `run`, such as MERGE, SCRIPT or LOAD."""
    job = run.jobs[0]
    return job.statement_type or job.type


def _build_job_name(run: Run) -> str:
    """Return `OUTPUT.TYPE.HASH` for a BigQuery job, where the hash covers its inputs and any other outputs.

    The name uses only what every record format has. That excludes the files of a load, an extract or a temporary
    external table, and the operation type of a copy. An extract is therefore named after its source.
    """
    job = run.jobs[0]
    flows = run.planned_flows or run.flows
    if job.type == "EXTRACT":
        flows = run.flows or run.planned_flows
        sources = [source for flow in flows for source in flow.inputs if source.namespace == names.BIGQUERY_NAMESPACE]
        output = min(sources, default=None)
        other_datasets: Sequence[Dataset] = sorted(set(sources))[1:]
    elif len(flows) == 1:
        output = flows[0].output
        other_datasets = () if job.type == "LOAD" else flows[0].inputs
    else:
        outputs = sorted(flow.output for flow in flows if flow.output)
        output = outputs[0] if outputs else None
        other_datasets = (*outputs[1:], *sorted({source for flow in flows for source in flow.inputs}))
    if job.external_tables:
        files = {file for _, table_files in job.external_tables for file in table_files}
        other_datasets = [dataset for dataset in other_datasets if dataset not in files]
    prefix = names.format_dataset(output) if output else job.project
    job_type = get_job_type(run) if job.type == "QUERY" else job.type
    return f"{prefix}.{job_type.lower()}.{_hash_datasets(other_datasets)}"
