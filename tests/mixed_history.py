"""Generate the job history of a warehouse that several tools share, with the lineage that each job must report.

Each workload starts at a random time, so some of them span the boundary between two hours.
"""

import random
from typing import NamedTuple

from tests.fakes.bigquery import build_table_reference
from tests.history import PROJECT, build_job, build_query_job, build_script_jobs

SECONDS_PER_HOUR = 3600
HOURS_PER_WEEK = 168
ORDERS, RETURNS, RATES, EVENTS = (f"acme-raw.shop.{name}" for name in ("orders", "returns", "rates", "events_*"))
PAID_VIEW = "acme-dw.core.paid"
_HIDDEN_DATASET = f"{PROJECT}._{'7c' * 20}"
_STEP_SECONDS = 300


class ExpectedRun(NamedTuple):
    """The lineage of one job. `columns` maps each output column to its DIRECT sources, as `table.column`."""

    output: str
    inputs: set[str]
    columns: dict[str, set[str]]


class Workload:
    """One execution of a pipeline. `expected_runs` has an entry, by job id, for each job that must be reported."""

    def __init__(self, rng, start_seconds):
        self.rng = rng
        self.jobs = []
        self.expected_runs = {}
        # The source changes between executions, which shows if a job is matched with another execution's writer.
        self.source = rng.choice((ORDERS, RETURNS))
        self._next_start_seconds = start_seconds
        self._last_job_id = None

    def generate_hex(self, length=32):
        return f"{self.rng.getrandbits(4 * length):0{length}x}"

    def _add_jobs(self, build, *arguments, **options):
        self._last_job_id = f"job_{self.generate_hex(20)}"
        jobs = build(self._last_job_id, *arguments, start_offset_seconds=self._next_start_seconds, **options)
        self._next_start_seconds += _STEP_SECONDS
        self.jobs += jobs if isinstance(jobs, list) else [jobs]
        return self.jobs[-1]

    def add_query(self, *arguments, **options):
        return self._add_jobs(build_query_job, *arguments, **options)

    def add_script(self, sql, steps):
        self._add_jobs(build_script_jobs, sql, steps)

    def add_load(self, uri, table):
        self._add_jobs(build_job, "load", {"sourceUris": [uri], "destinationTable": build_table_reference(table)})

    def add_copy(self, sources, table):
        source_tables = [build_table_reference(source) for source in sources]
        self._add_jobs(
            build_job, "copy", {"sourceTables": source_tables, "destinationTable": build_table_reference(table)}
        )

    def add_extract(self, table, uri):
        self._add_jobs(build_job, "extract", {"sourceTable": build_table_reference(table), "destinationUris": [uri]})

    def expect_run(self, output, inputs, **columns):
        """Record the lineage of the last job. Each of `columns` has one source."""
        sources = {name: {source} for name, source in columns.items()}
        self.expected_runs[self._last_job_id] = ExpectedRun(output, set(inputs), sources)


def _build_merge(target, staging):
    return (
        f"merge into `{target}` as dest using (select * from `{staging}`) as src on src.id = dest.id\n"
        "when not matched then insert (`id`, `total`) values (`id`, `total`)"
    )


def run_dataform(workload):
    target = "acme-dw.core.daily"
    sql = f"create or replace table `{target}` as select day, sum(amount) as total from `{workload.source}` group by 1"
    workload.add_script(
        f"BEGIN\n{sql};\nEXCEPTION WHEN ERROR THEN RAISE;\nEND",
        [(sql, "CREATE_TABLE_AS_SELECT", [workload.source], target)],
    )
    workload.expect_run(target, [workload.source], day=f"{workload.source}.day", total=f"{workload.source}.amount")


def run_dbt_merge(workload):
    target = "acme-dw.mart.sales"
    staging = f"{target}__dbt_tmp"
    column = workload.rng.choice(("net", "gross"))
    sql = f"create or replace table `{staging}` as (select id, {column} as total from `{PAID_VIEW}`)"
    workload.add_query(sql, "CREATE_TABLE_AS_SELECT", [ORDERS], staging, views=[PAID_VIEW])
    workload.add_query(_build_merge(target, staging), "MERGE", [staging, target], target)
    workload.expect_run(target, [PAID_VIEW], id=f"{PAID_VIEW}.id", total=f"{PAID_VIEW}.{column}")
    workload.add_query(f"drop table if exists `{staging}`", "DROP_TABLE", [], staging)


