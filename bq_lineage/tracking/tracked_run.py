"""The object that `track()` returns, and the datasets and facets that user code declares on it."""

import logging
import os
import re
import threading
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

import orjson

from bq_lineage import names
from bq_lineage.errors import InvalidArgumentError, LineageError
from bq_lineage.events.ids import identify_task
from bq_lineage.events.uuid7 import convert_to_uuid7
from bq_lineage.masking.events import mask_json
from bq_lineage.masking.exceptions import format_masked_exception
from bq_lineage.model import Dataset, Flow, Parent, Run, RunStatus, UnresolvedItem
from bq_lineage.names import strip_uri_credentials
from bq_lineage.tracking.recovery import suppress_and_log
from bq_lineage.tracking.uploads import UploadLog

if TYPE_CHECKING:
    from bq_lineage.tracking.reporter import Reporter

log = logging.getLogger("bq_lineage")

_FILE_PATH_PATTERN = re.compile(
    r"[/\\]|\.(?:avro|csv|gz|json|jsonl|ndjson|orc|parquet|tsv|txt|xlsx?|xml|zip)$", re.IGNORECASE
)
_TABLE_NAME_PATTERN = re.compile(r"(?:((?:[\w.-]+:)?[\w-]+)[.:])?(\w+)\.([^.:]+)")
_AMBIGUOUS_LINEAGE_MESSAGE = (
    "several inputs and several outputs were declared without specifying each output's inputs, so they are not linked. "
    "Use writes(OUTPUT, reads=[INPUT, ...])"
)


class TrackedRun:
    """One execution of tracked code. Its methods are thread-safe, and log invalid arguments instead of raising.

    An instance created without arguments belongs to no run and reports nothing.
    """

    def __init__(
        self,
        run: Run | None = None,
        reporter: "Reporter | None" = None,
        parent: "TrackedRun | None" = None,
        client: Any = None,
    ) -> None:
        self.run = run
        self.reporter = reporter
        self.parent = parent
        self.client = client
        self.secrets: Collection[str] = parent.secrets if parent else ()
        """The values to mask in the error message."""
        self.upload_log: UploadLog = parent.upload_log if parent else UploadLog()
        self.flows_on_success: tuple[Flow, ...] = ()
        """The flows that replace `run.flows` if the run completes."""
        self.reference: Parent | None = None
        """The identity of this run, for use as the parent of other runs."""
        if run and run.task:
            parent_reference = run.parent if isinstance(run.parent, Parent) else None
            root = parent_reference and (parent_reference.root or parent_reference)
            self.reference = identify_task(run.task)._replace(root=root)
            if reporter and reporter.settings.run_id_version == 7:
                self.reference = convert_to_uuid7(self.reference, run.start_time)
        self.thread_id = threading.get_ident()
        self.process_id = os.getpid()
        self._declared_lineage = _DeclaredLineage()
        self._facets: dict[str, Mapping[str, Any]] = {}

    @property
    def run_id(self) -> str | None:
        """The OpenLineage run id."""
        return self.reference and self.reference.run_id

    def reads(self, *datasets: Any) -> None:
        """Declare `datasets` as inputs that no BigQuery job shows: tables, URIs, paths or `Dataset` objects."""
        self._declared_lineage.add_inputs(self._parse_datasets(datasets, "reads"))

    def writes(self, *datasets: Any, reads: Any = None) -> None:
        """Declare `datasets` as outputs. Their inputs are `reads`, one dataset or a list, or else the run's inputs."""
        inputs = None if reads is None else frozenset(self._parse_datasets(reads, "writes"))
        for output in self._parse_datasets(datasets, "writes"):
            self._declared_lineage.add_output(output, inputs)
            if inputs is not None:
                self.upload_log.record_declared_outputs([output])

    def facet(self, name: str, value: Any = None, /, **fields: Any) -> None:
        """Add the run facet `name` to the final event, with credentials masked.

        The facet combines `value`, which is a dict or an openlineage-python facet, with `fields`.
        """
        with suppress_and_log(f"The facet {name} is omitted"):
            if name == "bq_lineage":
                raise InvalidArgumentError("name", name, "is reserved. Use another name")
            if value is not None and not isinstance(value, Mapping):
                from openlineage.client.serde import Serde

                value = Serde.to_dict(value)
            # Copy through JSON now, so that a later mutation or an unserializable value cannot break the event.
            json_options = orjson.OPT_NON_STR_KEYS | orjson.OPT_SERIALIZE_NUMPY
            self._facets[str(name)] = orjson.loads(orjson.dumps({**(value or {}), **fields}, str, json_options))

    def _parse_datasets(self, values: Any, method_name: str) -> list[Dataset]:
        """Return the valid datasets in `values`, and log each invalid one as an argument of `method_name`."""
        datasets = []
        default_project = getattr(self.client, "project", self.run.project if self.run else None)
        consequence = f"A dataset passed to {method_name}() is omitted"
        with suppress_and_log(consequence):  # iterating over `values` can raise too
            for value in _flatten_values(values):
                with suppress_and_log(consequence):
                    datasets.append(_parse_dataset(value, default_project))
        return datasets

    def report_end(self, status: RunStatus, error: BaseException | None = None) -> None:
        """Pass the finished run to the reporter, with `status` and the masked message of `error`."""
        if not (self.run and self.run.task and self.reporter):
            return
        verbatim = self.reporter.settings.sql == "verbatim"
        facets = self._facets.copy()
        if not verbatim:
            facets = {name: mask_json(facet) for name, facet in facets.items()}
        declared_flows, unresolved = self._declared_lineage.build_flows()
        for item in unresolved:
            log.warning("%s: %s.", self.run.task.name, item.message)
        flows = self.flows_on_success if status == "COMPLETE" and self.flows_on_success else self.run.flows
        self.upload_log.record_declared_outputs(flow.output for flow in declared_flows if flow.output and flow.inputs)
        if self.parent is None:  # An enclosing run can still declare the inputs.
            self.upload_log.log_undeclared_uploads(self.run.task.name)
        self.reporter.enqueue_end(
            replace(
                self.run,
                status=status,
                error=None if error is None else format_masked_exception(error, self.secrets, verbatim=verbatim),
                end_time=datetime.now(UTC),
                task=replace(self.run.task, facets=facets),
                flows=flows + declared_flows,
                unresolved=self.run.unresolved + unresolved,
            )
        )


