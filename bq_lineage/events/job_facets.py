"""Build the facets of a job."""

import re
from functools import cache

from bq_lineage.masking.credentials import mask_credentials
from bq_lineage.model import Action, Invocation
from bq_lineage.spec import Facet, build_custom_facet_header, build_standard_facet_header, drop_none_values

_SQL_HEADER = build_standard_facet_header("SQLJobFacet", "1-1-0")
_JOB_TYPE_HEADER = build_standard_facet_header("JobTypeJobFacet", "2-0-4")
_GCP_LINEAGE_HEADER = build_standard_facet_header("GcpLineageJobFacet", "1-0-0")
_DOCUMENTATION_HEADER = build_standard_facet_header("DocumentationJobFacet", "1-1-0")
_SOURCE_CODE_LOCATION_HEADER = build_standard_facet_header("SourceCodeLocationJobFacet", "1-1-0")
_PIPELINES_JOB_HEADER = build_custom_facet_header("GcpBqPipelinesJobFacet")

# The values of Dataform CLI 3.5 and hosted Dataform, by which Google's console groups processes.
_ACTION_TYPES = {
    "table": "TABLE",
    "operation": "OPERATIONS",
    "assertion": "ASSERTION",
    "propertyGraph": "PROPERTY_GRAPH",
    "notebook": "NOTEBOOK",
    "dataPreparation": "DATA_PREPARATION",
}
# Google limits the length and the character set of a display name.
_MAX_DISPLAY_NAME_CHARACTERS = 200
_INVALID_DISPLAY_CHARACTER_PATTERN = re.compile(r"[^A-Za-z0-9 _:&.-]")
_SCP_ADDRESS_PATTERN = re.compile(r"^[\w.-]+@([\w.-]+):/?")


def build_sql_facet(query: str, dialect: str) -> Facet:
    return {**_SQL_HEADER, "query": query, "dialect": dialect}


@cache
def build_job_type_facet(integration: str, job_type: str) -> Facet:
    return {**_JOB_TYPE_HEADER, "integration": integration, "jobType": job_type, "processingType": "BATCH"}


def build_gcp_lineage_facet(display_name: str, source_type: str, bq_lineage_facet: Facet) -> Facet:
    """Return the `gcp_lineage` facet.

    For any `source_type` other than CUSTOM, Google requires an origin name in the project and location of the request.
    They are read from `bq_lineage_facet`.
    """
    origin_name = "bq_lineage"
    if source_type != "CUSTOM" and "project" in bq_lineage_facet and "location" in bq_lineage_facet:
        origin_name = f"projects/{bq_lineage_facet['project']}/locations/{bq_lineage_facet['location']}"
    return {
        **_GCP_LINEAGE_HEADER,
        "displayName": _INVALID_DISPLAY_CHARACTER_PATTERN.sub("_", display_name[:_MAX_DISPLAY_NAME_CHARACTERS]),
        "origin": {"sourceType": source_type, "name": origin_name},
    }


def build_pipelines_job_facet(action: Action, core_version: str | None) -> Facet:
    members = drop_none_values(
        dataformCoreVersion=core_version, actionType=_ACTION_TYPES[action.type], actionName=action.target.name
    )
    return {**_PIPELINES_JOB_HEADER, **members}


def build_documentation_facet(description: str) -> Facet:
    return {**_DOCUMENTATION_HEADER, "description": mask_credentials(description)}


def build_source_code_location_facet(invocation: Invocation, file_path: str | None) -> Facet | None:
    if not invocation.repository_url:
        return None
    url = _SCP_ADDRESS_PATTERN.sub(r"ssh://\1/", invocation.repository_url)
    return {
        **_SOURCE_CODE_LOCATION_HEADER,
        **drop_none_values(type="git", url=url, repoUrl=url, path=file_path, version=invocation.commit),
    }
