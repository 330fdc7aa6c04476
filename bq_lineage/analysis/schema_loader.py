"""Fetch the schemas and routines that an analysis turns out to need, and repeat the analysis with them."""

from collections.abc import Callable, Iterable, Mapping, Set
from typing import TypeVar

from bq_lineage.model import Dataset, RoutineDefinition, Schema

SchemasByTable = Mapping[Dataset, Schema]
SchemaFetcher = Callable[[Iterable[Dataset]], SchemasByTable]
RoutineFetcher = Callable[[Iterable[str]], Mapping[str, RoutineDefinition]]

_Result = TypeVar("_Result")


class SchemaLoader:
    """The initial `schemas`, plus those that `fetch_schemas` has returned. Each table is requested at most once."""

    def __init__(
        self, schemas: SchemasByTable, fetch_schemas: SchemaFetcher | None, fetch_routines: RoutineFetcher | None = None
    ) -> None:
        self.schemas = dict(schemas)
        self.deferred_tables: Set[Dataset] = frozenset()
        """Tables that must not be requested yet."""
        self._fetch_schemas = fetch_schemas
        self._requested_tables: set[Dataset] = set()
        self.routines: dict[str, RoutineDefinition] = {}
        """The routines that `fetch_routines` has returned. Each is requested at most once."""
        self._fetch_routines = fetch_routines
        self._requested_routines: set[str] = set()

    def run_analysis(self, analyze: Callable[[SchemasByTable], tuple[_Result, Iterable[Dataset | str]]]) -> _Result:
        """Call `analyze` until no more of its missing schemas can be fetched, and return its last result.

        `analyze` receives the schemas that were fetched since its previous call. It returns its result and the tables
        and routine names that it lacked, which are known only after the SQL has been analyzed.
        """
        new_schemas: SchemasByTable = {}
        while True:
            result, missing_keys = analyze(new_schemas)
            missing_keys = set(missing_keys) if self._fetch_schemas else ()
            new_schemas = self._fetch_new_schemas(key for key in missing_keys if isinstance(key, Dataset))
            new_routines = self._fetch_new_routines({key for key in missing_keys if isinstance(key, str)})
            if not (new_schemas or new_routines):
                return result

    def _fetch_new_routines(self, routine_names: set[str]) -> Mapping[str, RoutineDefinition]:
        new_names = sorted(routine_names - self._requested_routines)
        self._requested_routines.update(new_names)
        new_routines = self._fetch_routines(new_names) if new_names and self._fetch_routines else {}
        self.routines.update(new_routines)
        return new_routines

    def _fetch_new_schemas(self, tables: Iterable[Dataset]) -> SchemasByTable:
        if self._fetch_schemas is None:
            return {}
        new_tables = sorted(set(tables) - self._requested_tables - self.deferred_tables)
        self._requested_tables.update(new_tables)
        new_schemas = self._fetch_schemas(new_tables) if new_tables else {}
        self.schemas.update(new_schemas)
        return new_schemas