def run_dbt_overwrite(workload):
    target = "acme-dw.mart.visits"
    staging = f"{target}__dbt_tmp{workload.rng.randrange(10**11, 10**12)}"
    latest_day = f"select max(day) from `{RATES}`"
    create = f"create or replace table `{staging}` as (select id, hits as total from `{EVENTS}` where day >= latest)"
    shards = [EVENTS.replace("*", day) for day in ("20260301", "20260302")]
    # The variable is declared in one script, and the next script reads the staging table.
    workload.add_script(
        f"declare latest date default ({latest_day});\n{create}",
        [(latest_day, "SELECT", [RATES]), (create, "CREATE_TABLE_AS_SELECT", shards, staging)],
    )
    steps = [(_build_merge(target, staging), "MERGE", [staging, target], target)]
    steps.append((f"drop table if exists `{staging}`", "DROP_TABLE", [], staging))
    workload.add_script(";\n".join(step[0] for step in steps), steps)
    workload.expect_run(target, [EVENTS, RATES], id=f"{EVENTS}.id", total=f"{EVENTS}.hits")


def run_spark(workload):
    materialized_table = f"acme-dw.scratch._bqc_{workload.generate_hex()}"
    workload.add_query(f"SELECT id FROM `{workload.source}`", "SELECT", [workload.source], materialized_table)
    target = "acme-dw.ml.scores"
    staging = f"{target}{workload.rng.randrange(3 * 10**13, 10**14)}"
    workload.add_load("gs://acme-spark/scores/part-*.parquet", staging)
    workload.add_query(_build_merge(target, staging), "MERGE", [staging, target], target)
    workload.expect_run(target, ["gs://acme-spark/scores"])


def run_beam(workload):
    suffix = workload.generate_hex()
    staging = f"{PROJECT}.beam_temp_dataset_{suffix}.beam_temp_table_{suffix}"
    workload.add_query(f"SELECT id FROM `{workload.source}`", "SELECT", [workload.source], staging)
    workload.add_extract(staging, "gs://acme-beam/read/*.avro")
    workload.expect_run("gs://acme-beam/read", [workload.source], id=f"{workload.source}.id")
    staging_tables = [f"acme-dw.ml.beam_bq_job_LOAD_enrich_{suffix}_{index}" for index in range(2)]
    for index, table in enumerate(staging_tables):
        workload.add_load(f"gs://acme-beam/write{index}/*.avro", table)
    workload.add_copy(staging_tables, "acme-dw.ml.enriched")
    workload.expect_run("acme-dw.ml.enriched", ["gs://acme-beam/write0", "gs://acme-beam/write1"])


def run_sqlmesh(workload):
    target = "acme-dw.sqlmesh__mart.mart__costs__1234567890"
    staging = f"acme-dw.sqlmesh__mart.__temp_mart__costs__1234567890_{workload.generate_hex(8)}"
    workload.add_query(f"CREATE TABLE IF NOT EXISTS `{staging}` (id INT64, total INT64)", "CREATE_TABLE", [], staging)
    insert = f"INSERT `{staging}` SELECT id, cost FROM `{workload.source}`"
    workload.add_query(insert, "INSERT", [workload.source, staging], staging)
    workload.add_query(_build_merge(target, staging), "MERGE", [staging, target], target)
    workload.expect_run(target, [workload.source], id=f"{workload.source}.id", total=f"{workload.source}.cost")


def run_airbyte(workload):
    raw_table = "acme-raw.airbyte_internal.crm_raw__stream_leads"
    target = "acme-raw.crm.leads"
    staging = f"{target}_airbyte_tmp"
    workload.add_query(f"CREATE OR REPLACE TABLE `{staging}` (id STRING)", "CREATE_TABLE", [], staging)
    insert = f"INSERT `{staging}` (id) SELECT JSON_VALUE(_airbyte_data, '$.id') FROM `{raw_table}`"
    workload.add_query(insert, "INSERT", [raw_table, staging], staging)
    rename = workload.add_query(f"ALTER TABLE `{staging}` RENAME TO `leads`", "ALTER_TABLE", [], staging)
    rename["statistics"]["query"]["ddlTargetTable"] = build_table_reference(staging)
    rename["statistics"]["query"]["ddlDestinationTable"] = build_table_reference(target)
    workload.expect_run(target, [raw_table], id=f"{raw_table}._airbyte_data")


