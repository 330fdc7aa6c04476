"""Extract an action's target, location and queries from the wrapper script that hosted Dataform generates."""

import re

from bq_lineage import names
from bq_lineage.model import Action, ActionQuery, Dataset, DatasetKind
from bq_lineage.sql.literals import COMMENT_PATTERN, STRING_PATTERN

_SCHEMA_LOCATION = re.compile(r'CREATE SCHEMA IF NOT EXISTS `[^`\n]++` OPTIONS\(location="([\w-]++)"\)')
_TABLE_TYPE_CHECK = re.compile(
    r"DECLARE dataform_table_type DEFAULT \(\s*+SELECT ANY_VALUE\(table_type\)\s++"
    r"FROM `([^`\n]{1,1200})\.INFORMATION_SCHEMA\.TABLES`\s++WHERE table_name = '([^'\n]++)'"
)
_ASSERTION_MESSAGE = "Assertion failed, expected zero rows"
_CREATE_PATTERN = r"\bCREATE\s++(?:OR\s++REPLACE\s++)?(TABLE|VIEW|MATERIALIZED VIEW)\s++(?:IF\s++NOT\s++EXISTS\s++)?"
_CREATE_STATEMENT = re.compile(_CREATE_PATTERN + r"\\?`([^`\\\n]++)", re.IGNORECASE)
_INSERT_OR_MERGE_STATEMENT = re.compile(r"\b(?:INSERT|MERGE)\s++(?:INTO\s++)?\\?`([^`\\\n]++)", re.IGNORECASE)
_KIND_BY_KEYWORD: dict[str, DatasetKind] = {"table": "table", "view": "view", "materialized view": "materialized view"}

_DYNAMIC_COLUMN_LIST = re.compile(r'"""\s*+\|\|\s*+dataform_\w++\s*+\|\|\s*+"""')
_DYNAMIC_PROCEDURE = re.compile(
    rf'EXECUTE IMMEDIATE[\s(]*+(?="""\s*+CREATE OR REPLACE PROCEDURE )({STRING_PATTERN})', re.DOTALL
)
_ESCAPE_SEQUENCE = re.compile(r"""\\([\\"'`])""")
_PUNCTUATION = re.compile(rf"{STRING_PATTERN}|{COMMENT_PATTERN}|`[^`\n]*+`|([();])", re.DOTALL)
_BLOCK_START = re.compile(r"\s*+(?:ELSE\s++)?(?:BEGIN\s++(?!TRANSACTION))++")
_CONTROL_FLOW_KEYWORD = re.compile(
    r"\s*+(?:BEGIN(?!\s++TRANSACTION)|END|IF|ELSE|ELSEIF|EXCEPTION|LOOP|WHILE|FOR)\b", re.I
)


def find_job_location(script: str) -> str | None:
    """Return the location in which `script` creates the target's dataset, which is also where its job runs."""
    match = _SCHEMA_LOCATION.search(script)
    return match[1] if match else None


def find_target(script: str) -> Dataset | None:
    """Return the table or assertion that `script` builds. The wrapper script of an operation has no target."""
    match = _TABLE_TYPE_CHECK.search(script)
    return Dataset(names.BIGQUERY_NAMESPACE, f"{match[1]}.{match[2]}") if match else None


def detect_incremental_run(script: str, action: Action) -> bool | None:
    """Return True if `script` appends to the target of `action`, False if it rebuilds it, and None if unknown."""
    for query in filter(None, (action.full_query, action.incremental_query)):
        # The user's pre- and post-operations may also create or insert into the table.
        for statement in (*query.pre_operations, *query.post_operations):
            script = script.replace(statement.strip(), "")
    creates_target = _creates_table(script, action.target)
    appends_to_target = action.target.name in _INSERT_OR_MERGE_STATEMENT.findall(script)
    return None if creates_target == appends_to_target else appends_to_target


def normalize_sql(sql: str) -> str:
    """Normalize `sql` for comparison: collapse whitespace, and remove backslashes, which a wrapper script doubles."""
    return " ".join(sql.replace("\\", "").split())


