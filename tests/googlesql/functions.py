"""Templates of BigQuery's literals, operators and functions, by result type and separated by `;`.

`{INT64}` represents an expression of that type, `{T}` one of the result type, and `{ANY}` one of any orderable type.
`{T[]}` is an array of `T`, and `{TYPE}` is the name of the result type.
"""


def _split_templates(texts_by_type: dict[str, str]) -> dict[str, list[str]]:
    """Return the templates of each type. A key of `texts_by_type` lists the types that share its templates."""
    templates: dict[str, list[str]] = {}
    for type_names, text in texts_by_type.items():
        for type_name in type_names.split():
            templates.setdefault(type_name, []).extend(" ".join(template.split()) for template in text.split(";"))
    return templates


LITERALS = _split_templates(
    {
        "INT64": "1; 42; -7; 0x1F",
        "FLOAT64": "1.5; -0.25; 1e3; .5",
        "NUMERIC": "NUMERIC '1.5'; DECIMAL '2'",
        "BIGNUMERIC": "BIGNUMERIC '1.5'",
        "STRING": """'a'; "b"; r'\\d'; '''c'''; 'it\\'s'; 'd' 'e'""",
        "BYTES": "b'a'; RB'b'",
        "BOOL": "TRUE; FALSE",
        "DATE": "DATE '2024-03-01'; CURRENT_DATE; CURRENT_DATE('UTC')",
        "DATETIME": "DATETIME '2024-03-01 10:00:00'; CURRENT_DATETIME()",
        "TIME": "TIME '10:00:00'; CURRENT_TIME()",
        "TIMESTAMP": "TIMESTAMP '2024-03-01 10:00:00'; CURRENT_TIMESTAMP(); CURRENT_TIMESTAMP",
        "JSON": "JSON '[1]'",
        "INTERVAL": "INTERVAL 1 DAY; INTERVAL '1:2' HOUR TO MINUTE",
        "RANGE<DATE>": "RANGE<DATE> '[2024-01-01, 2024-02-01)'",
    }
)

GENERIC_FUNCTIONS = _split_templates(
    {
        "T": """IF({BOOL}, {T}, {T}); IF({BOOL}, NULL, {T}); COALESCE({T}, {T}); IFNULL({T}, {T}); IFERROR({T}, {T});
            CASE WHEN {BOOL} THEN {T} WHEN {BOOL} THEN {T} END; CASE {INT64} WHEN {INT64} THEN {T} ELSE {T} END;
            IF({BOOL}, {T}, ERROR({STRING})); CAST({T} AS {TYPE}); STRUCT({T} AS f, {ANY} AS g).f; ({ANY}, {T})[1];
            WITH(w AS {T}, COALESCE(w, {T}))"""
    }
)["T"]
ELEMENT_FUNCTIONS = _split_templates(
    {"T": "({T[]})[OFFSET(0)]; ({T[]})[SAFE_ORDINAL({INT64})]; ({T[]})[{INT64}]; ARRAY_FIRST({T[]}); ARRAY_LAST({T[]})"}
)["T"]
ARRAY_FUNCTIONS = _split_templates(
    {
        "T[]": """[{T}, {T}]; ARRAY<{TYPE}>[{T}]; ARRAY[{T}, NULL]; ARRAY_CONCAT({T[]}, {T[]}); ({T[]} || {T[]});
            ARRAY_REVERSE({T[]}); ARRAY_SLICE({T[]}, 1, {INT64}); IFNULL({T[]}, [])"""
    }
)["T[]"]

