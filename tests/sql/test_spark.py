import pytest

from bq_lineage.names import format_dataset
from bq_lineage.sql.spark import SparkSqlSession


def format_datasets(datasets):
    return " ".join(
        sorted(format_dataset(dataset).removeprefix("hive:").removeprefix("default.") for dataset in datasets)
    )


@pytest.mark.parametrize(
    ("sql", "expected_inputs"),
    [
        ("SELECT * FROM Sales.Orders o JOIN `spark_catalog`.crm.people p USING (id);", "crm.people sales.orders"),
        ("SELECT * FROM lake.sales.orders", "lake.sales.orders"),
        ("WITH used AS (SELECT * FROM a), idle AS (SELECT * FROM b) SELECT * FROM Used", "a"),
        ("WITH a AS (SELECT * FROM a) SELECT * FROM a", "a"),
        ("SELECT * FROM (WITH a AS (SELECT * FROM b) SELECT * FROM a) x JOIN a", "a b"),
        ("WITH RECURSIVE r AS (SELECT 1 FROM a UNION ALL SELECT 1 FROM r) SELECT * FROM r", "a"),
        ("SELECT /*+ BROADCAST(x) */ * FROM a x LATERAL VIEW explode(x.items) i AS item", "a"),
        ("SELECT (SELECT max(x) FROM b) FROM a WHERE EXISTS (SELECT 1 FROM c)", "a b c"),
        ("SELECT * FROM range(10), explode(array(1)), VALUES (1) v", ""),
        ("SELECT * FROM delta.`gs://lake/Orders.v2` VERSION AS OF 3", "gs://lake/Orders.v2"),
        ("SELECT * FROM json.events", "json.events"),
        ("SELECT * FROM IDENTIFIER('sales.orders')", "sales.orders"),
        ("TABLE sales.orders", "sales.orders"),
        ("USE sales; SELECT * FROM orders JOIN crm.people", "crm.people sales.orders"),
        ("USE CATALOG lake; SELECT * FROM sales.orders", "lake.sales.orders"),
        ("CREATE TEMP VIEW v AS SELECT * FROM a; SELECT * FROM V JOIN db.v", "a db.v"),
        ("CREATE GLOBAL TEMP VIEW v AS SELECT * FROM a; SELECT * FROM global_temp.v", "a"),
        ("CREATE TEMPORARY VIEW v USING csv OPTIONS (path 'gs://in/x/*.csv'); SELECT * FROM v", "gs://in/x"),
        ("CACHE TABLE v AS SELECT * FROM a; SELECT * FROM v", "a"),
        ("CREATE TEMP VIEW v AS SELECT * FROM a; DROP VIEW v; SELECT * FROM v", "v"),
        ("MSCK REPAIR TABLE a; REFRESH TABLE a; SET x=1; CREATE DATABASE d; DESCRIBE a", ""),
        pytest.param(" UNION ALL ".join(["SELECT 1 FROM a"] * 3000), "a", id="long union"),
    ],
)
def test_query_inputs_are_persistent_tables(sql, expected_inputs):
    flows, result, unresolved, _ = SparkSqlSession().analyze_sql(sql)
    assert (flows, format_datasets(result.inputs), result.is_complete, unresolved) == ((), expected_inputs, True, ())


