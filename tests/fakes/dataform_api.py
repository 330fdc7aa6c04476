"""A loopback Dataform REST API that serves compiled graphs as compilation results and invocations.

The wrapper scripts of tables and views follow published examples. Those of incremental tables and assertions have the
reported structure (both branches in one script, DML in a procedure created at run time), but their text is unverified.
"""

import itertools
import json
import time
import uuid
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from tests.fakes.http import FakeResponse, LoopbackServer

REPOSITORY = "projects/acme-pipelines/locations/us-central1/repositories/shop"
COMMIT = "0f1e2d3c4b5a69788796a5b4c3d2e1f00f1e2d3c"
START_TIME = datetime(2026, 3, 1, 2, 0, tzinfo=UTC)
SHOP_GRAPH_PATH = Path(__file__).parents[2] / "fixtures" / "graph.json"

_DROP_KEYWORD_BY_TABLE_TYPE = {"BASE TABLE": "TABLE", "VIEW": "VIEW", "MATERIALIZED VIEW": "MATERIALIZED VIEW"}
_COMMON_ACTION_FIELDS = ("dependencyTargets", "disabled", "tags")


def load_shop_graph():
    return json.loads(SHOP_GRAPH_PATH.read_text())


def _quote_target(target):
    return "`{database}.{schema}.{name}`".format(**target)


def _make_create_schema_block(target, location):
    return f"""BEGIN
  CREATE SCHEMA IF NOT EXISTS `{target["database"]}.{target["schema"]}` OPTIONS(location="{location}");
EXCEPTION WHEN ERROR THEN
  IF NOT CONTAINS_SUBSTR(@@error.message, "already exists: dataset") THEN
    RAISE USING MESSAGE = @@error.message;
  END IF;
END;
"""


def _make_type_check_block(target, expected_keyword, body):
    drops = "\nELSE".join(
        f"IF dataform_table_type = '{table_type}' THEN DROP {keyword} IF EXISTS {_quote_target(target)};"
        for table_type, keyword in _DROP_KEYWORD_BY_TABLE_TYPE.items()
        if keyword != expected_keyword
    )
    return f"""    BEGIN
      DECLARE dataform_table_type DEFAULT (
  SELECT ANY_VALUE(table_type)
  FROM `{target["database"]}.{target["schema"]}.INFORMATION_SCHEMA.TABLES`
  WHERE table_name = '{target["name"]}'
);
          IF dataform_table_type IS NOT NULL THEN
      {drops}
END IF;
    END IF;
      {body}
    END;"""


def _join_statements(statements):
    return "".join(f"{statement};\n" for statement in statements)


def _make_create_block(table, keyword):
    name = _quote_target(table["target"])
    create = f"CREATE OR REPLACE {keyword} {name}\n    OPTIONS()\n    AS (\n{table['query']}\n    )"
    return f"BEGIN\n{_join_statements([*table.get('preOps', ()), create, *table.get('postOps', ())])}      END;"


def _make_incremental_block(table):
    target = table["target"]
    query = table["incrementalQuery"]
    columns = '""" || dataform_columns_list || """'
    procedure = _quote_target({**target, "name": "df_5f0c1d_procedure"})
    if keys := table.get("uniqueKey"):
        match = " AND ".join(f"T.{key} = S.{key}" for key in keys)
        dml = (
            f"MERGE {_quote_target(target)} T USING (\n{query}\n) S ON {match}\n"
            'WHEN MATCHED THEN UPDATE SET """ || dataform_columns_merge || """\n'
            f"WHEN NOT MATCHED THEN INSERT ({columns}) VALUES ({columns})"
        )
    else:
        dml = f"INSERT INTO {_quote_target(target)} ({columns})\nSELECT {columns} FROM (\n{query}\n)"
    body = _join_statements([*table.get("incrementalPreOps", ()), dml, *table.get("incrementalPostOps", ())])
    body = body.replace("\\", "\\\\")
    return f'''BEGIN
  DECLARE dataform_columns ARRAY<STRING>;
  DECLARE dataform_columns_list STRING;
  DECLARE dataform_columns_merge STRING;
  SET dataform_columns = (
    SELECT ARRAY_AGG(DISTINCT "`" || column_name || "`")
    FROM `{target["database"]}.{target["schema"]}.INFORMATION_SCHEMA.COLUMNS`
    WHERE table_name = '{target["name"]}'
  );
  SET dataform_columns_list = (SELECT STRING_AGG(column) FROM UNNEST(dataform_columns) AS column);
  SET dataform_columns_merge = (SELECT STRING_AGG(column || "=S." || column) FROM UNNEST(dataform_columns) AS column);
  EXECUTE IMMEDIATE
"""
CREATE OR REPLACE PROCEDURE {procedure}() OPTIONS(strict_mode=false)
BEGIN
{body}END;
""";
  CALL {procedure}();
  DROP PROCEDURE IF EXISTS {procedure};
END;'''