FUNCTIONS = _split_templates(
    {
        "INT64 FLOAT64 NUMERIC BIGNUMERIC": """({T} + {T}); ({T} - {INT64} * {T}); ({INT64} * -({T})); ABS({T});
            SIGN({T}); SAFE_ADD({INT64}, {T}); SAFE_SUBTRACT({T}, {T}); SAFE_MULTIPLY({T}, 2); SAFE_NEGATE({T});
            GREATEST({INT64}, {T}); LEAST({T}, 0); NULLIF({T}, {INT64}); COALESCE({T}, 0);
            SAFE_CAST({STRING} AS {TYPE}); CAST({FLOAT64} AS {TYPE})""",
        "FLOAT64 NUMERIC BIGNUMERIC": """({T} / {INT64}); ({INT64} / -({T})); ({T} * 1.5); (-0.5 * {T} + 1);
            ROUND({T}); ROUND({T}, 2); TRUNC({T}); CEIL({T}); CEILING({T}); FLOOR({T}); SQRT({T}); POW({T}, 2);
            POWER({INT64}, {T}); EXP({T}); LN({T}); LOG({T}, 2); LOG10({T}); SAFE_DIVIDE({INT64}, {T}); CBRT({T});
            IFNULL({T}, 0.0); IF({BOOL}, 1.5, {T}); NULLIF({INT64}, {T}); CASE WHEN {BOOL} THEN 1 ELSE {T} END""",
        "INT64 NUMERIC BIGNUMERIC": "MOD({T}, {INT64}); DIV({INT64}, {T})",
        "INT64 BYTES": "({T} & {T}); ({T} | {T} ^ {T}); (~{T}); ({T} << {INT64}); ({T} >> 1)",
        "INT64": """LENGTH({STRING}); CHAR_LENGTH({STRING}); CHARACTER_LENGTH({STRING}); BYTE_LENGTH({BYTES});
            OCTET_LENGTH({STRING}); ASCII({STRING}); UNICODE({STRING}); STRPOS({STRING}, {STRING});
            INSTR({STRING}, 'a'); REGEXP_INSTR({STRING}, 'a'); EDIT_DISTANCE({STRING}, {STRING}); BIT_COUNT({INT64});
            ARRAY_LENGTH({ARRAY<STRING>}); DATE_DIFF({DATE}, {DATE}, DAY); DATETIME_DIFF({DATETIME}, {DATETIME}, MONTH);
            TIME_DIFF({TIME}, {TIME}, HOUR); TIMESTAMP_DIFF({TIMESTAMP}, {TIMESTAMP}, SECOND); UNIX_DATE({DATE});
            EXTRACT(YEAR FROM {DATE}); EXTRACT(WEEK(MONDAY) FROM {TIMESTAMP} AT TIME ZONE {STRING});
            UNIX_SECONDS({TIMESTAMP}); UNIX_MICROS({TIMESTAMP}); FARM_FINGERPRINT({STRING}); INT64({JSON});
            LAX_INT64({JSON}); RANGE_BUCKET({INT64}, {ARRAY<INT64>}); NET.IPV4_TO_INT64({BYTES});
            HLL_COUNT.EXTRACT({BYTES}); ST_NUMPOINTS({GEOGRAPHY}); ST_DIMENSION({GEOGRAPHY})""",
        "FLOAT64": """({INT64} / {INT64}); ({INT64} / 2 * {NUMERIC}); ({NUMERIC} + {FLOAT64} * 2); RAND();
            ROUND({INT64}); SQRT({INT64}); POW({INT64}, 2); FLOOR({INT64}); SAFE_DIVIDE({INT64}, {INT64});
            IEEE_DIVIDE({T}, {T}); SIN({T}); COS({INT64}); ATAN2({T}, {T}); TANH({T}); COT({T}); FLOAT64({JSON});
            LAX_FLOAT64({JSON}); ST_X({GEOGRAPHY}); ST_DISTANCE({GEOGRAPHY}, {GEOGRAPHY}); ST_LENGTH({GEOGRAPHY});
            COSINE_DISTANCE([{T}], [{T}]); COALESCE({NUMERIC}, {T} + 1)""",
        "NUMERIC": "PARSE_NUMERIC({STRING}); ROUND({T}, 1, 'ROUND_HALF_EVEN')",
        "BIGNUMERIC": "PARSE_BIGNUMERIC({STRING}); ({NUMERIC} * {T})",
        "STRING BYTES": """CONCAT({T}, {T}); ({T} || {T}); UPPER({T}); LOWER({T}); TRIM({T}, {T}); SUBSTR({T}, {INT64});
            SUBSTRING({T}, 1, 2); LEFT({T}, {INT64}); RIGHT({T}, 1); LPAD({T}, 5); RPAD({T}, 5, {T}); REVERSE({T});
            REPLACE({T}, {T}, {T}); REPEAT({T}, 2); TRANSLATE({T}, {T}, {T}); REGEXP_EXTRACT({T}, {T});
            REGEXP_REPLACE({T}, {T}, {T}); SPLIT({T}, {T})[SAFE_OFFSET(0)]; ARRAY_TO_STRING({T[]}, {T});
            SAFE.SUBSTR({T}, 1); ({T}).UPPER(); NULLIF({T}, {T})""",
        "STRING": """({INT64} || {DATE}); CONCAT({INT64}, {T}); CAST({ANY} AS STRING); FORMAT('%t', {ANY});
            INITCAP({T});
            CAST({DATE} AS STRING FORMAT 'YYYY'); FORMAT_DATE('%Y', {DATE}); FORMAT_TIMESTAMP('%F', {TIMESTAMP});
            TO_HEX({BYTES}); TO_BASE64({BYTES}); SOUNDEX({T}); CHR({INT64}); NORMALIZE({T}, NFKC); GENERATE_UUID();
            CODE_POINTS_TO_STRING({ARRAY<INT64>}); SAFE_CONVERT_BYTES_TO_STRING({BYTES}); TO_JSON_STRING({ROW});
            JSON_VALUE({JSON}, '$.a'); JSON_EXTRACT_SCALAR({T}, '$.a'); JSON_QUERY({T}, '$.a'); JSON_TYPE({JSON});
            STRING({JSON}); LAX_STRING({JSON}); NET.HOST({T}); NET.PUBLIC_SUFFIX({T}); NET.IP_TO_STRING({BYTES});
            ST_ASTEXT({GEOGRAPHY}); ST_GEOHASH({GEOGRAPHY}, 5); TYPEOF({ANY}); SESSION_USER()""",
        "BYTES": """MD5({STRING}); SHA256({T}); FROM_HEX({STRING}); FROM_BASE64({STRING}); CAST({STRING} AS BYTES);
            CODE_POINTS_TO_BYTES({ARRAY<INT64>}); NET.IP_FROM_STRING({STRING}); ST_ASBINARY({GEOGRAPHY})""",
        "BOOL": """({INT64} = {INT64}); ({STRING} != {STRING}); ({NUMERIC} >= {INT64}); ({DATE} < '2024-01-01');
            ({T} AND {T} OR NOT {T}); ({ANY} IS NULL); ({T} IS NOT TRUE); ({INT64} IS DISTINCT FROM {INT64});
            ({INT64} NOT BETWEEN {INT64} AND {INT64} + 1); ({STRING} IN ({STRING}, 'a')); ({STRING} LIKE 'a%');
            ({STRING} LIKE ANY ('a%', {STRING})); ({STRING} IN UNNEST({ARRAY<STRING>})); STARTS_WITH({STRING}, 'a');
            (({INT64}, {STRING}) = ({INT64}, {STRING})); REGEXP_CONTAINS({STRING}, 'a'); IS_NAN({FLOAT64});
            BOOL({JSON}); ST_CONTAINS({GEOGRAPHY}, {GEOGRAPHY}); ST_DWITHIN({GEOGRAPHY}, {GEOGRAPHY}, 1);
            RANGE_CONTAINS({RANGE<DATE>}, {DATE}); RANGE_OVERLAPS({RANGE<DATE>}, {RANGE<DATE>})""",
        "DATE DATETIME TIMESTAMP": """{TYPE}_ADD({T}, INTERVAL {INT64} DAY); {TYPE}_SUB({T}, INTERVAL 1 DAY);
            {TYPE}_TRUNC({T}, MONTH); DATE_TRUNC({T}, WEEK(MONDAY)); {TYPE}_TRUNC('2024-03-01', DAY);
            {TYPE}_ADD('2024-03-01', INTERVAL 1 DAY); PARSE_{TYPE}('%F', {STRING}); COALESCE({T}, '2024-03-01');
            GREATEST('2024-03-01', {T}); {TYPE}_BUCKET({T}, INTERVAL 2 DAY); {TYPE}({DATETIME})""",
        "DATETIME TIMESTAMP": "({T} + {INTERVAL}); ({T} - INTERVAL 1 HOUR); DATE_ADD({T}, INTERVAL 1 DAY)",
        "DATE": """({T} + {INT64}); ({T} - 1); ({INT64} + {T}); DATE({TIMESTAMP}, 'UTC'); DATE({INT64}, 1, 1);
            LAST_DAY({DATETIME}, MONTH); DATE_FROM_UNIX_DATE({INT64}); EXTRACT(DATE FROM {TIMESTAMP});
            RANGE_START({RANGE<DATE>}); RANGE_END({RANGE<DATE>}); GENERATE_DATE_ARRAY({T}, {T})[0]""",
        "DATETIME": """({DATE} + {INTERVAL}); DATETIME({DATE}, {TIME}); COALESCE({DATE}, {T});
            DATETIME_ADD({DATE}, INTERVAL 1 DAY)""",
        "TIME": """TIME({TIMESTAMP}); TIME_ADD({T}, INTERVAL 1 HOUR); TIME_TRUNC({T}, HOUR);
            EXTRACT(TIME FROM {DATETIME})""",
        "TIMESTAMP": "TIMESTAMP_MICROS({INT64}); TIMESTAMP_SECONDS({INT64}); TIMESTAMP({STRING})",
        "INTERVAL": """({DATE} - {DATE}); ({TIMESTAMP} - {TIMESTAMP}); ({TIME} - {TIME}); ({T} * {INT64}); ({T} / 2);
            (-({T}) + {T}); MAKE_INTERVAL(day => {INT64}); JUSTIFY_DAYS({T}); INTERVAL ({INT64}) HOUR""",
        "JSON": """PARSE_JSON({STRING}); TO_JSON({ROW}); JSON_OBJECT('a', {ANY}); JSON_ARRAY({ANY}); ({T}).member;
            ({T})['a']; ({T})[0]; JSON_QUERY({T}, '$.a'); JSON_SET({T}, '$.a', {ANY}); JSON_REMOVE({T}, '$.a');
            JSON_ARRAY_APPEND({T}, '$', {ANY}); JSON_QUERY_ARRAY({T})[0]; JSON_STRIP_NULLS({T})""",
        "GEOGRAPHY": """ST_GEOGPOINT({FLOAT64}, {FLOAT64}); ST_GEOGFROMTEXT({STRING}); ST_UNION({T}, {T});
            ST_BUFFER({T}, 1); ST_CENTROID({T}); ST_MAKELINE([{T}, {T}]); ST_DUMP({T})[0]""",
        "RANGE<DATE>": "RANGE({DATE}, {DATE}); RANGE_INTERSECT({T}, {T}); GENERATE_RANGE_ARRAY({T}, INTERVAL 1 DAY)[0]",
        "ARRAY<STRING>": """SPLIT({STRING}); REGEXP_EXTRACT_ALL({STRING}, 'a'); JSON_VALUE_ARRAY({JSON});
            JSON_KEYS({JSON}); JSON_EXTRACT_ARRAY({STRING})""",
        "ARRAY<INT64>": "GENERATE_ARRAY(1, {INT64}); TO_CODE_POINTS({STRING})",
    }
)

