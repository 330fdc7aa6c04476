"""Match each outcome of a run to an action of the graph, and detect results that belong to another graph.

The CLI prints only `dataset.name`, which actions in different projects can share. Such actions are distinguished by
their type, by the SQL that is printed for a failure, by the actions that a failure blocks, and by dependency order.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.errors import LineageError
from bq_lineage.model import Action, DataformGraph, Dataset
from bq_lineage.sources.dataform.results import ActionOutcome
from bq_lineage.tally import Tally

ActionMatch = tuple[Action, ActionOutcome]
_Dependencies = Mapping[Dataset, Sequence[Dataset]]

_RECOMPILE_ADVICE = "Compile it from the commit that ran, with the run's --vars and suffixes."
_MAX_CHAIN_LENGTH = 20


class _MatchKey(NamedTuple):
    """The attributes of an outcome that restrict which actions it can belong to. None or empty means unknown."""

    name: str
    type: str | None
    table_type: str | None
    projects: frozenset[str]


def match_outcomes(
    outcomes: Sequence[ActionOutcome], graph: DataformGraph, source_name: str, tally: Tally
) -> list[ActionMatch]:
    """Return a match for each of `outcomes` that ran, in order. An ambiguous one is recorded in `tally` as invalid."""
    actions_by_name: dict[str, dict[str, Action]] = defaultdict(dict)  # by `dataset.name`, then by project
    for action in graph.actions:
        actions_by_name[names.get_short_name(action.target)][names.split_table_name(action.target)[0]] = action
    keys = {outcome: _build_match_key(outcome) for outcome in outcomes}
    candidates = {key: _find_candidates(key, actions_by_name.get(key.name, {})) for key in set(keys.values())}
    if unmatched := [outcome for outcome in outcomes if not candidates[keys[outcome]]]:
        raise LineageError(f"{source_name}: {_describe_mismatch(unmatched, len(outcomes), actions_by_name)}")
    name_counts = Counter(outcome.name for outcome in outcomes)
    for name, count in name_counts.items():
        if count > len(actions_by_name[name]):
            raise LineageError(
                f"{source_name}: lists {name} more often than one run can. Save each run to its own file."
            )

    failure_candidates = (candidates[keys[outcome]] for outcome in outcomes if outcome.state == "FAIL")
    failed_targets = [actions[0].target for actions in failure_candidates if len(actions) == 1]
    blocked_targets = _find_blocked_targets(failed_targets, graph, name_counts)
    for key, actions in candidates.items():
        runnable = [action for action in actions if not (action.disabled or action.target in blocked_targets)]
        candidates[key] = runnable or actions
    executed_by_name: dict[str, list[ActionOutcome]] = defaultdict(list)
    for outcome in outcomes:
        if outcome.has_run:
            executed_by_name[outcome.name].append(outcome)
    dependencies = {action.target: action.dependencies for action in graph.actions}
    matches: dict[ActionOutcome, ActionMatch] = {}
    for name, group in executed_by_name.items():
        group_matches = dict(_match_same_name_outcomes(group, keys, candidates, dependencies))
        matches |= group_matches
        if len(group_matches) < len(group):
            tally.record_invalid(
                source_name,
                f"{name} is in several projects, and the output does not show which of them ran, so it is omitted.",
            )
        elif any(outcome.job_ids != group_matches[outcome][1].job_ids for outcome in group):
            tally.warn_once(
                f"{source_name}: {name} is in several projects, and the output does not show which job built which."
            )
    return [matches[outcome] for outcome in outcomes if outcome in matches]


def _build_match_key(outcome: ActionOutcome) -> _MatchKey:
    projects = [outcome.project] if outcome.project else []
    # The SQL that the CLI generates contains the target's fully qualified name.
    if outcome.statements and not projects and outcome.type != "operation":
        projects = re.findall(rf"`([^`\s]+)\.{re.escape(outcome.name)}`", outcome.statements[0])
    return _MatchKey(outcome.name, outcome.type, outcome.table_type, frozenset(projects))


def _get_possible_table_types(action: Action) -> tuple[str, ...]:
    if action.kind != "table":
        return ("view",)
    if action.full_query is None:  # compiled at run time, or from an execution graph
        return ("table", "incremental")
    return ("incremental",) if action.incremental_query else ("table",)


def _find_candidates(key: _MatchKey, actions_by_project: Mapping[str, Action]) -> list[Action]:
    return [
        action
        for project in sorted(key.projects or actions_by_project)
        if (action := actions_by_project.get(project))
        and key.type in (None, action.type)
        and key.table_type in (None, *_get_possible_table_types(action))
    ]


def _find_reachable_targets(
    roots: Iterable[Dataset], get_neighbors: Callable[[Dataset], Iterable[Dataset]]
) -> set[Dataset]:
    visited: set[Dataset] = set()
    stack = list(roots)
    while stack:
        if (target := stack.pop()) not in visited:
            visited.add(target)
            stack += get_neighbors(target)
    return visited


def _find_blocked_targets(
    failed_targets: Iterable[Dataset], graph: DataformGraph, selected_names: Collection[str]
) -> set[Dataset]:
    """Return the targets downstream of `failed_targets`. A failure propagates only through `selected_names`."""
    dependents: dict[Dataset, list[Dataset]] = defaultdict(list)
    for action in graph.actions:
        for dependency in action.dependencies:
            dependents[dependency].append(action.target)
    return _find_reachable_targets(
        [dependent for target in failed_targets for dependent in dependents[target]],
        lambda target: dependents[target] if names.get_short_name(target) in selected_names else (),
    )


def _match_same_name_outcomes(
    outcomes: Sequence[ActionOutcome],
    keys: Mapping[ActionOutcome, _MatchKey],
    candidates: Mapping[_MatchKey, Sequence[Action]],
    dependencies: _Dependencies,
) -> Iterator[tuple[ActionOutcome, ActionMatch]]:
    """Match the `outcomes` of each key that has equally many unassigned candidates, then the remainder together."""
    unmatched_by_key: dict[_MatchKey, list[ActionOutcome]] = defaultdict(list)
    for outcome in outcomes:
        unmatched_by_key[keys[outcome]].append(outcome)
    assigned_targets: set[Dataset] = set()
    for key in sorted(unmatched_by_key, key=lambda key: len(candidates[key])):
        unassigned = [action for action in candidates[key] if action.target not in assigned_targets]
        if len(unassigned) == len(unmatched_by_key[key]):
            assigned_targets.update(action.target for action in unassigned)
            yield from _assign_outcomes(unmatched_by_key.pop(key), unassigned, dependencies)
    remaining_outcomes = [outcome for outcome in outcomes if keys[outcome] in unmatched_by_key]
    remaining_actions = {
        action.target: action
        for key in unmatched_by_key
        for action in candidates[key]
        if action.target not in assigned_targets
    }
    if len(remaining_outcomes) == len(remaining_actions):
        yield from _assign_outcomes(remaining_outcomes, list(remaining_actions.values()), dependencies)


def _assign_outcomes(
    outcomes: Sequence[ActionOutcome], actions: Sequence[Action], dependencies: _Dependencies
) -> Iterator[tuple[ActionOutcome, ActionMatch]]:
    """Pair `outcomes` with equally many `actions`: by dependency order, or without job ids if all states are equal."""
    if chain := _sort_dependency_chain(actions, dependencies):
        # Failures are on stderr, so their position in the log is unreliable. No later action in a chain runs after one.
        failures_last = sorted(outcomes, key=lambda outcome: outcome.state != "COMPLETE")
        for outcome, action in zip(failures_last, chain, strict=True):
            yield outcome, (action, outcome)
    elif len({outcome.state for outcome in outcomes}) == 1:
        for outcome, action in zip(outcomes, actions, strict=True):
            yield outcome, (action, replace(outcome, job_ids=(), error=None, statements=()))


def _sort_dependency_chain(actions: Sequence[Action], dependencies: _Dependencies) -> Sequence[Action]:
    """Return `actions` in execution order if each depends on the previous one, or else an empty sequence."""
    if len(actions) == 1:
        return actions
    if len(actions) > _MAX_CHAIN_LENGTH:
        return ()
    targets = {action.target for action in actions}
    actions_by_rank = {
        len(targets & _find_reachable_targets(action.dependencies, lambda target: dependencies.get(target, ()))): action
        for action in actions
    }
    return [actions_by_rank[rank] for rank in sorted(actions_by_rank)] if len(actions_by_rank) == len(actions) else ()


def _describe_mismatch(unmatched: Sequence[ActionOutcome], outcome_count: int, graph_names: Collection[str]) -> str:
    """Return an error message for the `unmatched` outcomes, with the missing compile option if one explains them."""
    printed_name = unmatched[0].name
    if printed_name in graph_names:
        return (
            f"{printed_name} ran in another project or as another kind of action than the graph has. "
            f"{_RECOMPILE_ADVICE}"
        )
    dataset, _, table = printed_name.partition(".")
    for graph_name in graph_names:
        graph_dataset, _, graph_table = graph_name.partition(".")
        if graph_table == table and dataset.startswith(f"{graph_dataset}_"):
            option = f"--schema-suffix {dataset.removeprefix(f'{graph_dataset}_')}"
        elif graph_dataset == dataset and table.endswith(f"_{graph_table}") and len(unmatched) == outcome_count:
            option = f"--table-prefix {table.removesuffix(f'_{graph_table}')}"
        else:
            continue
        return f"the run built {printed_name} where the graph has {graph_name}. Compile the graph with `{option}`."
    return (
        f"these results are from another graph: this one lacks {len(unmatched)} of their {outcome_count} actions, "
        f"such as {printed_name}. {_RECOMPILE_ADVICE}"
    )