class _DeclaredLineage:
    """Declared inputs and outputs. Each update is one dict operation, so threads and signal handlers need no lock."""

    def __init__(self) -> None:
        self._inputs: dict[Dataset, None] = {}
        self._outputs: dict[tuple[Dataset, frozenset[Dataset] | None], None] = {}

    def add_inputs(self, inputs: Iterable[Dataset]) -> None:
        """Add `inputs` of the run as a whole."""
        self._inputs.update(dict.fromkeys(inputs))

    def add_output(self, output: Dataset, inputs: frozenset[Dataset] | None) -> None:
        """Add `output` with explicit `inputs`, or with the run's inputs if `inputs` is None."""
        self._outputs[output, inputs] = None

    def build_flows(self) -> tuple[tuple[Flow, ...], tuple[UnresolvedItem, ...]]:
        """Link the run's inputs to each output that has no explicit inputs, unless there are several of both."""
        run_inputs = frozenset(self._inputs.copy())
        outputs = self._outputs.copy()
        is_ambiguous = len(run_inputs) > 1 and sum(explicit_inputs is None for _, explicit_inputs in outputs) > 1
        default_inputs = () if is_ambiguous else run_inputs
        inputs_by_output: dict[Dataset | None, set[Dataset]] = {}
        for output, explicit_inputs in outputs:
            inputs = default_inputs if explicit_inputs is None else explicit_inputs
            inputs_by_output.setdefault(output, set()).update(inputs)
        if unlinked_inputs := run_inputs.difference(*inputs_by_output.values()):
            inputs_by_output[None] = set(unlinked_inputs)
        flows = tuple(Flow(output, tuple(sorted(inputs)), "declared") for output, inputs in inputs_by_output.items())
        return flows, (UnresolvedItem(_AMBIGUOUS_LINEAGE_MESSAGE),) if is_ambiguous else ()


def _flatten_values(values: Any) -> Iterator[Any]:
    """Yield each dataset argument in `values`, which is a single one or a possibly nested collection."""
    if isinstance(values, Iterable) and not isinstance(values, str | bytes | Dataset):
        for value in values:
            yield from _flatten_values(value)
    else:
        yield values


def _parse_dataset(value: Any, default_project: str | None) -> Dataset:
    """Convert `value`: a table name, a URI, a path, a BigQuery table, or an object with `namespace` and `name`."""
    if hasattr(value, "table_id"):
        return names.make_table_dataset(value.project, value.dataset_id, value.table_id)
    if isinstance(getattr(value, "namespace", None), str) and isinstance(getattr(value, "name", None), str):
        return Dataset(strip_uri_credentials(value.namespace), strip_uri_credentials(value.name))
    if isinstance(value, str | os.PathLike):
        text = str(value).strip()
        if "://" in text:
            return names.make_file_dataset(strip_uri_credentials(text).removeprefix("jdbc:"))
        if isinstance(value, os.PathLike) or _FILE_PATH_PATTERN.search(text):
            return names.make_file_dataset(os.path.abspath(os.path.expanduser(text)))
        if (match := _TABLE_NAME_PATTERN.fullmatch(text.replace("`", ""))) and (project := match[1] or default_project):
            return names.make_table_dataset(project, match[2], match[3])
    raise LineageError("it must be PROJECT.DATASET.TABLE, a URI, a path, a table object or Dataset(namespace, name).")
