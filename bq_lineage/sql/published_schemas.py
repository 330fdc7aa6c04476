"""The columns that Google publishes for INFORMATION_SCHEMA and for its exports. A supplied schema overrides them.

Google adds columns and fields over time, so every schema is partial. `columns` has those that every version of the
table has, which a star may return. `other_paths` has newer columns and nested fields, which only resolve ambiguous
names. A struct lists its fields in `columns` only if they are fixed, as in an array of keys and values.
"""

import re
from functools import cache, lru_cache
from typing import NamedTuple

from bq_lineage import names
from bq_lineage.model import Dataset, Schema, SchemaField


class _PublishedTable(NamedTuple):
    columns: tuple[SchemaField, ...]
    other_paths: str = ""
    """Dotted paths, separated by whitespace. `a.{b,c}` is short for `a.b a.c`."""


def _make_fields(**names_by_type: str) -> tuple[SchemaField, ...]:
    """Return a field for each whitespace-separated name in `names_by_type`. The type ARRAY is an array of structs."""
    return tuple(
        SchemaField(name, "STRUCT", repeated=True) if type_name == "ARRAY" else SchemaField(name, type_name)
        for type_name, field_names in names_by_type.items()
        for name in field_names.split()
    )


def _make_key_value_array(name: str, value_fields: tuple[SchemaField, ...] = ()) -> SchemaField:
    value = SchemaField("value", "STRUCT" if value_fields else "STRING", value_fields)
    return SchemaField(name, "STRUCT", (SchemaField("key", "STRING"), value), repeated=True)


_GA4_VALUE_FIELDS = _make_fields(STRING="string_value", INT64="int_value", FLOAT64="float_value double_value")
_GA4_EVENTS = _PublishedTable(
    (
        *_make_fields(
            STRING="event_date event_name user_id user_pseudo_id stream_id platform",
            INT64="""event_timestamp event_previous_timestamp event_bundle_sequence_id event_server_timestamp_offset
                user_first_touch_timestamp""",
            FLOAT64="event_value_in_usd",
            STRUCT="user_ltv device geo app_info traffic_source",
        ),
        _make_key_value_array("event_params", _GA4_VALUE_FIELDS),
        _make_key_value_array("user_properties", (*_GA4_VALUE_FIELDS, SchemaField("set_timestamp_micros", "INT64"))),
        *_make_fields(STRUCT="privacy_info event_dimensions ecommerce", ARRAY="items"),
    ),
    """collected_traffic_source session_traffic_source_last_click is_active_user batch_event_index batch_page_id
    batch_ordering_id publisher
    items.{item_id,item_name,item_brand,item_variant,item_category,item_category2,item_category3,item_category4}
    items.{item_category5,price_in_usd,price,quantity,item_revenue_in_usd,item_revenue,item_refund_in_usd,item_refund}
    items.{coupon,affiliation,location_id,item_list_id,item_list_name,item_list_index,promotion_id,promotion_name}
    items.{creative_name,creative_slot,item_params} items.item_params.{key,value}""",
)

_LOG_VIEW = _PublishedTable(
    _make_fields(
        TIMESTAMP="timestamp receive_timestamp",
        STRING="log_name log_id severity insert_id text_payload trace span_id",
        JSON="json_payload labels",
        BOOL="trace_sampled",
        STRUCT="resource proto_payload http_request operation source_location",
    ),
    """severity_number timestamp_unix_nanos receive_timestamp_unix_nanos split error_groups
    proto_payload.audit_log.authorization_info.{resource,permission,granted,resource_attributes}
    proto_payload.audit_log.policy_violation_info""",
)

_BILLING_EXPORT = _PublishedTable(
    (
        *_make_fields(
            STRING="billing_account_id currency cost_type",
            TIMESTAMP="usage_start_time usage_end_time export_time",
            FLOAT64="cost currency_conversion_rate",
            STRUCT="service sku project location usage invoice adjustment_info",
            ARRAY="credits",
        ),
        _make_key_value_array("labels"),
        _make_key_value_array("system_labels"),
    ),
    """tags cost_at_list transaction_type seller_name credits.{name,amount,full_name,id,type} project.labels.{key,value}
    project.ancestors.{resource_name,display_name} tags.{key,value,inherited,namespace}""",
)
_DETAILED_BILLING_EXPORT = _PublishedTable(
    (*_BILLING_EXPORT.columns, SchemaField("resource", "STRUCT")), _BILLING_EXPORT.other_paths + " price subscription"
)

