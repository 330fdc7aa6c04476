"""Connect sources to analysis."""

from bq_lineage.pipeline.mixed_inputs import fetch_schemas, read_events
from bq_lineage.pipeline.readers import read_dataform, read_datapipelab, read_jobs, read_sql, read_stored
from bq_lineage.pipeline.stages import InvocationAnalyzer, analyze_runs

__all__ = [
    "InvocationAnalyzer",
    "analyze_runs",
    "fetch_schemas",
    "read_dataform",
    "read_datapipelab",
    "read_events",
    "read_jobs",
    "read_sql",
    "read_stored",
]