GENERIC_AGGREGATES = _split_templates(
    {
        "T": """ANY_VALUE({T}); ANY_VALUE({T} HAVING MAX {ANY}); MAX_BY({T}, {ANY});
            ARRAY_AGG({T} IGNORE NULLS ORDER BY {ANY} DESC LIMIT 1)[OFFSET(0)]"""
    }
)["T"]
AGGREGATES = _split_templates(
    {
        "INT64 FLOAT64 NUMERIC BIGNUMERIC STRING BYTES BOOL DATE DATETIME TIME TIMESTAMP": """MIN({T}); MAX({T});
            APPROX_QUANTILES({T}, 4)[OFFSET(2)]; APPROX_TOP_COUNT({T}, 1)[0].value""",
        "INT64 FLOAT64 NUMERIC BIGNUMERIC INTERVAL": "SUM({T}); SUM(DISTINCT {T})",
        "FLOAT64 NUMERIC BIGNUMERIC INTERVAL": "AVG({T})",
        "INT64": """COUNT(*); COUNT(DISTINCT {ANY}); COUNTIF({BOOL}); APPROX_COUNT_DISTINCT({ANY}); BIT_OR({T});
            HLL_COUNT.MERGE({BYTES}); APPROX_TOP_SUM({STRING}, {T}, 1)[0].sum""",
        "FLOAT64": """AVG({INT64}); STDDEV({T}); VAR_POP({INT64}); CORR({T}, {T}); COVAR_SAMP({NUMERIC}, {NUMERIC});
            (SUM({INT64}) / COUNT(*)); ST_EXTENT({GEOGRAPHY}).xmin""",
        "BOOL": "LOGICAL_AND({T}); LOGICAL_OR({T})",
        "STRING": "STRING_AGG({T}); STRING_AGG({T}, ',' ORDER BY {ANY} LIMIT 3)",
        "BYTES": "HLL_COUNT.INIT({STRING}); KLL_QUANTILES.INIT_INT64({INT64})",
        "GEOGRAPHY": "ST_UNION_AGG({T}); ST_CENTROID_AGG({T})",
    }
)

GENERIC_WINDOW_FUNCTIONS = _split_templates(
    {"T": "LAG({T}); LEAD({T}, 2); FIRST_VALUE({T} IGNORE NULLS); LAST_VALUE({T}); NTH_VALUE({T}, 2); ANY_VALUE({T})"}
)["T"]
WINDOW_FUNCTIONS = _split_templates(
    {
        "INT64": "ROW_NUMBER(); RANK(); DENSE_RANK(); NTILE(4); COUNT({ANY}); SUM({T}); LAG({T}, 1, 0)",
        "FLOAT64": "PERCENT_RANK(); CUME_DIST(); AVG({INT64}); STDDEV_POP({T})",
        "NUMERIC": "SUM({T}); AVG({T}); LEAD({T}, 1, 0.5)",
    }
)
