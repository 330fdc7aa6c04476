import pytest
from hypothesis import given
from hypothesis import strategies as st

from bq_lineage.masking.modes import mask_error, mask_sql


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT 'a', \"b\", r'\\d', b'''c'd''', \"\"\"e\nf\"\"\"", "SELECT '?', '?', r'?', b'?', '?'"),
        ("SELECT 'it\\'s' AS x", "SELECT '?' AS x"),
        ("SELECT 1 -- it's Ann\n# Bo\n/* Cy */ FROM t", "SELECT 1 -- ?\n# ?\n/* ? */ FROM t"),
        (
            "WHERE a = 12345 AND b = 51.5074 AND c = 0x1F2 AND d = -98765",
            "WHERE a = ? AND b = ?.? AND c = ? AND d = -?",
        ),
        ("SELECT a-123456, .123456 GROUP BY 1, 2 LIMIT 100", "SELECT a-?, .? GROUP BY 1, 2 LIMIT 100"),
        ("FROM my-project-123456.ds.events_20260101, ds.20260101", None),
        ("FROM `p-123456.d.it's -- 1234567`, [p-123456:d.t]", None),
        ("WHERE name = 'Ann Smi", "WHERE name = '?'"),
        ("SELECT 1 /* Ann", "SELECT 1 /* ? */"),
        ("WHERE name = 'O'Brien' AND mail = 'ann@example.com'", "WHERE name = '?'"),
        ("WHERE a = 'the Lees' house' AND mail LIKE '%ann%'", "WHERE a = '?'"),
        ("WHERE a = 'L'Or' AND phone = '+44 20 7946'", "WHERE a = '?'"),
        ("WHERE a = 'Lees'' AND mail LIKE '%ann%'", "WHERE a = '?''?'"),
        ("WHERE d = DATE'2026-01-01' AND a LIKE'b'", "WHERE d = DATE'?' AND a LIKE'?'"),
        ("SELECT `a, 'Ann'", "SELECT `a, '?'"),
        ("SELECT 'a'AS x, ''", "SELECT '?'AS x, '?'"),
    ],
)
def test_literals_mode_masks_strings_long_numbers_and_comments_and_keeps_names(sql, expected):
    assert mask_sql(sql, "literals") == (expected or sql)


@pytest.mark.parametrize(
    "sql",
    [
        "DECLARE api_key STRING DEFAULT 'HUSH9'",
        "DECLARE a, db_password STRING DEFAULT CONCAT('x', 'HUSH9');",
        "SELECT 1; SET my_key = FROM_BASE64('HUSH9')",
        "CREATE TEMP FUNCTION salt() AS ('HUSH9')",
        "SELECT 'HUSH9' AS accessToken",
        "UPDATE t SET password = 'HUSH9' WHERE true",
        "SELECT 1 FROM t WHERE token IN ('x', 'HUSH9')",
        "SELECT f(client_secret => b'HUSH9')",
        "SELECT AEAD.DECRYPT_STRING(FROM_BASE64('HUSH9'), c, '')",
        "SELECT KEYS.KEYSET_CHAIN('gcp-kms://k', b'HUSH9')",
        "OPTIONS(user_defined_context = [('api_key', 'HUSH9')])",
        "SELECT '-----BEGIN PRIVATE KEY-----\\nHUSH9\\n-----END PRIVATE KEY-----'",
        'SELECT \'{"password": "two HUSH9"}\'',
        "SELECT 'postgres://ann:HUSH9@db/x'",
        "SELECT 'https://ann:a@HUSH9@localhost/x'",
        "SELECT 'host=db password=HUSH9 port=1'",
        "SELECT 'https://storage.googleapis.com/b/o?X-Goog-Signature=HUSH9'",
        "SELECT 'https://hooks.slack.com/services/T0/B0/HUSH9'",
        "SELECT 'Bearer abcdHUSH9'",
        "SELECT 'ghp_" + "a" * 30 + "HUSH9'",
        "SELECT 1 -- password: HUSH9",
        "SELECT 1 -- the password is HUSH9",
        "-- DECLARE token STRING DEFAULT 'HUSH9';",
        "EXECUTE IMMEDIATE \"SELECT 1 FROM t WHERE secret = 'HUSH9'\"",
        "CREATE FUNCTION f() RETURNS STRING LANGUAGE js AS '''const apiKey = \"HUSH9\"; return 1'''",
        "GRANT `roles/viewer` ON TABLE t TO 'user:HUSH9@example.com'",
        "UPDATE t SET password = 'a' || 'HUSH9' WHERE true",
        "SELECT 1 FROM t WHERE 'HUSH9' = u.password",
        "INSERT t (login, password, role) VALUES ('a', 'HUSH9', 'b')",
        "SELECT IF(env = 'prod', 'HUSH9', 'b') AS api_key",
        "SELECT CAST('HUSH9' AS BYTES) AS secret_key",
        "SELECT CASE WHEN a THEN 'HUSH9' END AS api_key",
        "SELECT STRUCT('Authorization' AS name, 'HUSH9' AS value)",
        "SELECT CONCAT('https://example.com/x?api_key=', 'HUSH9')",
        "SELECT 'Bearer ' || 'HUSH9'",
        "SELECT 'postgres://ann:HUSH9/a#b@localhost/x'",
        "SELECT 'AccountName=a;AccountKey=HUSH9=='",
        "SELECT 1 /* password=HUSH9*/ FROM t",
        "UPDATE t SET token = IFNULL(token, 'HUSH9') WHERE true",
        'SELECT \'{"password": "a\\\\"HUSH9"}\'',
        "SELECT 'Authorization: Token HUSH9'",
        "SELECT 'İİİİ', İ; DECLARE secret STRING DEFAULT 'HUSH9",
    ],
)
def test_secrets_mode_masks_credentials(sql):
    masked = mask_sql(sql, "secrets")
    assert "HUSH9" not in masked
    assert masked.startswith(sql[:6])
    assert mask_sql(masked, "secrets") == masked


