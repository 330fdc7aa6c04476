"""Correct the project and the letter case of a table name in SQL with the tables that the job's record lists."""

from collections.abc import Iterable

from bq_lineage import names
from bq_lineage.model import Dataset


class ListedNames:
    """The tables in a job's record, which have the names under which BigQuery stores them.

    `default_projects` are the projects in which BigQuery may have resolved a `dataset.table` name.
    """

    def __init__(self, tables: Iterable[Dataset], default_projects: Iterable[str]) -> None:
        self._tables = set(tables)
        self._default_projects = list(default_projects)
        self._tables_by_lower_name: dict[str, list[Dataset]] = {}
        for table in self._tables:
            self._tables_by_lower_name.setdefault(table.name.lower(), []).append(table)

    def correct_name(self, table: Dataset, part_count: int) -> Dataset:
        """Return the listed table that `table` refers to, or else `table`. The SQL named it with `part_count` parts."""
        if table in self._tables:
            return table
        project, dataset_id, table_id = names.split_table_name(table)
        for candidate_project in (project, *self._default_projects) if part_count == 2 else (project,):
            candidate = names.make_table_dataset(candidate_project, dataset_id, table_id)
            matches = self._find_matches(candidate)
            if candidate in matches:
                return candidate
            if matches:
                return matches.pop() if len(matches) == 1 else table
        return table

    def _find_matches(self, table: Dataset) -> set[Dataset]:
        """Return the listed spellings of `table`. For a wildcard table, they come from the tables that it matches."""
        lower_name = table.name.lower()
        if not lower_name.endswith("*"):
            return set(self._tables_by_lower_name.get(lower_name, ()))
        prefix = lower_name[:-1]
        shards = (shard for shard in self._tables if shard.name.lower().startswith(prefix))
        return {table._replace(name=f"{shard.name[: len(prefix)]}*") for shard in shards}
