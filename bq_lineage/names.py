"""Convert between table names or file URIs and OpenLineage datasets."""

import re
from functools import lru_cache

from bq_lineage.model import Dataset

BIGQUERY_NAMESPACE = "bigquery"

_DECORATOR_PATTERN = re.compile(r"[$@].*", re.DOTALL)
_URI_PATTERN = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*)://([^/?#]*)/?(.*)", re.DOTALL)
# A password may contain an unescaped `/`, `#` or `@`. In Azure URIs, the part before `@` is a container.
URI_USERINFO_PATTERN = (
    r"(?<=://)(?<!abfs://)(?<!abfss://)(?<!wasb://)(?<!wasbs://)"
    r"""[^\s/@:'"]*+(?::(?![0-9]++/)(?:(?!://)[^\s@'"])*+)?(?:@[^\s/@'"]*+(?=@))*+@"""
)
# BigQuery's result and script datasets, its session dataset, and the tables that Dataform creates and drops.
# A user's dataset name can also start with an underscore, so that prefix alone is not sufficient.
_TEMPORARY_TABLE_PATTERN = re.compile(
    r"\.(?:_(?:script)?[0-9a-f]{16,}|_SESSION)\.[^.]+$|\.[0-9a-f]{40}\.anon\w+$|_df_temp_\w+_(?:empty|temp)$"
)


def make_table_dataset(project: str, dataset: str, name: str) -> Dataset:
    """Return the `Dataset` of the table `project.dataset.name`, without a `$partition` or `@time` decorator."""
    if "$" in name or "@" in name:
        name = _DECORATOR_PATTERN.sub("", name)
    return Dataset(BIGQUERY_NAMESPACE, f"{project}.{dataset}.{name}")


def split_table_name(dataset: Dataset) -> tuple[str, str, str]:
    """Split the name of `dataset` into project, dataset and table. A domain-scoped project keeps its dots.

    The dataset of a Lakehouse table is `catalog.namespace`.
    """
    domain, colon, remainder = dataset.name.rpartition(":")
    project, _, remainder = remainder.partition(".")
    dataset_id, _, table_id = remainder.partition(".")
    if "." in table_id and "INFORMATION_SCHEMA" not in remainder.upper():
        dataset_id, _, table_id = remainder.rpartition(".")
    return domain + colon + project, dataset_id, table_id


def get_short_name(table: Dataset) -> str:
    """Return the name of `table` without its project: `dataset.table`."""
    return ".".join(split_table_name(table)[1:])


def strip_uri_credentials(uri: str) -> str:
    """Return `uri` without its user, password, connection properties, query and webhook token.

    >>> strip_uri_credentials("jdbc:sqlserver://ann:a/b@db:1433;password=x")
    'jdbc:sqlserver://db:1433'
    """
    if "://" not in uri:
        return uri
    stripped_uri = re.sub(r"(?s)(?:\?|[;#][\w .-]{1,40}=).*", "", re.sub(URI_USERINFO_PATTERN, "", uri))
    return re.sub(r"(hooks\.(?:slack|zapier)\.com|/api/webhooks|office\.com/webhook\w{0,4})/.*", r"\1", stripped_uri)


def make_file_dataset(uri: str) -> Dataset:
    """Return the `Dataset` of the file at `uri`, or of its directory if `uri` has a wildcard. Credentials are removed.

    >>> make_file_dataset("gs://acme-in/orders/part-*.csv")
    Dataset(namespace='gs://acme-in', name='orders')
    """
    match = _URI_PATTERN.fullmatch(strip_uri_credentials(uri.strip()))
    if match is None:
        scheme, host, path = "file", "", uri
    else:
        scheme, host, path = match.groups()
        scheme = scheme.lower()
    if "*" in path:
        path = path.partition("*")[0].rpartition("/")[0]
    if scheme == "file":
        return Dataset("file", f"/{path}" if match else path)
    return Dataset(f"{scheme}://{host}", path.rstrip("/") or "/")


@lru_cache(maxsize=4096)
def is_temporary_table(dataset: Dataset) -> bool:
    """Return whether `dataset` is a temporary, anonymous or Dataform staging table, which lineage passes through."""
    return dataset.namespace == BIGQUERY_NAMESPACE and _TEMPORARY_TABLE_PATTERN.search(dataset.name) is not None


def format_dataset(dataset: Dataset) -> str:
    """Format `dataset` for display: `project.dataset.table` or `gs://bucket/directory`."""
    if dataset.namespace == BIGQUERY_NAMESPACE:
        return dataset.name
    if "://" in dataset.namespace:
        return f"{dataset.namespace}/{dataset.name.lstrip('/')}"
    return f"{dataset.namespace}:{dataset.name}"
