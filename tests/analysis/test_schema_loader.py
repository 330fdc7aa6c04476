from bq_lineage.analysis.schema_loader import SchemaLoader
from bq_lineage.model import Dataset, Schema, SchemaField

FIRST, SECOND, MISSING = (Dataset("bigquery", f"p.d.{name}") for name in ("first", "second", "missing"))
SCHEMA = Schema((SchemaField("x", "INT64"),))


def test_analysis_repeats_until_nothing_new_is_fetched_and_requests_each_table_once():
    requests = []

    def fetch_schemas(tables):
        requests.append(tables)
        return {table: SCHEMA for table in tables if table != MISSING}

    loader = SchemaLoader({}, fetch_schemas)

    def analyze(new_schemas):
        # The need for SECOND is discovered only after the schema of FIRST is known.
        return set(loader.schemas), [MISSING, SECOND if FIRST in loader.schemas else FIRST]

    assert loader.run_analysis(analyze) == {FIRST, SECOND}
    assert requests == [[FIRST, MISSING], [SECOND]]
