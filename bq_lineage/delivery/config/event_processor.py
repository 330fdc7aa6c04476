"""Apply the config's filters, tags and environment variables to the events of every destination."""

import os
from collections.abc import Callable, Mapping

from bq_lineage.delivery.config.loader import OpenLineageConfig
from bq_lineage.delivery.config.models import EventProcessorSection, parse_section
from bq_lineage.delivery.destinations.errors import ConfigError
from bq_lineage.masking import MASK, mask_tags
from bq_lineage.masking.credentials import is_secret_name, mask_credentials
from bq_lineage.model import Event
from bq_lineage.spec import build_standard_facet_header, merge_tags, replace_facet


def create_event_processor(config: OpenLineageConfig) -> Callable[[Event], Event | None] | None:
    """Return a function that applies `config` to an event, or None if `config` changes no event.

    The function returns a modified copy of the event, or None if a filter drops the event.
    """
    section = parse_section(EventProcessorSection, config.values, config.source)
    if any(not (rule.match if rule.type == "exact" else rule.regex) for rule in section.filters):
        raise ConfigError(config.source, "an `exact` filter requires `match`, and a `regex` filter requires `regex`.")
    excluded_names = {rule.match for rule in section.filters if rule.type == "exact"}
    excluded_patterns = [rule.regex for rule in section.filters if rule.type == "regex" and rule.regex]
    run_tags = _build_tag_entries(section.tags.run)
    job_tags = _build_tag_entries(section.tags.job)
    variables = [
        {"name": name, "value": MASK if is_secret_name(name) else mask_credentials(os.environ[name])}
        for name in section.facets.environment_variables
        if name in os.environ
    ]

    def process_event(event: Event) -> Event | None:
        job = event.get("job")
        job_name = job.get("name") if isinstance(job, dict) and "run" in event else None
        if isinstance(job_name, str) and (
            job_name in excluded_names or any(pattern.match(job_name) for pattern in excluded_patterns)
        ):
            return None
        event = _add_entries(event, "run", "tags", "TagsRunFacet", "key", run_tags)
        event = _add_entries(event, "job", "tags", "TagsJobFacet", "key", job_tags)
        return _add_entries(event, "run", "environmentVariables", "EnvironmentVariablesRunFacet", "name", variables)

    return process_event if section.filters or run_tags or job_tags or variables else None


def _build_tag_entries(tags: Mapping[str, str | None]) -> list[dict[str, str]]:
    """Return `tags` as masked facet entries. A value often comes from a CI variable, such as a URL with a token."""
    masked_tags = mask_tags(tuple((key, value) for key, value in tags.items() if value), None)
    return [{"key": key, "value": value, "source": "USER"} for key, value in masked_tags]


def _add_entries(
    event: Event, owner: str, facet_name: str, schema_name: str, key: str, new_entries: list[dict[str, str]]
) -> Event:
    """Return `event` with `new_entries` added to the list in the facet `facet_name` of `owner`, `run` or `job`.

    Entries are matched on their member `key`, ignoring case. An entry in the event is more specific than the config
    and takes precedence, except for a tag whose source is not `USER`.
    """
    if not new_entries:
        return event
    try:
        facet = (event[owner].get("facets") or {}).get(facet_name) or build_standard_facet_header(schema_name, "1-0-0")
        new_keys = {entry[key].lower() for entry in new_entries}
        retained_entries = [
            entry
            for entry in facet.get(facet_name) or ()
            if entry[key].lower() not in new_keys or entry.get("source") == "USER" or facet_name != "tags"
        ]
        entries = merge_tags(retained_entries, new_entries, ignore_case=True, key=key)
    except (AttributeError, KeyError, TypeError):
        # The event has no `owner`, or it is malformed. Validation is left to the server.
        return event
    return replace_facet(event, owner, facet_name, {**facet, facet_name: entries})
