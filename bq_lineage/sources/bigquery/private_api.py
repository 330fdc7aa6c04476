"""Every use of a private member of google-cloud-bigquery. Its tests fail if a release of that library changes one."""

from typing import Any, cast

REQUEST_METHOD_NAME = "api_request"
"""The method of a client's connection that sends every REST request except uploads."""


def get_connection(client: Any) -> Any:
    """Return the HTTP connection of the `bigquery.Client` `client`."""
    return client._connection


def get_client_credentials(client: Any) -> Any:
    """Return the credentials of `client`, or None if it is not a `bigquery.Client`."""
    return getattr(client, "_credentials", None)


def get_resource(api_object: Any) -> dict[str, Any]:
    """Return the complete REST resource of a job or table. A job's `to_api_repr` omits its status and statistics."""
    return cast("dict[str, Any]", api_object._properties)