def make_wrapper_script(kind, action, location="US", branch=None):
    """Return the script that Dataform runs for `action`. `branch` selects only the "full" or "incremental" branch."""
    target = action["target"]
    schema = _make_create_schema_block(target, location)
    if kind == "operations":
        return f"{schema if action.get('hasOutput') else ''}    BEGIN\n{_join_statements(action['queries'])}    END;"
    if kind == "assertions":
        check = (
            f"\n    BEGIN\n      ASSERT (\n        (SELECT COUNT(*) FROM (\n{action['query']}\n        )) = 0\n"
            '      ) AS "Assertion failed, expected zero rows.";\n    END;'
        )
        return schema + _make_type_check_block(target, "VIEW", _make_create_block(action, "VIEW")) + check
    keyword = "TABLE" if action["type"] != "view" else "MATERIALIZED VIEW" if action.get("materialized") else "VIEW"
    if action["type"] != "incremental" or branch == "full":
        body = _make_create_block(action, keyword)
    elif branch == "incremental":
        body = _make_incremental_block(action)
    else:
        body = (
            f"IF dataform_table_type = 'BASE TABLE' THEN\n{_make_incremental_block(action)}\n"
            f"ELSE\n{_make_create_block(action, keyword)}\nEND IF;"
        )
    return schema + _make_type_check_block(target, keyword, body)


def _convert_descriptor(action):
    descriptor = action.get("actionDescriptor", {})
    columns = [
        {"path": column["path"], "description": column.get("description", "")}
        for column in descriptor.get("columns", ())
    ]
    labels = descriptor.get("bigqueryLabels", {})
    return {"description": descriptor.get("description", ""), "columns": columns, "bigqueryLabels": labels}


def _convert_action(kind, action):
    """Convert `action` from a compiled graph to the `oneof` member of a CompilationResultAction."""
    common_fields = {key: action[key] for key in _COMMON_ACTION_FIELDS if key in action}
    relation_fields = {**common_fields, "relationDescriptor": _convert_descriptor(action)}
    if kind == "declarations":
        return {"declaration": {}}
    if kind == "notebooks":
        return {"notebook": {**common_fields, "contents": action["notebookContents"]}}
    if kind == "dataPreparations":
        sql = {"query": action["query"], "errorTable": {"target": action["errorTable"]}, "load": action["load"]}
        return {"dataPreparation": {**common_fields, "contentsSql": sql}}
    if kind == "operations":
        return {
            "operations": {**relation_fields, "queries": action["queries"], "hasOutput": action.get("hasOutput", False)}
        }
    if kind == "assertions":
        parent = {"parentAction": action["parentAction"]} if "parentAction" in action else {}
        return {"assertion": {**relation_fields, **parent, "selectQuery": action["query"]}}
    relation = {
        **relation_fields,
        "relationType": "MATERIALIZED_VIEW" if action.get("materialized") else action["type"].upper(),
        "selectQuery": action["query"],
        "preOperations": action.get("preOps", []),
        "postOperations": action.get("postOps", []),
        "partitionExpression": action.get("bigquery", {}).get("partitionBy", ""),
        "clusterExpressions": action.get("bigquery", {}).get("clusterBy", []),
    }
    if action["type"] == "incremental":
        relation["relationType"] = "INCREMENTAL_TABLE"
        relation["incrementalTableConfig"] = {
            "incrementalSelectQuery": action["incrementalQuery"],
            "refreshDisabled": action.get("protected", False),
            "uniqueKeyParts": action.get("uniqueKey", []),
            "incrementalPreOperations": action.get("incrementalPreOps", []),
            "incrementalPostOperations": action.get("incrementalPostOps", []),
        }
    return {"relation": relation}