def contains_query(script: str, action_query: ActionQuery) -> bool:
    """Return whether `script` contains exactly `action_query`, rather than another version of the action's code."""
    text = normalize_sql(script)
    query = normalize_sql(action_query.query)
    operations = (*action_query.pre_operations, *action_query.post_operations)
    terminators = (")", " )", ";", " ;")
    has_complete_query = any(query + terminator in text for terminator in terminators) or text.endswith(query)
    return has_complete_query and all(normalize_sql(statement) in text for statement in operations)


def infer_action(target: Dataset, script: str) -> Action:
    """Return the action for `target` with the fields that can be inferred from `script` alone."""
    if find_target(script) != target:
        return Action(target=target, type="operation")
    if _ASSERTION_MESSAGE in script:
        return Action(target=target, type="assertion")
    kinds = [
        _KIND_BY_KEYWORD[keyword.lower()] for keyword, name in _CREATE_STATEMENT.findall(script) if name == target.name
    ]
    full_query, incremental_query = _extract_incremental_table_queries(target, script)
    return Action(
        target=target,
        type="table",
        kind=kinds[0] if kinds else "table",
        outputs=(target,),
        full_query=full_query,
        incremental_query=incremental_query,
    )


def _creates_table(script: str, table: Dataset) -> bool:
    return any(name == table.name for _, name in _CREATE_STATEMENT.findall(script))


def _extract_incremental_table_queries(target: Dataset, script: str) -> tuple[ActionQuery | None, ActionQuery | None]:
    """Return the full and incremental queries of `target`, whose `script` builds its DML at run time in a procedure.

    The wrapper's format is undocumented. If it does not match, both are None and the whole script is analyzed.
    """
    procedure = _DYNAMIC_PROCEDURE.search(_DYNAMIC_COLUMN_LIST.sub("columns", script))
    if procedure is None:
        return None, None
    body = _ESCAPE_SEQUENCE.sub(r"\1", procedure[1][3:-3])
    incremental_query = _extract_action_query(_INSERT_OR_MERGE_STATEMENT, target, body[body.find("BEGIN") :])
    full_query = _extract_action_query(_CREATE_STATEMENT, target, script)
    has_full_branch = _creates_table(procedure.string.replace(procedure[0], ""), target)
    if incremental_query and (full_query or not has_full_branch):
        return full_query, incremental_query
    return None, None


def _extract_action_query(statement_pattern: re.Pattern[str], target: Dataset, script: str) -> ActionQuery | None:
    """Return the query of the statement that matches `statement_pattern` and writes `target`, with its operations.

    It must be the only such statement in its BEGIN...END block, and the block must contain no control flow.
    """
    block: list[str] | None = None
    start = 0
    for end in (token.start() for token in _PUNCTUATION.finditer(script) if token[1] == ";"):
        statement = script[start:end]
        start = end + 1
        if block_start := _BLOCK_START.match(statement):
            block = []
            statement = statement[block_start.end() :]
        if block is None:
            continue
        if not _CONTROL_FLOW_KEYWORD.match(statement):
            block.append(statement)
            continue
        write_indexes = [
            index
            for index, text in enumerate(block)
            if (match := statement_pattern.match(text.strip())) and target.name in match.groups()
        ]
        if write_indexes:
            index = write_indexes[0]
            query = _extract_parenthesized_query(block[index])
            if not query or len(write_indexes) > 1 or statement.strip() != "END":
                return None
            return ActionQuery(
                query=query, pre_operations=tuple(block[:index]), post_operations=tuple(block[index + 1 :])
            )
        block = None
    return None


def _extract_parenthesized_query(statement: str) -> str:
    """Return the text in the first top-level parentheses after AS, FROM or USING in `statement`, or an empty string."""
    depth = start = 0
    for token in _PUNCTUATION.finditer(statement):
        if token[1] == "(":
            if depth == 0:
                start = token.start()
            depth += 1
        elif token[1] == ")":
            depth -= 1
            if depth == 0 and statement[max(0, start - 40) : start].split()[-1:] in (["AS"], ["FROM"], ["USING"]):
                return statement[start + 1 : token.start()]
    return ""