@pytest.mark.parametrize(
    ("sql", "expected_writes"),
    [
        ("INSERT OVERWRITE TABLE t PARTITION (d='1') SELECT * FROM a", [("t", "a", "OVERWRITE")]),
        ("WITH c AS (SELECT * FROM a) INSERT INTO t (x) SELECT * FROM c", [("t", "a", None)]),
        ("INSERT INTO IDENTIFIER('db.t') SELECT * FROM a", [("db.t", "a", None)]),
        ("INSERT INTO t TABLE a", [("t", "a", None)]),
        (
            "FROM a INSERT INTO TABLE t SELECT x WHERE x IN (SELECT x FROM b) INSERT OVERWRITE TABLE u SELECT y",
            [("t", "a b", None), ("u", "a", "OVERWRITE")],
        ),
        ("INSERT OVERWRITE DIRECTORY 'gs://o/x' USING parquet SELECT * FROM a", [("gs://o/x", "a", "OVERWRITE")]),
        ("MERGE INTO t USING a ON t.x = a.x WHEN MATCHED THEN UPDATE SET *", [("t", "a", None)]),
        ("DELETE FROM t WHERE x IN (SELECT x FROM a)", [("t", "a", None)]),
        ("UPDATE t SET x = 1", [("t", "", None)]),
        ("CREATE TABLE t USING delta LOCATION 'gs://o/t' AS SELECT * FROM a", [("t", "a", "CREATE")]),
        ("CREATE OR REPLACE VIEW t AS SELECT * FROM a", [("t", "a", "OVERWRITE")]),
        ("CREATE EXTERNAL TABLE t (x INT) STORED AS ORC LOCATION 'gs://in/t'", [("t", "gs://in/t", "CREATE")]),
        ("CREATE TABLE t LIKE a", [("t", "", "CREATE")]),
        ("CREATE TABLE t SHALLOW CLONE a", [("t", "a", "CREATE")]),
        ("LOAD DATA INPATH 'gs://in/t' INTO TABLE t", [("t", "gs://in/t", None)]),
        ("ALTER TABLE a RENAME TO t", [("t", "a", "RENAME")]),
        ("ALTER TABLE t DROP PARTITION (d='1')", [("t", "", "ALTER")]),
        ("TRUNCATE TABLE t; DROP TABLE u", [("t", "", "TRUNCATE"), ("u", "", "DROP")]),
    ],
)
def test_each_write_has_only_its_own_inputs(sql, expected_writes):
    flows, _, unresolved, _ = SparkSqlSession().analyze_sql(sql)
    assert [
        (format_datasets([flow.output]), format_datasets(flow.inputs), flow.lifecycle_change) for flow in flows
    ] == expected_writes
    assert not unresolved


@pytest.mark.parametrize(
    ("sql", "expected_inputs", "expected_message"),
    [
        ("SELECT * FROM a JOIN ${db}.t", "a", "sources are unknown"),
        ("SELECT * FROM a JOIN read_files('x')", "a", "sources are unknown"),
        ("SELECT * FROM global_temp.v", "", "sources are unknown"),
        ("CREATE TEMP VIEW v USING jdbc OPTIONS (dbtable 'x'); SELECT * FROM v", "", "sources are unknown"),
        ("INSERT INTO IDENTIFIER(:t) SELECT * FROM a", "", "run time"),
        ("SELECT 'hunter2' FROM FROM", "", "could not be parsed"),
        ("SELECT 'hunter2", "", "never closed"),
        ("CALL lake.system.expire('hunter2')", "", "not supported"),
        pytest.param("SELECT " + "(" * 30_000, "", "nested deeper", id="deep"),
        pytest.param("SELECT " + "NOT " * 30_000 + "x", "", "could not be parsed", id="deep without brackets"),
        pytest.param("SELECT * FROM a" + " JOIN a" * 30_000, "", "joins", id="many joins"),
        pytest.param("SELECT * FROM a" + " JOIN a" * 40, "", "could not be parsed", id="backtracking"),
        pytest.param("SELECT 1" + " " * 2**21, "", "longer than", id="long"),
    ],
)
def test_unresolved_statement_is_reported_without_literals(sql, expected_inputs, expected_message, caplog):
    flows, result, (unresolved,), _ = SparkSqlSession().analyze_sql(sql)
    assert (flows, format_datasets(result.inputs), result.is_complete) == ((), expected_inputs, False)
    assert expected_message in unresolved.message
    assert "hunter2" not in unresolved.message + caplog.text


def test_invalid_statement_does_not_affect_other_statements():
    flows, _, (unresolved,), _ = SparkSqlSession().analyze_sql(
        "SELECT 1;\nSELECT FROM FROM;\nINSERT INTO t SELECT * FROM a"
    )
    assert (len(flows), unresolved.line, unresolved.statement_index) == (1, 2, 1)


def test_unparsed_temporary_view_is_not_resolved_as_table():
    result = (
        SparkSqlSession()
        .analyze_sql("CREATE OR REPLACE TEMP VIEW v AS SELECT FROM FROM; SELECT * FROM v JOIN a")
        .result
    )
    assert (format_datasets(result.inputs), result.is_complete) == ("a", False)
