"""OpenLineage conventions that several layers share: schema URLs, facet headers and tags."""

from collections.abc import Iterable, Mapping
from typing import Any

from bq_lineage.model import Event, Tags
from bq_lineage.version import PRODUCER as PRODUCER

Facet = dict[str, Any]

EVENT_SCHEMA_URL = "https://openlineage.io/spec/2-0-2/OpenLineage.json#/$defs/RunEvent"
POLICY_TAG_KEY = "bigqueryPolicyTag"
"""The key of a column's BigQuery policy tag in a dataset's tags facet."""


def build_standard_facet_header(name: str, version: str) -> Facet:
    """Return `_producer` and `_schemaURL` for `version` of the OpenLineage facet schema `name`."""
    url = f"https://openlineage.io/spec/facets/{version}/{name}.json#/$defs/{name}"
    return {"_producer": PRODUCER, "_schemaURL": url}


def build_custom_facet_header(name: str) -> Facet:
    """Return `_producer` and `_schemaURL` for the facet schema `name` in `events/schemas/`."""
    return {"_producer": PRODUCER, "_schemaURL": f"urn:bq-lineage:facets:1-0-0:{name}#/$defs/{name}"}


def drop_none_values(**members: Any) -> Facet:
    """Return the `members` whose value is not None."""
    return {name: value for name, value in members.items() if value is not None}


def is_own_event(event: Event) -> bool:
    """Return whether any release of this package produced `event`."""
    return str(event.get("producer")).rpartition(":")[0] == PRODUCER.rpartition(":")[0]


def replace_facet(event: Event, owner: str, name: str, facet: Facet) -> Event:
    """Return a copy of `event` in which `owner`, which is `run` or `job`, has `facet` under `name`."""
    facets = event[owner].get("facets") or {}
    return {**event, owner: {**event[owner], "facets": {**facets, name: facet}}}


def get_event_shard_key(event: Event) -> str:
    """Return the key that assigns the stored `event` to a shard: its run id or, for a JobEvent, its job name."""
    key: str = event["run"]["runId"] if "run" in event else event["job"]["name"]
    return key


def parse_tags(labels: Iterable[str]) -> Tags:
    """Convert Dataform or Airflow tags to pairs. `key:value` is split, and any other tag has the value `true`.

    >>> parse_tags(["team:finance", "nightly"])
    (('team', 'finance'), ('nightly', 'true'))
    """
    partitions = (label.partition(":") for label in labels)
    return tuple((key, value if separator else "true") for key, separator, value in partitions)


def merge_tags(
    existing: Iterable[Mapping[str, Any]], added: Iterable[Mapping[str, Any]], *, ignore_case: bool, key: str = "key"
) -> list[Mapping[str, Any]]:
    """Return the facet entries in `existing`, then those in `added` whose member `key` is not in `existing`.

    >>> merge_tags([{"key": "Team"}], [{"key": "team"}, {"key": "cost"}], ignore_case=True)
    [{'key': 'Team'}, {'key': 'cost'}]
    """

    def get_key(entry: Mapping[str, Any]) -> Any:
        return entry[key].lower() if ignore_case else entry.get(key)

    merged = list(existing)
    existing_keys = set(map(get_key, merged))
    return merged + [entry for entry in added if get_key(entry) not in existing_keys]
