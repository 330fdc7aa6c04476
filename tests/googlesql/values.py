"""The values that the tracer computes: columns with their types and sources."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from functools import reduce
from typing import Any, NamedTuple

from zetasql.wasi._pb2.zetasql.public import type_pb2

from tests.googlesql.analyzer import TypeProto

Sources = frozenset[str]
"""Source columns, each as `project.dataset.table:dotted.path`."""
NO_SOURCES: Sources = frozenset()


class TracedValue(NamedTuple):
    """The sources of a value. A struct has only `fields`, and an array is treated as its element."""

    direct: Sources = NO_SOURCES
    indirect: Sources = NO_SOURCES
    fields: tuple[TracedValue, ...] = ()

    def flatten(self) -> TracedValue:
        return merge_values(member.flatten() for member in self.fields) if self.fields else self

    def get_all_sources(self) -> Sources:
        flat = self.flatten()
        return flat.direct | flat.indirect

    def get_field(self, index: int) -> TracedValue:
        return self.fields[index] if self.fields else self

    def add_indirect_sources(self, sources: Sources) -> TracedValue:
        return merge_pair(self, TracedValue(indirect=sources)) if sources else self


def merge_pair(left: TracedValue, right: TracedValue) -> TracedValue:
    if width := len(left.fields) or len(right.fields):
        return TracedValue(
            fields=tuple(merge_pair(left.get_field(index), right.get_field(index)) for index in range(width))
        )
    return TracedValue(left.direct | right.direct, left.indirect | right.indirect)


def merge_values(values: Iterable[TracedValue]) -> TracedValue:
    return reduce(merge_pair, values, TracedValue())


def get_struct_fields(type_: TypeProto) -> list[tuple[str, TypeProto]]:
    """Return the fields of a struct, or of an array's struct element."""
    while type_.type_kind == type_pb2.TYPE_ARRAY:
        type_ = type_.array_type.element_type
    return [(member.field_name, member.field_type) for member in type_.struct_type.field]


def get_shape(type_: TypeProto) -> tuple[Any, ...]:
    return tuple(get_shape(inner) for _, inner in get_struct_fields(type_))


def format_type(type_: TypeProto) -> str:
    if type_.type_kind == type_pb2.TYPE_ARRAY:
        return f"ARRAY<{format_type(type_.array_type.element_type)}>"
    if type_.type_kind == type_pb2.TYPE_RANGE:
        return f"RANGE<{format_type(type_.range_type.element_type)}>"
    if type_.type_kind == type_pb2.TYPE_STRUCT:
        inner = (f"`{name}` {format_type(t)}" if name else format_type(t) for name, t in get_struct_fields(type_))
        return f"STRUCT<{', '.join(inner)}>"
    name: str = type_pb2.TypeKind.Name(type_.type_kind).removeprefix("TYPE_")
    return "FLOAT64" if name == "DOUBLE" else name


def make_column_value(path: str, type_: TypeProto) -> TracedValue:
    if inner := get_struct_fields(type_):
        return TracedValue(fields=tuple(make_column_value(f"{path}.{name}", t) for name, t in inner))
    return TracedValue(frozenset([path]))


class OutputColumn(NamedTuple):
    name: str
    type: TypeProto
    value: TracedValue

    @property
    def direct_sources(self) -> Sources:
        """The DIRECT sources."""
        return self.value.flatten().direct

    def iter_leaves(self) -> Iterator[OutputColumn]:
        """Yield the scalar fields."""
        inner = get_struct_fields(self.type)
        if not inner:
            yield self
        for index, (name, type_) in enumerate(inner):
            path = f"{self.name}.{name or f'_field_{index + 1}'}"
            yield from OutputColumn(path, type_, self.value.get_field(index)).iter_leaves()


class StatementLineage(NamedTuple):
    kind: str
    target: str | None
    tables: frozenset[str]
    columns: list[OutputColumn]
    row_sources: Sources
    """The columns that filter, join, group or sort every row."""
