"""Convert event dicts to openlineage-python's classes, which its transports and transformers require.

Nothing is validated or dropped: a member that a class does not define is stored on a generated subclass.
"""

import functools
from typing import Any

import attrs
from openlineage.client import event_v2, facet_v2

from bq_lineage.model import Event

_FACET_GROUP_KEYS = ("facets", "inputFacets", "outputFacets")
_ENTITY_CLASSES = {"run": event_v2.Run, "job": event_v2.Job, "dataset": event_v2.StaticDataset}
_DATASET_LIST_CLASSES = {"inputs": event_v2.InputDataset, "outputs": event_v2.OutputDataset}
_FACET_CLASSES = {
    name: value
    for module in vars(facet_v2).values()
    for name, value in getattr(module, "__dict__", {}).items()
    if isinstance(value, type) and name.endswith("Facet") and attrs.has(value)
}


class _AttributeDict(dict[str, Any]):
    """A JSON object in a facet. Its members can be read and set as attributes, like those of the class it replaces."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.get(name)

    def __setattr__(self, name: str, value: Any) -> None:
        self[name] = value


def convert_to_event_class(event: Event) -> Any:
    """Return `event` as a `RunEvent`, `JobEvent` or `DatasetEvent`.

    Raises AttributeError, TypeError or ValueError if `event` is malformed.
    """
    members = dict(event)
    for name, entity_class in _ENTITY_CLASSES.items():
        if name in event:
            members[name] = _convert_entity(entity_class, event[name])
    for name, dataset_class in _DATASET_LIST_CLASSES.items():
        if event.get(name):
            members[name] = [_convert_entity(dataset_class, dataset) for dataset in event[name]]
    if event.get("eventType"):
        members["eventType"] = event_v2.RunState(event["eventType"])
    if "run" in event:
        return _create_instance(event_v2.RunEvent, members)
    return _create_instance(event_v2.JobEvent if "job" in event else event_v2.DatasetEvent, members)


def _convert_entity(entity_class: type, members: dict[str, Any]) -> Any:
    """Convert a run, job or dataset, including its facets."""
    facet_groups = {
        group_key: {name: _convert_facet(facet) for name, facet in members[group_key].items()}
        for group_key in _FACET_GROUP_KEYS
        if members.get(group_key)
    }
    return _create_instance(entity_class, members | facet_groups)


def _convert_facet(facet: Any) -> Any:
    members = _convert_nested_dicts(facet)
    if not isinstance(facet, dict):
        return members
    facet_class = _FACET_CLASSES.get(str(facet.get("_schemaURL")).rpartition("/")[2])
    if facet_class and all(name.isidentifier() for name in members):
        return _create_instance(facet_class, members)
    return members


def _convert_nested_dicts(value: Any) -> Any:
    if isinstance(value, dict):
        return _AttributeDict((name, _convert_nested_dicts(member)) for name, member in value.items())
    return [_convert_nested_dicts(item) for item in value] if isinstance(value, list) else value


def _create_instance(attrs_class: type, members: dict[str, Any]) -> Any:
    """Create an instance of `attrs_class` from `members`, without running its validators."""
    if extra_names := members.keys() - attrs.fields_dict(attrs_class).keys():
        attrs_class = _create_subclass(attrs_class, tuple(sorted(extra_names)))
    instance: Any = object.__new__(attrs_class)
    for name in attrs.fields_dict(attrs_class):
        object.__setattr__(instance, name, members.get(name))
    return instance


@functools.lru_cache(maxsize=256)
def _create_subclass(base_class: type, extra_names: tuple[str, ...]) -> type:
    fields = {name: attrs.field(default=None, init=False) for name in extra_names}
    return attrs.make_class(base_class.__name__, fields, bases=(base_class,), init=False, repr=False, eq=False)
