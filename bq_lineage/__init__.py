"""OpenLineage events from Dataform runs and BigQuery jobs."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from bq_lineage.version import __version__ as __version__

if TYPE_CHECKING:
    from bq_lineage.delivery.emitter import LineageEmitter as LineageEmitter
    from bq_lineage.delivery.report import Report as Report
    from bq_lineage.errors import LineageError as LineageError
    from bq_lineage.events.builder import LineagePayloadBuilder as LineagePayloadBuilder
    from bq_lineage.pipeline import fetch_schemas as fetch_schemas
    from bq_lineage.pipeline import read_dataform as read_dataform
    from bq_lineage.pipeline import read_datapipelab as read_datapipelab
    from bq_lineage.pipeline import read_jobs as read_jobs
    from bq_lineage.pipeline import read_sql as read_sql
    from bq_lineage.pipeline import read_stored as read_stored
    from bq_lineage.tally import Tally as Tally
    from bq_lineage.tracking.track import track as track

# The module of each public name. It is imported on first use, so that the CLI starts quickly.
_MODULES = {
    "LineageEmitter": "delivery.emitter",
    "LineageError": "errors",
    "LineagePayloadBuilder": "events.builder",
    "Report": "delivery.report",
    "Tally": "tally",
    "fetch_schemas": "pipeline",
    "read_dataform": "pipeline",
    "read_datapipelab": "pipeline",
    "read_jobs": "pipeline",
    "read_sql": "pipeline",
    "read_stored": "pipeline",
    "track": "tracking.track",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULES[name]}"), name)
