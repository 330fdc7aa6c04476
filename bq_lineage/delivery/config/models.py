"""Models of the config sections that bq_lineage reads, with the Python and the TypeScript client's key names."""

import re
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    AliasGenerator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)
from pydantic.alias_generators import to_camel
from pydantic.aliases import AliasChoices

from bq_lineage.delivery.destinations.errors import ConfigError
from bq_lineage.json_utils import get_first_field_error


def _convert_bool_to_string(value: Any) -> Any:
    return str(value).lower() if isinstance(value, bool) else value


def _require_pattern(pattern: str, error_message: str) -> AfterValidator:
    def validate_text(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise ValueError(error_message)
        return text

    return AfterValidator(validate_text)


ScalarString = Annotated[str, BeforeValidator(_convert_bool_to_string)]
HeaderName = Annotated[str, _require_pattern(r"[A-Za-z0-9!#$%&'*+.^_`|~-]+", "contains an invalid header name")]
HeaderValue = Annotated[ScalarString, _require_pattern(r"[\t -~]*", "must be one line of ASCII")]
NonNegativeFloat = Annotated[float, Field(ge=0, le=1e9)]
NonNegativeInt = Annotated[int, Field(ge=0)]


class ConfigSection(BaseModel):
    """Base class of the sections. Unknown keys are ignored, because other OpenLineage clients read the same file.

    A key can be in snake case, in camel case, or in lower case without underscores, as environment variables produce.
    """

    model_config = ConfigDict(
        alias_generator=AliasGenerator(
            validation_alias=lambda name: AliasChoices(name, to_camel(name), name.replace("_", ""))
        ),
        coerce_numbers_to_str=True,
        str_strip_whitespace=True,
        defer_build=True,
    )

    @model_validator(mode="before")
    @classmethod
    def _drop_null_values(cls, values: Any) -> Any:
        return (
            {key: value for key, value in values.items() if value is not None} if isinstance(values, dict) else values
        )


class AuthSection(ConfigSection):
    type: str
    api_key: HeaderValue = ""


class RetrySection(ConfigSection):
    total: NonNegativeInt | None = None
    backoff_factor: NonNegativeFloat | None = None
    backoff_max: NonNegativeFloat | None = None
    status_forcelist: frozenset[int] = frozenset()


class TypeScriptRetrySection(ConfigSection):
    """The TypeScript client's `options.retry`. Delays are in milliseconds."""

    max_retries: NonNegativeInt | None = None
    initial_retry_delay: NonNegativeFloat | None = None
    max_retry_delay: NonNegativeFloat | None = None
    retry_status_codes: frozenset[int] | None = None


class TypeScriptOptionsSection(ConfigSection):
    timeout: NonNegativeFloat = 0
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    retry: TypeScriptRetrySection = Field(default_factory=TypeScriptRetrySection)


class TlsSection(ConfigSection):
    ca_cert_path: str | None = None
    client_cert_path: str | None = None
    client_key_path: str | None = None


class HttpSection(ConfigSection):
    url: str
    endpoint: str | None = None
    timeout: NonNegativeFloat = 0
    verify: bool | str = Field(True, union_mode="left_to_right")
    auth: dict[str, Any] = Field(default_factory=dict)
    compression: Literal["gzip"] | None = None
    custom_headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    headers: dict[HeaderName, HeaderValue] = Field(default_factory=dict)
    retry: RetrySection = Field(default_factory=RetrySection)
    ssl_context: TlsSection = Field(default_factory=TlsSection)
    max_concurrent_requests: Annotated[int, Field(ge=1)] | None = None
    batch_size: Annotated[int, Field(ge=1, le=10_000)] | None = None
    token: HeaderValue = ""
    options: TypeScriptOptionsSection = Field(default_factory=TypeScriptOptionsSection)


class GoogleSection(ConfigSection):
    project_id: str | None = None
    location: str | None = None
    credentials_path: str | None = None


class FileSection(ConfigSection):
    log_file_path: str
    append: bool = False
    filesystem: str | None = None


class CompositeMemberSection(ConfigSection):
    """The setting that a `composite` transport reads from each of its members."""

    priority: int = 0


class CompositeSection(ConfigSection):
    transports: Annotated[
        list[dict[str, Any]],
        BeforeValidator(lambda members: [*filter(None, members.values())] if isinstance(members, dict) else members),
        Field(min_length=1),
    ]
    continue_on_failure: bool = True
    continue_on_success: bool = True
    sort_transports: bool = False


class TransformSection(ConfigSection):
    transport: dict[str, Any]
    transformer_class: str
    transformer_properties: dict[str, Any] = Field(default_factory=dict)


class TagsSection(ConfigSection):
    run: dict[str, ScalarString | None] = Field(default_factory=dict)
    job: dict[str, ScalarString | None] = Field(default_factory=dict)


class FilterSection(ConfigSection):
    type: Literal["exact", "regex"]
    match: str | None = None
    regex: re.Pattern[str] | None = None


class FacetsSection(ConfigSection):
    environment_variables: list[str] = Field(default_factory=list)


class EventProcessorSection(ConfigSection):
    """The top-level sections that apply to every event."""

    tags: TagsSection = Field(default_factory=TagsSection)
    filters: list[FilterSection] = Field(default_factory=list)
    facets: FacetsSection = Field(default_factory=FacetsSection)


SectionT = TypeVar("SectionT", bound=ConfigSection)


def parse_section(section_class: type[SectionT], values: Any, config_source: str, section_path: str = "") -> SectionT:
    """Validate `values` as `section_class`, or raise a `ConfigError` that names the setting but never its value.

    `section_path` is the dotted path of the section in the config.
    """
    try:
        return section_class.model_validate(values)
    except ValidationError as error:
        field_error = get_first_field_error(error)
        setting = ".".join(filter(None, (section_path, field_error.path)))
        if field_error.type == "missing":
            problem = "is missing"
        elif field_error.type in ("model_type", "dict_type"):
            problem = "must be a mapping"
        else:
            problem = field_error.message.replace("Input should", "should")
        raise ConfigError(config_source, f"`{setting}` {problem}. Correct the OpenLineage config.") from None