def _list_actions(graph, *extra_kinds):
    kinds = ("tables", "operations", "assertions", "notebooks", "dataPreparations", *extra_kinds)
    return [(kind, action) for kind in kinds for action in graph.get(kind, ())]


def _make_timing(start_time, duration_seconds):
    return {
        "startTime": start_time.isoformat(),
        "endTime": (start_time + timedelta(seconds=duration_seconds)).isoformat(),
    }


def make_error_response(status, reason=None, **metadata):
    details = [{"@type": "type.googleapis.com/google.rpc.ErrorInfo", "reason": reason, "metadata": metadata}]
    return FakeResponse(
        status, {"error": {"code": status, "message": "rejected", "details": details if reason else []}}
    )


def make_completion_entry(name, state="SUCCEEDED"):
    """Return the log entry that Dataform writes when the invocation `name` ends."""
    _, project, _, location, _, repository, _, invocation = name.split("/")
    return {
        "logName": f"projects/{project}/logs/dataform.googleapis.com%2Fworkflow_invocation_completion",
        "resource": {
            "type": "dataform.googleapis.com/Repository",
            "labels": {"resource_container": "123456789012", "location": location, "repository_id": repository},
        },
        "jsonPayload": {
            "@type": "type.googleapis.com/google.cloud.dataform.logging.v1.WorkflowInvocationCompletionLogEntry",
            "workflowInvocationId": invocation,
            "terminalState": state,
        },
    }


def make_hosted_labels(invocation, target):
    """Return the labels that Dataform reportedly sets on the job of `target`."""
    target_labels = {
        f"dataform_workflow_execution_action_id_{part}": value.lower()[:63] for part, value in target.items()
    }
    return {
        "dataform_repository_id": "shop",
        "dataform_workflow_execution_id": invocation.rpartition("/")[2],
        **target_labels,
    }


@dataclass
class _Fault:
    path_suffix: str
    response: FakeResponse | float | None
    remaining_count: int
    skip_count: int


