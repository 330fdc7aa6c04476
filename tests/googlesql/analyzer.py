"""Run Google's GoogleSQL analyzer, from the `zetasql` package, which resolves every name and type."""

from __future__ import annotations

import ctypes
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import Any, NamedTuple

import wasmtime
from google._upb import _message as upb
from google.protobuf.message import Message
from zetasql.core.wasm_client import get_tzinfo_dir
from zetasql.wasi import get_wasm_path
from zetasql.wasi._pb2.zetasql.local_service import local_service_pb2 as service
from zetasql.wasi._pb2.zetasql.proto import function_pb2, options_pb2, simple_catalog_pb2
from zetasql.wasi._pb2.zetasql.public import options_pb2 as enums

upb.SetAllowOversizeProtos(True)  # Resolved trees nest deeper than protobuf's default limit.

_CACHE_DIRECTORY = Path.home() / ".cache" / "wasmtime"
"""Stores the compiled module, which takes half a minute to build. It is resolved before a fixture replaces HOME."""

BIGQUERY_FEATURES = """
ADDITIONAL_STRING_FUNCTIONS ALLOW_CONSECUTIVE_ON ALLOW_DASHES_IN_TABLE_NAME ALLOW_REGEXP_EXTRACT_OPTIONALS
ANALYTIC_FUNCTIONS ANNOTATION_FRAMEWORK BARE_ARRAY_ACCESS BIGNUMERIC_TYPE BY_NAME CBRT_FUNCTIONS CHAINED_FUNCTION_CALLS
CIVIL_TIME COLLATION_SUPPORT COLUMN_DEFAULT_VALUE CONCAT_MIXED_TYPES CORRESPONDING CORRESPONDING_FULL
CREATE_TABLE_AS_SELECT_COLUMN_LIST CREATE_TABLE_CLUSTER_BY CREATE_TABLE_FIELD_ANNOTATIONS CREATE_TABLE_NOT_NULL
CREATE_TABLE_PARTITION_BY CREATE_VIEW_WITH_COLUMN_LIST DATE_ARITHMETICS DATE_TIME_CONSTRUCTORS DECIMAL_ALIAS
DISALLOW_PIVOT_AND_UNPIVOT_ON_ARRAY_SCANS DML_UPDATE_WITH_JOIN ENCRYPTION EXTENDED_DATE_TIME_SIGNATURES
EXTENDED_GEOGRAPHY_PARSERS FORMAT_IN_CAST FOR_SYSTEM_TIME_AS_OF GEOGRAPHY GROUPING_BUILTIN GROUPING_SETS GROUP_BY_ALL
GROUP_BY_ARRAY GROUP_BY_ROLLUP GROUP_BY_STRUCT HAVING_IN_AGGREGATE INTERVAL_TYPE INVERSE_TRIG_FUNCTIONS IS_DISTINCT
JSON_ARRAY_FUNCTIONS JSON_CONSTRUCTOR_FUNCTIONS JSON_KEYS_FUNCTION JSON_LAX_VALUE_EXTRACTION_FUNCTIONS
JSON_MUTATOR_FUNCTIONS JSON_QUERY_LAX JSON_TYPE JSON_VALUE_EXTRACTION_FUNCTIONS KLL_WEIGHTS LIKE_ANY_SOME_ALL
LIKE_ANY_SOME_ALL_ARRAY LIMIT_IN_AGGREGATE LITERAL_CONCATENATION MATCH_RECOGNIZE NAMED_ARGUMENTS
NULLS_FIRST_LAST_IN_ORDER_BY NULL_HANDLING_MODIFIER_IN_AGGREGATE NULL_HANDLING_MODIFIER_IN_ANALYTIC NUMERIC_TYPE
OMIT_INSERT_COLUMN_LIST ORDER_BY_IN_AGGREGATE PARAMETERIZED_TYPES PIPES PIPE_WITH PIVOT QUALIFY RANGE_TYPE
ROUND_WITH_ROUNDING_MODE SAFE_FUNCTION_CALL SELECT_STAR_EXCEPT_REPLACE STRUCT_POSITIONAL_ACCESSOR TABLESAMPLE
TEMPLATE_FUNCTIONS TIME_BUCKET_FUNCTIONS TYPEOF_FUNCTION UNENFORCED_PRIMARY_KEYS UNPIVOT WEEK_WITH_WEEKDAY
WITH_EXPRESSION WITH_ON_SUBQUERY WITH_RECURSIVE
""".split()  # noqa: SIM905
INT64_ALIASES = ("INT", "SMALLINT", "INTEGER", "BIGINT", "TINYINT", "BYTEINT")
PSEUDO_COLUMNS = {"_PARTITIONTIME": "TIMESTAMP", "_PARTITIONDATE": "DATE", "_TABLE_SUFFIX": "STRING"}

TypeProto = Any
Columns = Sequence[tuple[str, TypeProto]]


class InvalidSqlError(Exception):
    """The analyzer rejected the statement."""


