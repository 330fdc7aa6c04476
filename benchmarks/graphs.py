"""Generate a compiled Dataform graph of any size, with about 2 KB of SQL per action."""

import random

from benchmarks.queries import QueryGenerator, Table

_LAYERS = ("staging", "core", "finance", "marketing", "product", "reporting")


def _make_target(table: Table) -> dict[str, str]:
    return dict(zip(("database", "schema", "name"), table.name.split("."), strict=True))


def generate_graph(action_count: int, seed: int) -> dict:
    """Return a graph of `action_count` actions. Each reads one to three tables, mostly from the previous layer."""
    rng = random.Random(seed)
    generator = QueryGenerator(rng)
    sources = generator.generate_source_tables(max(3, action_count // 20))
    available_tables = list(sources)
    tables = []
    for index in range(action_count):
        layer = _LAYERS[index * len(_LAYERS) // action_count]
        recent_tables = available_tables[-max(10, action_count // 4) :]
        inputs = {
            table.name: table for table in (rng.choice(recent_tables) for _ in range(rng.choice((1, 1, 2, 2, 3))))
        }
        query, table = generator.generate_query(f"acme.{layer}.model_{index}", list(inputs.values()))
        kind = rng.choice(("table", "table", "view"))
        available_tables.append(table)
        tables.append(
            {
                "type": kind,
                "enumType": kind.upper(),
                "target": _make_target(table),
                "canonicalTarget": _make_target(table),
                "query": query,
                "dependencyTargets": [_make_target(source) for source in inputs.values()],
                "fileName": f"definitions/{layer}/model_{index}.sqlx",
                "tags": [layer],
            }
        )
    return {
        "projectConfig": {"defaultDatabase": "acme", "defaultSchema": "core", "defaultLocation": "US"},
        "tables": tables,
        "declarations": [
            {"target": _make_target(source), "canonicalTarget": _make_target(source)} for source in sources
        ],
        "graphErrors": {},
        "dataformCoreVersion": "3.0.62",
    }
