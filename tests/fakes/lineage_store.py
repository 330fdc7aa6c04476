"""The lineage events that FakeLineage stores, with links formed as Google documents them."""

import hashlib
import json
import re

from google.cloud import datacatalog_lineage_v1 as api

_MAX_LINKS_PER_EVENT = 100


def list_dataset_names(struct, field_name):
    return [
        (dataset["namespace"], dataset["name"])
        for dataset in (struct[field_name] or () if field_name in struct else ())
    ]


def _hash_values(*values):
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:32]


def get_process_name(request):
    """Return the process name for `request`. Google uses the project number even if the request has the id."""
    job = request.open_lineage["job"]
    project, location = request.parent.split("/")[1::2]
    project_number = int(_hash_values(project)[:8], 16)
    return f"projects/{project_number}/locations/{location}/processes/{_hash_values(job['namespace'], job['name'])}"


def map_to_fqn(namespace, name):
    if namespace == "bigquery":
        prefix, segments = "bigquery", re.fullmatch(r"((?:.*:)?[^.]+)\.([^.]+)(?:\.(.+))?", name).groups()
    elif namespace.startswith("gs://"):
        prefix, segments = "gcs", (namespace.removeprefix("gs://"), name.strip("/"))
    else:
        return f"{namespace}:{name}"
    escaped = [f"`{part.replace('`', '``')}`" if re.search(r"[`:.\s]", part) else part for part in segments if part]
    return f"{prefix}:{'.'.join(escaped)}"


def find_link_error(lineage_event):
    if not 0 < len(lineage_event.links) <= _MAX_LINKS_PER_EVENT:
        return "A lineage event has from 1 to 100 links"
    if not lineage_event.HasField("start_time"):
        return "start_time is required"
    if lineage_event.name and not re.fullmatch(r".+/lineageEvents/[a-zA-Z0-9_:.-]{1,200}", lineage_event.name):
        return "Invalid name"
    for entity in (entity for link in lineage_event.links for entity in (link.source, link.target)):
        if not 0 < len(entity.fully_qualified_name) <= 4000:
            return "Invalid fully qualified name"
        if len(entity.field) > 20 or any(len(name) > 500 for name in entity.field):
            return "Invalid field"
    return None


class LineageStore:
    """Lineage events by name. Every event type makes links, and a lineage event is never updated."""

    def __init__(self):
        self.lineage_events = {}
        self.parent_by_run_name = {}

    def add_run_event(self, request):
        """Store the links of a ProcessOpenLineageRunEvent `request`, and return the response."""
        struct = request.open_lineage
        process_name = get_process_name(request)
        run_name = f"{process_name}/runs/{_hash_values(struct['run']['runId'])}"
        self.parent_by_run_name[run_name] = request.parent
        inputs, outputs = list_dataset_names(struct, "inputs"), list_dataset_names(struct, "outputs")
        links = [
            {
                "source": {"fully_qualified_name": map_to_fqn(*source)},
                "target": {"fully_qualified_name": map_to_fqn(*target)},
            }
            for source in inputs
            for target in outputs
        ]
        event_names = []
        for start in range(0, len(links), _MAX_LINKS_PER_EVENT):
            event_names.append(name := f"{run_name}/lineageEvents/{_hash_values(inputs, outputs, start)}")
            self.lineage_events[name] = api.LineageEvent.pb()(
                name=name, links=links[start : start + _MAX_LINKS_PER_EVENT]
            )
        return api.ProcessOpenLineageRunEventResponse.pb()(
            process=process_name, run=run_name, lineage_events=event_names
        )

    def list_events(self, name_prefix=""):
        return [event for name, event in list(self.lineage_events.items()) if name.startswith(name_prefix)]

    def list_links(self, parent=None):
        return [
            link
            for event in self.list_events()
            if parent in (None, self.parent_by_run_name[event.name.rpartition("/lineageEvents/")[0]])
            for link in event.links
        ]