class FakeDataform(LoopbackServer):
    """Serves `resources` and their `action_lists`, both keyed by resource name. Tests may modify them."""

    def __init__(self, git_url="https://git.example.com/acme/shop.git"):
        super().__init__()
        self.resources = {REPOSITORY: {"name": REPOSITORY, "gitRemoteSettings": {"url": git_url}}}
        self.action_lists = {}
        self.page_sizes = (3, 0, 1, 20)
        self.on_create = lambda compilation: self.add_invocation(compilation, polls=1)
        self._graphs = {}
        self._remaining_polls = {}
        self._faults = []
        self._id_counter = itertools.count(1)

    @property
    def env(self):
        return {"DATAFORM_EMULATOR_HOST": self.url}

    def _generate_id(self):
        return str(uuid.uuid5(uuid.NAMESPACE_OID, str(next(self._id_counter))))

    def add_compilation(self, graph=None):
        """Add a compilation result for `graph`, by default the shop fixture, and return its name."""
        graph = graph or load_shop_graph()
        name = f"{REPOSITORY}/compilationResults/{self._generate_id()}"
        project_config = graph["projectConfig"]
        config_keys = ("defaultDatabase", "defaultSchema", "defaultLocation", "vars")
        self._graphs[name] = graph
        self.resources[name] = {
            "name": name,
            "gitCommitish": "main",
            "resolvedGitCommitSha": COMMIT,
            "dataformCoreVersion": graph["dataformCoreVersion"],
            "codeCompilationConfig": {key: project_config[key] for key in config_keys if key in project_config},
        }
        self.action_lists[name] = [
            {"target": action["target"], "filePath": action.get("fileName", ""), **_convert_action(kind, action)}
            for kind, action in _list_actions(graph, "declarations")
        ]
        return name

    def expire_compilation(self, compilation):
        del self.resources[compilation], self.action_lists[compilation]

    def add_invocation(
        self,
        compilation=None,
        *,
        start_time=START_TIME,
        duration_seconds=600,
        states=None,
        polls=0,
        branch=None,
        **config,
    ):
        """Add an invocation and return its name. It is RUNNING for its first `polls` get or list requests.

        `states` maps action names to states other than SUCCEEDED. `config` is the invocationConfig.
        """
        compilation = compilation or self.add_compilation()
        states = states or {}
        graph = self._graphs[compilation]
        name = f"{REPOSITORY}/workflowInvocations/{int(start_time.timestamp())}-{self._generate_id()}"
        location = graph["projectConfig"].get("defaultLocation", "US")
        self.action_lists[name] = []
        for index, (kind, action) in enumerate(_list_actions(graph)):
            state = states.get(action["target"]["name"], "DISABLED" if action.get("disabled") else "SUCCEEDED")
            entry = {"target": action["target"], "state": state}
            job = {}
            if state in ("SUCCEEDED", "FAILED", "CANCELLED"):
                entry["invocationTiming"] = _make_timing(start_time + timedelta(seconds=index + 1), 0.5)
                job = {"jobId": f"dataform-gcp-{self._generate_id()}"}
            if state == "FAILED":
                reason = "Assertion failed, expected zero rows." if kind == "assertions" else "Division by zero."
                entry["failureReason"] = f"Query error: {reason}"
            if state == "PENDING":
                del entry["state"]
            if kind == "notebooks":
                entry["notebookAction"] = {"contents": action["notebookContents"], "jobId": "4417"}
            elif kind == "dataPreparations":
                script = f"CREATE OR REPLACE TABLE {_quote_target(action['target'])} AS {action['query']}"
                entry["dataPreparationAction"] = {"generatedSql": script, **job}
            else:
                entry["bigqueryAction"] = {"sqlScript": make_wrapper_script(kind, action, location, branch), **job}
            self.action_lists[name].append(entry)
        self._remaining_polls[name] = polls
        self.resources[name] = {
            "name": name,
            "resolvedCompilationResult": compilation,
            "invocationConfig": config,
            "state": next((state for state in ("CANCELLED", "FAILED") if state in states.values()), "SUCCEEDED"),
            "invocationTiming": _make_timing(start_time, duration_seconds),
        }
        return name

    def inject_fault(self, path_suffix, response, times=1, after=0):
        """Fail `times` requests whose path ends in `path_suffix`, once `after` such requests have succeeded.

        `response` is a FakeResponse, None to close the connection, or a number of seconds to stall.
        """
        self._faults.append(_Fault(path_suffix, response, times, after))

    def _read_resource(self, name):
        resource = self.resources[name]
        if not self._remaining_polls.get(name):
            return resource
        self._remaining_polls[name] -= 1
        timing = {"startTime": resource["invocationTiming"]["startTime"]}
        return {**resource, "state": "RUNNING", "invocationTiming": timing}

    def _build_page(self, request, key, items, convert=lambda item: item):
        page_index, offset = map(int, request.query.get("pageToken", "0.0").split("."))
        end = offset + min(self.page_sizes[page_index % len(self.page_sizes)], int(request.query.get("pageSize", 10)))
        page = {key: [convert(item) for item in items[offset:end]]} if items[offset:end] else {}
        return FakeResponse(200, page | ({"nextPageToken": f"{page_index + 1}.{end}"} if end < len(items) else {}))

    def handle_request(self, request):
        for fault in self._faults:
            if not (request.path.endswith(fault.path_suffix) and fault.remaining_count):
                continue
            if fault.skip_count:
                fault.skip_count -= 1
                continue
            fault.remaining_count -= 1
            return time.sleep(fault.response) if isinstance(fault.response, int | float) else fault.response
        name, _, custom_method = request.path.split("/", 2)[2].partition(":")
        if name == f"{REPOSITORY}/workflowInvocations":
            if request.method == "POST":
                return FakeResponse(200, self._read_resource(self.on_create(request.parse_json()["compilationResult"])))
            names = sorted(self._remaining_polls, key=lambda name: name[-12:])
            return self._build_page(request, "workflowInvocations", names, self._read_resource)
        if name not in (self.action_lists if custom_method else self.resources):
            return make_error_response(404)
        if custom_method:
            key = "workflowInvocationActions" if name in self._remaining_polls else "compilationResultActions"
            return self._build_page(request, key, self.action_lists[name])
        return FakeResponse(200, self._read_resource(name))