_TABLE_ID = "table_catalog table_schema table_name"
_ROUTINE_ID = "specific_catalog specific_schema specific_name"
_CONSTRAINT_ID = "constraint_catalog constraint_schema constraint_name"
_OPTION = "option_name option_type option_value"
_JOB_COLUMNS = (
    *_make_fields(
        TIMESTAMP="creation_time start_time end_time",
        STRING="project_id user_email job_id job_type statement_type priority state reservation_id parent_job_id",
        INT64="project_number total_bytes_processed total_slot_ms",
        BOOL="cache_hit",
        STRUCT="error_result destination_table",
        ARRAY="referenced_tables timeline job_stages",
    ),
    _make_key_value_array("labels"),
)
_JOB_PATHS = """total_bytes_billed transaction_id session_info dml_statistics total_modified_partitions edition
    bi_engine_statistics query_info transferred_bytes materialized_view_statistics job_creation_reason query_dialect
    referenced_tables.{project_id,dataset_id,table_id}"""
_JOBS = _PublishedTable((*_JOB_COLUMNS, SchemaField("query", "STRING")), _JOB_PATHS)
# These views do not all have `query`.
_OTHER_JOBS = _PublishedTable(_JOB_COLUMNS, _JOB_PATHS + " folder_numbers")

_METADATA_VIEWS = {
    "JOBS": _JOBS,
    "JOBS_BY_FOLDER": _OTHER_JOBS,
    "JOBS_BY_ORGANIZATION": _OTHER_JOBS,
    "JOBS_TIMELINE": _PublishedTable(
        _make_fields(
            TIMESTAMP="period_start job_creation_time job_start_time job_end_time",
            STRING="project_id user_email job_id job_type statement_type state reservation_id",
            INT64="period_slot_ms project_number total_bytes_processed",
            BOOL="cache_hit",
            STRUCT="error_result",
        ),
        "priority parent_job_id edition total_bytes_billed period_estimated_runnable_units",
    ),
    "SESSIONS": _PublishedTable(
        _make_fields(
            TIMESTAMP="creation_time expiration_time last_modified_time",
            STRING="project_id session_id user_email",
            INT64="project_number",
            BOOL="is_active",
        )
    ),
    "SCHEMATA": _PublishedTable(
        _make_fields(
            STRING="catalog_name schema_name schema_owner location ddl", TIMESTAMP="creation_time last_modified_time"
        ),
        "default_collation_name",
    ),
    "SCHEMATA_OPTIONS": _PublishedTable(_make_fields(STRING=f"catalog_name schema_name {_OPTION}")),
    "TABLES": _PublishedTable(
        _make_fields(STRING=f"{_TABLE_ID} table_type is_insertable_into is_typed ddl", TIMESTAMP="creation_time"),
        "base_table_catalog base_table_schema base_table_name snapshot_time_ms default_collation_name",
    ),
    "TABLE_OPTIONS": _PublishedTable(_make_fields(STRING=f"{_TABLE_ID} {_OPTION}")),
    "COLUMNS": _PublishedTable(
        _make_fields(
            STRING=f"""{_TABLE_ID} column_name is_nullable data_type is_generated generation_expression is_stored
                is_hidden is_updatable is_system_defined is_partitioning_column""",
            INT64="ordinal_position clustering_ordinal_position",
        ),
        "collation_name column_default rounding_mode",
    ),
    "COLUMN_FIELD_PATHS": _PublishedTable(
        _make_fields(STRING=f"{_TABLE_ID} column_name field_path data_type description"), "collation_name rounding_mode"
    ),
    "PARTITIONS": _PublishedTable(
        _make_fields(
            STRING=f"{_TABLE_ID} partition_id storage_tier",
            INT64="total_rows total_logical_bytes total_billable_bytes",
            TIMESTAMP="last_modified_time",
        )
    ),
    "TABLE_STORAGE": _PublishedTable(
        _make_fields(
            STRING=f"project_id {_TABLE_ID} table_type",
            INT64="""project_number total_rows total_partitions total_logical_bytes active_logical_bytes
                long_term_logical_bytes total_physical_bytes active_physical_bytes long_term_physical_bytes
                time_travel_physical_bytes""",
            TIMESTAMP="creation_time storage_last_modified_time",
            BOOL="deleted",
        ),
        "current_physical_bytes fail_safe_physical_bytes",
    ),
    "TABLE_SNAPSHOTS": _PublishedTable(
        _make_fields(
            STRING=f"{_TABLE_ID} base_table_catalog base_table_schema base_table_name", TIMESTAMP="snapshot_time"
        )
    ),
    "VIEWS": _PublishedTable(_make_fields(STRING=f"{_TABLE_ID} view_definition check_option use_standard_sql")),
    "MATERIALIZED_VIEWS": _PublishedTable(
        _make_fields(STRING=_TABLE_ID, TIMESTAMP="last_refresh_time refresh_watermark", STRUCT="last_refresh_status")
    ),
    "TABLE_CONSTRAINTS": _PublishedTable(
        _make_fields(STRING=f"{_CONSTRAINT_ID} {_TABLE_ID} constraint_type is_deferrable initially_deferred enforced")
    ),
    "KEY_COLUMN_USAGE": _PublishedTable(
        _make_fields(
            STRING=f"{_CONSTRAINT_ID} {_TABLE_ID} column_name", INT64="ordinal_position position_in_unique_constraint"
        )
    ),
    "CONSTRAINT_COLUMN_USAGE": _PublishedTable(_make_fields(STRING=f"{_TABLE_ID} column_name {_CONSTRAINT_ID}")),
    "ROUTINES": _PublishedTable(
        _make_fields(
            STRING=f"""{_ROUTINE_ID} routine_catalog routine_schema routine_name routine_type data_type routine_body
                routine_definition external_language is_deterministic security_type ddl""",
            TIMESTAMP="created last_altered",
        )
    ),
    "ROUTINE_OPTIONS": _PublishedTable(_make_fields(STRING=f"{_ROUTINE_ID} {_OPTION}")),
    "PARAMETERS": _PublishedTable(
        _make_fields(
            STRING=f"{_ROUTINE_ID} parameter_mode is_result parameter_name data_type parameter_default is_aggregate",
            INT64="ordinal_position",
        )
    ),
    "OBJECT_PRIVILEGES": _PublishedTable(
        _make_fields(STRING="object_catalog object_schema object_name object_type privilege_type grantee")
    ),
    "RESERVATIONS": _PublishedTable(
        _make_fields(
            STRING="ddl project_id reservation_name", INT64="project_number slot_capacity", BOOL="ignore_idle_slots"
        ),
        "target_job_concurrency autoscale edition",
    ),
    "ASSIGNMENTS": _PublishedTable(
        _make_fields(
            STRING="ddl project_id assignment_id reservation_name job_type assignee_id assignee_type",
            INT64="project_number assignee_number",
        )
    ),
}
_VIEW_SCOPE_SUFFIX_PATTERN = re.compile(r"_BY_(?:PROJECT|USER|FOLDER|ORGANIZATION)$")

