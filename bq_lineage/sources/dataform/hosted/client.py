"""A Dataform API client that paginates, retries, and converts API errors to `LineageError`."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import orjson
import requests
from google.api_core import exceptions
from google.api_core.retry import Retry
from google.auth import exceptions as auth_exceptions
from google.auth.credentials import AnonymousCredentials
from google.cloud.dataform_v1 import DataformClient
from google.protobuf.json_format import MessageToDict, ParseError
from pydantic.alias_generators import to_camel

from bq_lineage.credentials import load_credentials
from bq_lineage.json_utils import get_nested
from bq_lineage.sources.google_errors import GoogleService, translate_google_error

Resource = dict[str, Any]
"""An API resource as parsed JSON."""

_EMULATOR_HOST_VARIABLE = "DATAFORM_EMULATOR_HOST"
_PAGE_SIZE = 1000
_SERVICE = GoogleService(
    display_name="Dataform",
    api_name="dataform.googleapis.com",
    reader_role="roles/dataform.viewer",
    not_found_hint="Check the resource name. Dataform deletes an invocation after 90 days.",
)


def _is_transient(error: Exception) -> bool:
    if isinstance(error, exceptions.GoogleAPICallError):
        return error.code in (408, 429, 500, 502, 503, 504)
    if isinstance(error, auth_exceptions.GoogleAuthError):
        return error.retryable or isinstance(error, auth_exceptions.TransportError)
    return isinstance(error, requests.ConnectionError | requests.Timeout | requests.exceptions.ChunkedEncodingError)


@contextmanager
def _translate_errors(resource_name: str) -> Iterator[None]:
    try:
        yield
    except (exceptions.GoogleAPIError, auth_exceptions.GoogleAuthError, requests.RequestException, ParseError) as error:
        project = resource_name.split("/")[1]
        raise translate_google_error(error, _SERVICE, resource_name, project) from None


def _convert_to_resource(message: Any, raw_resource: Resource) -> Resource:
    """Convert `message`, restoring from `raw_resource` the action kinds and enum names that protobuf discarded.

    The client library drops unknown fields and enum values, so an unknown state would otherwise be read as PENDING.
    """
    resource = {key: value for key, value in raw_resource.items() if value or value == {}}
    resource |= MessageToDict(type(message).pb(message))
    if relation_type := get_nested(raw_resource, "relation", "relationType"):
        resource["relation"].setdefault("relationType", relation_type)
    return resource


class DataformApi:
    """A context manager that reads Dataform resources, retrying transient errors for `retry_timeout` seconds.

    `resource_name` is used only in the error message for invalid `credentials`.
    """

    def __init__(self, resource_name: str, credentials: Any, retry_timeout: float) -> None:
        client_options = None
        if host := os.environ.get(_EMULATOR_HOST_VARIABLE, "").strip().rstrip("/"):
            credentials = AnonymousCredentials()
            client_options = {"api_endpoint": host if "://" in host else f"http://{host}"}
        credentials, _ = load_credentials(credentials)
        with _translate_errors(resource_name):
            # REST, because a gRPC channel is unusable after the forks that Airflow makes around a task.
            self._client = DataformClient(credentials=credentials, transport="rest", client_options=client_options)
        self._last_response_body = b""
        # The transport's public interceptors receive only the parsed message.
        self._client.transport._session.hooks["response"].append(self._save_response_body)  # type: ignore[attr-defined]
        retry = Retry(_is_transient, initial=retry_timeout / 240, maximum=retry_timeout / 6, timeout=retry_timeout)
        self._call_options = {"retry": retry, "timeout": retry_timeout / 3}

    def __enter__(self) -> "DataformApi":
        return self

    def __exit__(self, *exc_info: object) -> None:
        self._client.transport.close()

    def _save_response_body(self, response: requests.Response, **_: object) -> None:
        self._last_response_body = response.content

    def _fetch_resource(self, method: Callable[..., Any], name: str) -> Resource:
        with _translate_errors(name):
            message = method({"name": name}, **self._call_options)
            return _convert_to_resource(message, orjson.loads(self._last_response_body))

    def _fetch_all_pages(
        self, method: Callable[..., Any], name: str, list_field: str, name_field: str = "name"
    ) -> list[Resource]:
        """Return the items in the `list_field` of every page. `name_field` is the request field for `name`."""
        resources: list[Resource] = []
        with _translate_errors(name):
            for page in method({name_field: name, "page_size": _PAGE_SIZE}, **self._call_options).pages:
                raw_resources = orjson.loads(self._last_response_body).get(to_camel(list_field)) or ()
                for message, raw_resource in zip(getattr(page, list_field), raw_resources, strict=True):
                    resources.append(_convert_to_resource(message, raw_resource))
        return resources

    def fetch_repository(self, name: str) -> Resource:
        return self._fetch_resource(self._client.get_repository, name)

    def list_invocations(self, repository_name: str) -> list[Resource]:
        """Return all invocations of `repository_name`, without duplicates.

        The API cannot order by time, and does not guarantee that pages stay stable while they are read.
        """
        invocations = self._fetch_all_pages(
            self._client.list_workflow_invocations, repository_name, "workflow_invocations", "parent"
        )
        return list({invocation["name"]: invocation for invocation in invocations}.values())

    def fetch_invocation(self, name: str) -> Resource:
        return self._fetch_resource(self._client.get_workflow_invocation, name)

    def list_invocation_actions(self, invocation_name: str) -> list[Resource]:
        return self._fetch_all_pages(
            self._client.query_workflow_invocation_actions, invocation_name, "workflow_invocation_actions"
        )

    def fetch_compilation_result(self, name: str) -> Resource:
        return self._fetch_resource(self._client.get_compilation_result, name)

    def list_compilation_actions(self, compilation_name: str) -> list[Resource]:
        return self._fetch_all_pages(
            self._client.query_compilation_result_actions, compilation_name, "compilation_result_actions"
        )
