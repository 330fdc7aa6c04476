"""The order in which Dataform runs actions. Sets of actions are bit masks, so that a query costs one operation."""

from collections.abc import Iterable, Mapping


class ActionOrder:
    """The transitive closure of `dependencies_by_target`."""

    def __init__(self, dependencies_by_target: Mapping[str, tuple[str, ...]]) -> None:
        self._targets = list(dependencies_by_target)
        self._bit_indexes = {target: index for index, target in enumerate(self._targets)}
        dependencies = {
            target: [name for name in dependency_names if name in dependencies_by_target]
            for target, dependency_names in dependencies_by_target.items()
        }
        dependents: dict[str, list[str]] = {target: [] for target in dependencies}
        for target, dependency_names in dependencies.items():
            for name in dependency_names:
                dependents[name].append(target)
        self.ancestor_masks = self._compute_closure(dependencies)
        """For each target, the targets that run before it."""
        self.descendant_masks = self._compute_closure(dependents)
        """For each target, the targets that run after it."""

    def _compute_closure(self, neighbors_by_target: Mapping[str, list[str]]) -> dict[str, int]:
        masks: dict[str, int] = {}
        for start in neighbors_by_target:
            stack = [(start, False)]
            while stack:
                target, is_expanded = stack.pop()
                if is_expanded:
                    for name in neighbors_by_target[target]:
                        masks[target] |= masks[name] | 1 << self._bit_indexes[name]
                elif target not in masks:
                    masks[target] = 0
                    stack += [(target, True), *((name, False) for name in neighbors_by_target[target])]
        return masks

    def build_mask(self, targets: Iterable[str]) -> int:
        return sum(1 << self._bit_indexes[target] for target in set(targets))

    def get_first_target(self, mask: int) -> str:
        return self._targets[(mask & -mask).bit_length() - 1]

    def are_ordered(self, first: str, second: str) -> bool:
        return bool((self.ancestor_masks[first] | self.descendant_masks[first]) >> self._bit_indexes[second] & 1)
