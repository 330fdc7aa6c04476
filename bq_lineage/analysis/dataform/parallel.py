"""Analyze the actions of a large graph in worker processes.

sqlglot holds the GIL, and its trees take longer to pickle than to parse, so workers receive SQL and schemas. A worker
receives only the schemas of an action's declared dependencies. The `graph` module then reanalyzes any action that
looked up other entries, so the result is the same with and without workers.
"""

import gc
import multiprocessing
import os
import signal
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import FIRST_COMPLETED, BrokenExecutor, Future, ProcessPoolExecutor, wait
from contextlib import suppress
from graphlib import TopologicalSorter
from typing import Any

from bq_lineage.analysis.catalog import CatalogEntries
from bq_lineage.analysis.dataform.action import ActionInput, AnalyzedAction, analyze_action
from bq_lineage.model import Dataset

_MIN_SQL_CHARACTERS_PER_WORKER = 600_000  # Analyzing this much SQL takes about twice as long as starting a process.
_MAX_BATCH_SIZE = 24
_MAX_PENDING_BATCHES_PER_WORKER = 3


def analyze_in_parallel(
    inputs: Mapping[Dataset, ActionInput], initial_entries: CatalogEntries, max_worker_count: int
) -> dict[Dataset, AnalyzedAction]:
    """Analyze `inputs`, which are in dependency order, with up to `max_worker_count` extra processes.

    The results are incomplete if the graph is small, or if a worker cannot start or dies. The caller analyzes the rest.
    """
    results: dict[Dataset, AnalyzedAction] = {}
    character_count = sum(map(_count_sql_characters, inputs.values()))
    worker_count = min(max_worker_count, character_count // _MIN_SQL_CHARACTERS_PER_WORKER)
    if worker_count:
        context = multiprocessing.get_context("spawn")  # Forking would break gRPC in this process.
        with (
            suppress(BrokenExecutor, OSError),
            ProcessPoolExecutor(worker_count, context, _initialize_worker, gc.get_threshold()) as pool,
        ):
            _schedule_actions(inputs, initial_entries, pool, worker_count, results)
    return results


def _initialize_worker(*gc_thresholds: int) -> None:
    """Apply the parent's `gc_thresholds`, ignore Ctrl-C, and exit when the parent exits or is killed."""
    gc.set_threshold(*gc_thresholds)
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def exit_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _count_sql_characters(action_input: ActionInput) -> int:
    action = action_input.action
    queries = (action.full_query, action.incremental_query)
    return sum(len(query.query) for query in queries if query) + sum(map(len, action.statements))


def _schedule_actions(
    inputs: Mapping[Dataset, ActionInput],
    initial_entries: CatalogEntries,
    pool: ProcessPoolExecutor,
    worker_count: int,
    results: dict[Dataset, AnalyzedAction],
) -> None:
    """Analyze each action after its dependencies, in `pool` or in this process, and add it to `results`."""
    sorter: TopologicalSorter[Dataset] = TopologicalSorter()
    earlier_targets: set[Dataset] = set()
    for target, action_input in inputs.items():
        sorter.add(target, *earlier_targets.intersection(action_input.action.dependencies))
        earlier_targets.add(target)
    sorter.prepare()

    def build_task(target: Dataset) -> tuple[ActionInput, CatalogEntries]:
        entries: CatalogEntries = {}
        for table in (target, *inputs[target].action.dependencies):
            entries |= results[table].updates if table in results else {table: initial_entries.get(table)}
        return inputs[target], entries

    ready_targets: deque[Dataset] = deque()
    pending: set[Future[dict[Dataset, Any]]] = set()
    while sorter.is_active():
        ready_targets.extend(sorter.get_ready())
        while len(ready_targets) > 1 and len(pending) < _MAX_PENDING_BATCHES_PER_WORKER * worker_count:
            batch_size = min(_MAX_BATCH_SIZE, len(ready_targets) // 2)
            pending.add(pool.submit(_analyze_batch, [build_task(ready_targets.popleft()) for _ in range(batch_size)]))
        new_results = {}
        if ready_targets:
            target = ready_targets.popleft()
            new_results[target] = analyze_action(*build_task(target))
        done, pending = wait(pending, 0 if new_results else None, FIRST_COMPLETED)
        for future in done:
            new_results |= {
                target: AnalyzedAction(inputs[target], *fields) for target, fields in future.result().items()
            }
        results |= new_results
        sorter.done(*new_results)


def _analyze_batch(tasks: list[tuple[ActionInput, CatalogEntries]]) -> dict[Dataset, Any]:
    """Return the `AnalyzedAction` fields of each task, without `input`, which the parent process already has."""
    return {action_input.action.target: analyze_action(action_input, entries)[1:] for action_input, entries in tasks}