_BILLING_ACCOUNT = r"(?:[0-9A-F]{6}_[0-9A-F]{6}_[0-9A-F]{6}|[0-9A-F_]*\*)"
_EXPORTS_BY_NAME_PATTERN = {
    r"(?:analytics_[0-9]+|ga4_obfuscated_sample_ecommerce)"
    r"\.events_(?:intraday_|fresh_)?(?:[0-9]{8}|[0-9]*\*)": _GA4_EVENTS,
    r"[^.]+\._(?:AllLogs|Default)": _LOG_VIEW,
    rf"[^.]+\.gcp_billing_export_v1_{_BILLING_ACCOUNT}": _BILLING_EXPORT,
    rf"[^.]+\.gcp_billing_export_resource_v1_{_BILLING_ACCOUNT}": _DETAILED_BILLING_EXPORT,
}
"""The patterns match `dataset.table`."""


@lru_cache(maxsize=4096)
def _find_table(dataset: Dataset) -> _PublishedTable | None:
    if dataset.namespace != names.BIGQUERY_NAMESPACE:
        return None
    if view_name := dataset.name.partition(".INFORMATION_SCHEMA.")[2]:
        return _METADATA_VIEWS.get(view_name) or _METADATA_VIEWS.get(_VIEW_SCOPE_SUFFIX_PATTERN.sub("", view_name))
    name = names.get_short_name(dataset)
    return next((table for pattern, table in _EXPORTS_BY_NAME_PATTERN.items() if re.fullmatch(pattern, name)), None)


def get_published_schema(dataset: Dataset) -> Schema | None:
    """Return the partial schema that Google publishes for `dataset`, or None if there is none."""
    table = _find_table(dataset)
    return table and Schema(table.columns, is_complete=False)


def has_published_path(dataset: Dataset, path: str) -> bool:
    """Return whether Google publishes the lower-case `path` as a newer column or a nested field of `dataset`."""
    table = _find_table(dataset)
    return table is not None and path in _expand_paths(table.other_paths)


@cache
def _expand_paths(text: str) -> frozenset[str]:
    groups = (group.rstrip("}").rpartition("{") for group in text.split())
    return frozenset(prefix + name for prefix, _, field_names in groups for name in field_names.split(","))
