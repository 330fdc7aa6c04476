"""Read back the events that a tracked program wrote."""

from tests.spec import parse_events


class ReportedEvents:
    """The `events` in a file or an iterable. Asserts that each run has one START and then one final event."""

    def __init__(self, events):
        self.events = parse_events(events.read_text()) if hasattr(events, "read_text") else list(events)
        self.final_events = [event for event in self.events if event["eventType"] != "START"]
        start_flags_by_run = {}
        for event in self.events:
            start_flags_by_run.setdefault(event["run"]["runId"], []).append(event["eventType"] == "START")
        assert all(start_flags == [True, False] for start_flags in start_flags_by_run.values()), start_flags_by_run

    def get_final_event(self, name):
        (event,) = [event for event in self.final_events if event["job"]["name"] == name]
        return event

    @property
    def job_events(self):
        return [event for event in self.final_events if event["job"]["namespace"] == "bigquery"]

    @property
    def edges(self):
        return {
            (source["name"], output["name"])
            for event in self.events
            for source in event["inputs"]
            for output in event["outputs"]
        }

    def get_parent_name(self, event):
        """Return the job name of the parent run of `event`. That run must be among the events."""
        if "parent" not in event["run"]["facets"]:
            return None
        run_id = event["run"]["facets"]["parent"]["run"]["runId"]
        return next(other["job"]["name"] for other in self.final_events if other["run"]["runId"] == run_id)


def get_job_id(event):
    return event["run"]["facets"]["externalQuery"]["externalQueryId"].split(".", 2)[2]


def get_error_message(event):
    return event["run"]["facets"]["errorMessage"]["message"]