class UnsupportedNodeError(Exception):
    """The statement is valid, but its tree has a node that the tracer does not support."""


class ResolvedNode:
    """A resolved node, without the `Any...` wrappers and `parent` chains of its serialized form."""

    def __init__(self, message: Any) -> None:
        while message.DESCRIPTOR.name.startswith("Any"):
            message = getattr(message, message.WhichOneof("node"))
        self.message = message
        self.kind: str = message.DESCRIPTOR.name.removeprefix("Resolved").removesuffix("Proto")

    def __getattr__(self, name: str) -> Any:
        """Return the field `name`: a node, a list of nodes, None for an absent node, an enum name or a scalar."""
        owner = self.message
        while name not in owner.DESCRIPTOR.fields_by_name:
            owner = owner.parent
        descriptor, value = owner.DESCRIPTOR.fields_by_name[name], getattr(owner, name)
        if descriptor.enum_type:
            return descriptor.enum_type.values_by_number[value].name
        if not (descriptor.message_type and "Resolved" in descriptor.message_type.name):
            return value
        if descriptor.is_repeated:
            return [ResolvedNode(item) for item in value]
        return ResolvedNode(value) if owner.HasField(name) else None


class UserFunction(NamedTuple):
    """A user-defined function. Without a `body`, its result derives from all its arguments."""

    proto: Any
    parameters: Sequence[str] = ()
    body: str | None = None


@dataclass
class Catalog:
    """Tables by full name, and functions by lower-case name."""

    tables: dict[str, Columns] = field(default_factory=dict)
    functions: dict[str, UserFunction] = field(default_factory=dict)
    temporary_tables: dict[str, Any] = field(default_factory=dict)
    """The `StatementLineage` of the statement that created each of the temporary `tables`."""
    pseudo_columns: Sequence[str] = ()
    """The keys of `PSEUDO_COLUMNS` that every table has. Each column makes the analyzer slower."""
    project: str = "acme"
    dataset: str = "ds"

    def qualify_path(self, path: Sequence[str]) -> str:
        parts = ".".join(path).split(".")
        return ".".join([self.project, self.dataset][: max(0, 3 - len(parts))] + parts)


