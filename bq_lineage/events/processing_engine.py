"""Build the `processing_engine` run facet, from which DataHub derives the platform of a job."""

import re
from functools import lru_cache

from bq_lineage.spec import Facet, build_standard_facet_header
from bq_lineage.version import __version__

_HEADER = build_standard_facet_header("ProcessingEngineRunFacet", "1-1-1")
_ENGINE_NAMES = {"BIGQUERY_PIPELINES": "Dataform", "BIGQUERY": "BigQuery", "PYTHON": "Python"}
_BIGQUERY_API_VERSION = "2"
_UNKNOWN_VERSION = "0"
# The specification requires a version, and Data.Rentgen rejects one that is not valid by PEP 440.
_VERSION_PATTERN = re.compile(r"[0-9]+(?:\.[0-9]+)*(?:-(?:alpha|beta|rc)\.?[0-9]+)?")


@lru_cache
def build_processing_engine_facet(integration: str, dataform_core_version: str | None = None) -> Facet:
    """Return the facet for a job whose `jobType` facet has `integration`."""
    version = _BIGQUERY_API_VERSION if integration == "BIGQUERY" else _UNKNOWN_VERSION
    if match := _VERSION_PATTERN.match(dataform_core_version or ""):
        version = match[0]
    name = _ENGINE_NAMES.get(integration, integration.lower())
    return {**_HEADER, "name": name, "version": version, "openlineageAdapterVersion": __version__}