def run_procedure(workload):
    target = "acme-dw.mart.converted"
    staging = f"acme-dw.work.batch_{workload.generate_hex(6)}"
    create = (
        f"CREATE TABLE `{staging}` AS SELECT s.id, `acme-dw`.lib.convert(s.amount) AS total FROM `{workload.source}` s"
    )
    steps = [
        (create, "CREATE_TABLE_AS_SELECT", [workload.source, RATES], staging),
        (f"INSERT `{target}` (id, total) SELECT id, total FROM `{staging}`", "INSERT", [staging, target], target),
        (f"DROP TABLE `{staging}`", "DROP_TABLE", [], staging),
    ]
    workload.add_script("CALL `acme-dw`.lib.refresh(7)", steps)
    workload.expect_run(target, [workload.source, RATES], id=f"{workload.source}.id", total=f"{workload.source}.amount")


def run_session(workload):
    session_prefix = "_".join(workload.generate_hex(length) for length in (8, 4, 4, 4, 12))
    first_table, second_table = (f"{_HIDDEN_DATASET}._{session_prefix}_{name}" for name in ("peaks", "ranked"))
    sql = f"CREATE TEMP TABLE peaks AS SELECT id, MAX(amount) AS peak FROM `{workload.source}` GROUP BY id"
    workload.add_query(sql, "CREATE_TABLE_AS_SELECT", [workload.source], first_table)
    sql = "CREATE TEMP TABLE ranked AS SELECT * FROM peaks"
    workload.add_query(sql, "CREATE_TABLE_AS_SELECT", [first_table], second_table)
    target = "acme-dw.mart.peaks"
    sql = f"CREATE OR REPLACE TABLE `{target}` AS SELECT * FROM _SESSION.ranked"
    workload.add_query(sql, "CREATE_TABLE_AS_SELECT", [second_table], target)
    workload.expect_run(target, [workload.source], id=f"{workload.source}.id", peak=f"{workload.source}.amount")
    for job in workload.jobs:
        job["statistics"]["sessionInfo"] = {"sessionId": session_prefix}


def run_cached_query(workload):
    result_table = f"{_HIDDEN_DATASET}.anon{workload.generate_hex(40)}"
    sql = f"SELECT id AS paid_id FROM `{PAID_VIEW}`"
    if workload.rng.random() < 0.5:
        workload.add_query(sql, "SELECT", [ORDERS], result_table, views=[PAID_VIEW])
    workload.add_query(sql, "SELECT", [], result_table)["statistics"]["query"]["cacheHit"] = True
    workload.add_extract(result_table, "gs://acme-out/paid.csv")
    workload.expect_run("gs://acme-out/paid.csv", [PAID_VIEW], paid_id=f"{PAID_VIEW}.id")
    workload.add_copy([result_table], "acme-dw.mart.paid_copy")
    workload.expect_run("acme-dw.mart.paid_copy", [PAID_VIEW], paid_id=f"{PAID_VIEW}.id")


PIPELINES = (
    run_dataform,
    run_dbt_merge,
    run_dbt_overwrite,
    run_spark,
    run_beam,
    run_sqlmesh,
    run_airbyte,
    run_procedure,
    run_session,
    run_cached_query,
)


def generate_workloads(seed, hour_count=HOURS_PER_WEEK, interval_hours=1):
    """Yield one execution of each of `PIPELINES` every `interval_hours`. Executions of one pipeline do not overlap."""
    rng = random.Random(seed)
    for hour in range(0, hour_count, interval_hours):
        for run_pipeline in PIPELINES:
            workload = Workload(rng, (hour + 0.5) * SECONDS_PER_HOUR + rng.uniform(0, 1800))
            run_pipeline(workload)
            yield workload