class Analyzer:
    """The WebAssembly build of the analyzer. It runs in process and has no network access."""

    def __init__(self, features: Sequence[str] = BIGQUERY_FEATURES) -> None:
        config = wasmtime.Config()
        config.shared_memory = True
        with NamedTemporaryFile("w", suffix=".toml") as cache_config:
            print(f"[cache]\ndirectory = {json.dumps(str(_CACHE_DIRECTORY))}", file=cache_config, flush=True)
            config.cache = cache_config.name
        self._engine = wasmtime.Engine(config)
        self._module = wasmtime.Module.from_file(self._engine, get_wasm_path())
        self.language = options_pb2.LanguageOptionsProto(
            product_mode=enums.PRODUCT_EXTERNAL,
            enabled_language_features=[enums.LanguageFeature.Value(f"FEATURE_{name}") for name in features],
            reserved_keywords=["QUALIFY", "MATCH_RECOGNIZE"],
        )
        self.parameters: dict[str, str] = {}
        """Query parameters and their types. The types of others are inferred where they can be."""
        self._types: dict[str, TypeProto] = {}
        self._start_instance()

    def _start_instance(self) -> None:
        wasi, linker = wasmtime.WasiConfig(), wasmtime.Linker(self._engine)
        wasi.preopen_dir(get_tzinfo_dir(), "/usr/share/zoneinfo")
        linker.define_wasi()
        self._store = wasmtime.Store(self._engine)
        self._store.set_wasi(wasi)
        self._exports: Any = linker.instantiate(self._store, self._module).exports(self._store)
        self._exports["_initialize"](self._store)
        self._registered: tuple[bytes, int] | None = None

    def _get_pointer(self, address: int) -> int:
        return ctypes.addressof(self._exports["memory"].data_ptr().contents) + address

    def _call_service(self, method: str, request: Message) -> bytes:
        store, exports = self._store, self._exports
        data = request.SerializeToString()
        address = exports["wasm_malloc"](store, len(data) + 4)
        ctypes.memmove(self._get_pointer(address + 4), data, len(data))
        try:
            reply = exports[f"ZetaSqlLocalService_{method}"](store, address + 4, len(data), address)
        except wasmtime.Trap as trap:
            self._start_instance()
            raise UnsupportedNodeError("the analyzer trapped") from trap
        size = int.from_bytes(ctypes.string_at(self._get_pointer(address), 4), "little")
        exports["wasm_free"](store, address)
        if not reply:
            start = exports["wasm_get_last_error"](store)
            error = ctypes.string_at(self._get_pointer(start), exports["wasm_get_last_error_size"](store))
            raise InvalidSqlError(error.decode(errors="replace"))
        result = ctypes.string_at(self._get_pointer(reply), size)
        exports["wasm_free"](store, reply)
        return result

    def parse_type(self, name: str) -> TypeProto:
        if name not in self._types:
            request = service.AnalyzeRequest(sql_expression=f"CAST(NULL AS {name})", simple_catalog={"name": "empty"})
            request.options.language_options.CopyFrom(self.language)
            response = service.AnalyzeResponse.FromString(self._call_service("Analyze", request))
            self._types[name] = ResolvedNode(response.resolved_expression).type
        return self._types[name]

    def extract_table_paths(self, sql: str) -> list[tuple[str, ...]]:
        request = service.ExtractTableNamesFromStatementRequest(sql_statement=sql, options=self.language)
        reply = self._call_service("ExtractTableNamesFromStatement", request)
        tables = service.ExtractTableNamesFromStatementResponse.FromString(reply).table_name
        return [tuple(table.table_name_segment) for table in tables]

    def register_catalog(self, catalog: Catalog, paths: Iterable[Sequence[str]]) -> int:
        """Register the functions of `catalog`, and its tables as `paths` spell them. Return the catalog id."""
        root = simple_catalog_pb2.SimpleCatalogProto(name="root")
        root.builtin_function_options.language_options.CopyFrom(self.language)
        for name in ("max_by", "min_by"):  # BigQuery has them, and this build does not.
            result, key = {"kind": "ARG_TYPE_ANY_1"}, {"kind": "ARG_TYPE_ANY_2"}
            added = root.custom_function.add(name_path=[name], group="BigQuery", mode="AGGREGATE")
            added.signature.add(argument=[result, key], return_type=result)
        for alias in INT64_ALIASES:
            root.named_type.add(name=alias, type=self.parse_type("INT64"))

        def get_parent_catalog(path: Sequence[str]) -> Any:
            level = root
            for part in path[:-1]:
                known = (inner for inner in level.catalog if inner.name.lower() == part.lower())
                level = next(known, None) or level.catalog.add(name=part)
            return level

        for path in {tuple(part.lower() for part in path): path for path in paths}.values():
            if (name := catalog.qualify_path(path)) in catalog.tables:
                table = get_parent_catalog(path).table.add(name=name, name_in_catalog=path[-1])
                for column, type_ in catalog.tables[name]:
                    table.column.add(name=column, type=type_, is_writable_column=True)
                for column in catalog.pseudo_columns:
                    table.column.add(name=column, type=self.parse_type(PSEUDO_COLUMNS[column]), is_pseudo_column=True)
        for function in catalog.functions.values():
            get_parent_catalog(function.proto.name_path).custom_function.append(function.proto)
        content = root.SerializeToString()
        if self._registered is None or self._registered[0] != content:
            previous, self._registered = self._registered, None
            if previous:
                self._call_service("UnregisterCatalog", service.UnregisterRequest(registered_id=previous[1]))
            reply = self._call_service("RegisterCatalog", service.RegisterCatalogRequest(simple_catalog=root))
            self._registered = content, service.RegisterResponse.FromString(reply).registered_id
        return self._registered[1]

    def _build_request(self, catalog_id: int) -> Any:
        request = service.AnalyzeRequest(registered_catalog_id=catalog_id)
        request.options.language_options.CopyFrom(self.language)
        request.options.allow_undeclared_parameters = True
        request.options.preserve_column_aliases = True
        request.options.default_timezone = "UTC"
        return request

    def analyze_statement(self, sql: str, catalog_id: int) -> ResolvedNode:
        request = self._build_request(catalog_id)
        request.sql_statement = sql
        for name, type_ in self.parameters.items():
            request.options.query_parameters.add(name=name, type=self.parse_type(type_))
        return ResolvedNode(
            service.AnalyzeResponse.FromString(self._call_service("Analyze", request)).resolved_statement
        )

    def analyze_expression(self, sql: str, catalog_id: int, columns: Columns) -> ResolvedNode:
        request = self._build_request(catalog_id)
        request.sql_expression = sql
        for name, type_ in columns:
            request.options.expression_columns.add(name=name, type=type_)
        return ResolvedNode(
            service.AnalyzeResponse.FromString(self._call_service("Analyze", request)).resolved_expression
        )


def build_user_function(statement: ResolvedNode, path: Sequence[str], *, trace_body: bool) -> UserFunction:
    """Return the function that the CREATE FUNCTION `statement` defines, under the name `path`."""
    proto = function_pb2.FunctionProto(name_path=path, group="UDF", mode="SCALAR", signature=[statement.signature])
    proto.options.supports_safe_error_mode = True
    is_sql = statement.language.upper() == "SQL"
    if is_sql and statement.function_expression is None:
        proto.group = "Templated_SQL_Function"
        proto.parse_resume_location.input = statement.code
        proto.parse_resume_location.allow_resume = True
        proto.templated_sql_function_argument_name.extend(statement.argument_name_list)
    return UserFunction(proto, list(statement.argument_name_list), statement.code if is_sql and trace_body else None)


@cache
def get_analyzer() -> Analyzer:
    """Return the analyzer of this process."""
    return Analyzer()
