"""Pydantic models of Dataform's protobuf messages as its CLI prints them in JSON, limited to the fields in use."""

from datetime import UTC, datetime, timedelta
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.alias_generators import to_camel

MAX_ITEMS = 100_000

T = TypeVar("T")
Repeated = Annotated[tuple[T, ...], Field(max_length=MAX_ITEMS, fail_fast=True)]
"""A repeated field. Validation stops at the first error, because one error per item could use gigabytes."""
EnumValue = Annotated[str, Field(coerce_numbers_to_str=True)]
"""An enum's name or number."""


class ProtoMessage(BaseModel):
    """Protobuf's JSON allows field names in camelCase or snake_case, and an empty field may be null or omitted."""

    model_config = ConfigDict(alias_generator=to_camel, populate_by_name=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_null_fields(cls, data: Any) -> Any:
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None}
        return data


class TargetMessage(ProtoMessage):
    database: str = ""
    dataset: str = Field("", alias="schema")
    name: str


class ColumnDescriptorMessage(ProtoMessage):
    path: Repeated[str] = ()
    description: str = ""
    bigquery_policy_tags: Repeated[str] = ()


class ActionDescriptorMessage(ProtoMessage):
    description: str = ""
    columns: Repeated[ColumnDescriptorMessage] = ()


class ActionMessage(ProtoMessage):
    """The fields that all action types share."""

    target: TargetMessage
    dependency_targets: Repeated[TargetMessage] = ()
    file_name: str = ""
    tags: Repeated[str] = ()
    disabled: bool = False
    action_descriptor: ActionDescriptorMessage | None = None
    jit_code: str = ""


class BigQueryOptionsMessage(ProtoMessage):
    partition_by: str = ""
    cluster_by: Repeated[str] = ()


class TableMessage(ActionMessage):
    type: str = ""
    enum_type: EnumValue = ""
    materialized: bool = False
    protected: bool = False
    query: str = ""
    pre_ops: Repeated[str] = ()
    post_ops: Repeated[str] = ()
    incremental_query: str = ""
    incremental_pre_ops: Repeated[str] = ()
    incremental_post_ops: Repeated[str] = ()
    where: str = ""
    unique_key: Repeated[str] = ()
    on_schema_change: EnumValue = "IGNORE"
    bigquery: BigQueryOptionsMessage | None = None


class OperationMessage(ActionMessage):
    queries: Repeated[str] = ()
    has_output: bool = False


class AssertionMessage(ActionMessage):
    query: str = ""
    parent_action: TargetMessage | None = None


class DataPreparationMessage(ActionMessage):
    targets: Repeated[TargetMessage] = ()
    error_table: TargetMessage | None = None
    query: str = ""
    data_preparation_yaml: str = ""
    load: dict[str, object] = Field(default_factory=dict)


class GraphElementMessage(ProtoMessage):
    data_source: TargetMessage | None = None


class PropertyGraphMessage(ActionMessage):
    description: str = ""
    entities: Repeated[GraphElementMessage] = ()
    relationships: Repeated[GraphElementMessage] = ()
    nodes: Repeated[GraphElementMessage] = ()
    """With `edges`, replaces `entities` and `relationships` since core 3.5."""
    edges: Repeated[GraphElementMessage] = ()
    graph_body: str = ""


class ExecutionTaskMessage(ProtoMessage):
    statement: str = ""


class ExecutionActionMessage(ActionMessage):
    type: str
    has_output: bool | None = None
    """Absent before CLI 3.5."""
    table_type: str = ""
    tasks: Repeated[ExecutionTaskMessage] = ()


class ProjectConfigMessage(ProtoMessage):
    warehouse: str = "bigquery"
    default_database: str = ""
    default_schema: str = ""
    default_location: str = ""
    database_suffix: str = ""
    schema_suffix: str = ""
    vars: dict[str, Any] = Field(default_factory=dict)
    lineage_enabled: bool | None = None


class CompilationErrorMessage(ProtoMessage):
    file_name: str = ""


class GraphErrorsMessage(ProtoMessage):
    compilation_errors: Repeated[CompilationErrorMessage] = ()


class GraphMessage(ProtoMessage):
    """A CompiledGraph or an ExecutionGraph. Only the second has `actions` and `declaration_targets`."""

    project_config: ProjectConfigMessage = Field(default_factory=ProjectConfigMessage)
    dataform_core_version: str = ""
    tables: Repeated[TableMessage] = ()
    operations: Repeated[OperationMessage] = ()
    assertions: Repeated[AssertionMessage] = ()
    notebooks: Repeated[ActionMessage] = ()
    data_preparations: Repeated[DataPreparationMessage] = ()
    property_graphs: Repeated[PropertyGraphMessage] = ()
    declarations: Repeated[ActionMessage] = ()
    actions: Repeated[ExecutionActionMessage] = ()
    declaration_targets: Repeated[TargetMessage] = ()
    run_config: dict[str, Any] = Field(default_factory=dict)


class CompilationMessage(ProtoMessage):
    """A graph's errors. They are validated first, because the other fields of a graph with errors may be invalid."""

    graph_errors: GraphErrorsMessage = Field(default_factory=GraphErrorsMessage)


def _parse_epoch_millis(millis: Any) -> datetime | None:
    """Parse `millis`: a number, a decimal string, or the two signed halves of a JavaScript Long. Zero is None."""
    try:
        if isinstance(millis, dict):
            millis = int(millis["high"]) * 2**32 + int(millis["low"]) % 2**32
        epoch_millis = int(millis)
        return datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=epoch_millis) if epoch_millis else None
    except (KeyError, TypeError, OverflowError):
        raise ValueError("not a timestamp") from None


class TimingMessage(ProtoMessage):
    start_time_millis: Annotated[datetime | None, BeforeValidator(_parse_epoch_millis)] = None
    end_time_millis: Annotated[datetime | None, BeforeValidator(_parse_epoch_millis)] = None


class JobMetadataMessage(ProtoMessage):
    job_id: str = ""


class TaskMetadataMessage(ProtoMessage):
    bigquery: JobMetadataMessage | None = None


class TaskResultMessage(ProtoMessage):
    status: EnumValue = "0"
    error_message: str = ""
    metadata: TaskMetadataMessage | None = None
    compiled_sql: str = ""

    @property
    def job_id(self) -> str:
        return self.metadata.bigquery.job_id if self.metadata and self.metadata.bigquery else ""


class ActionResultMessage(ProtoMessage):
    target: TargetMessage
    status: EnumValue = "0"
    tasks: Repeated[TaskResultMessage] = ()
    timing: TimingMessage = Field(default_factory=TimingMessage)


class RunResultMessage(ProtoMessage):
    status: EnumValue = "0"
    actions: Repeated[ActionResultMessage] = ()
    timing: TimingMessage = Field(default_factory=TimingMessage)