def test_secrets_mode_masks_numeric_secret():
    sql = "DECLARE salt INT64 DEFAULT 8675309; SELECT 8675309"
    assert mask_sql(sql, "secrets") == "DECLARE salt INT64 DEFAULT ?; SELECT 8675309"


@pytest.mark.parametrize(
    "sql",
    [
        "SELECT value FROM UNNEST(params) WHERE key = 'page_location' -- the page's address",
        "SELECT token_count, 'Basic plan' AS secretary FROM t WHERE a.token = b.token AND kind = 'x'",
        "DECLARE day DATE DEFAULT '2026-01-01'; EXPORT DATA OPTIONS(uri='gs://b/x/*.csv') AS SELECT @p.x, 1234567",
        "SELECT 'https://example.com/docs?page=2'",
        "SELECT uses_transient_token = 'Yes', has_password = 1, token != '' FROM t",
        "DECLARE max_tokens INT64 DEFAULT 100000; DECLARE date_key INT64 DEFAULT 20260101",
        "DECLARE partition_key STRING DEFAULT 'day'",
        "SELECT 1 FROM t WHERE account_key = 'unknown' AND visa_key = 'b1' AND basalt = 'grey'",
        "CREATE TEMP FUNCTION param_by_key(k STRING) AS (CONCAT('p_', k))",
        "SELECT JSON_VALUE(body, '$.auth.token') AS token",
        "SELECT (SELECT value FROM UNNEST(params) WHERE key = 'session') AS session_token",
        "SELECT REGEXP_EXTRACT(url, r'[?&]token=([^&]+)') AS token FROM t WHERE url LIKE '%?code=%'",
        "SELECT 'Basic Information' -- token: the id of a session",
        "SELECT 'abfss://raw@acme.dfs.core.windows.net/orders', 'hf_monthly_revenue_by_region'",
        "SELECT 'a', 'b' AS kind, 'token', c",
    ],
)
def test_secrets_mode_keeps_sql_without_credentials_unchanged(sql):
    assert mask_sql(sql, "secrets") == sql


def test_secrets_mode_keeps_string_and_comment_delimiters():
    sql = r"""SELECT /* password=a*/ '{\"token\": \"b\"}' FROM t"""
    assert mask_sql(sql, "secrets") == r"""SELECT /* password=?*/ '{\"token\": \"?\"}' FROM t"""


def test_omit_mode_removes_text_and_verbatim_mode_keeps_it():
    assert mask_sql("SELECT 'a'", "omit") is None
    assert mask_sql("SELECT 'a'", "verbatim") == "SELECT 'a'"
    assert "Ann" not in mask_error("Ann", "omit")
    assert mask_error("Bad value: 'a'", "verbatim") == "Bad value: 'a'"


@given(st.text("ab '\"`\\\n#-/*;1"), st.sampled_from(["'", '"', "'''", '"""']), st.integers(0, 60))
def test_literals_mode_masks_value_at_any_truncation_length(text, quote, length):
    value = (text + "HUSH" + text).replace("\\", "\\\\").replace(quote[0], "\\" + quote[0])
    sql = f"SELECT {quote}{value}{quote} FROM t"
    assert "HUSH" not in mask_sql(sql, "literals") + mask_sql(sql[:length], "literals")
