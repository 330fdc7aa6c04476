"""Read `.df-credentials.json`, which specifies the project, location and identity of Dataform's jobs."""

import json
from dataclasses import dataclass
from pathlib import Path

from pydantic import Field

from bq_lineage.credentials import CredentialsConfig
from bq_lineage.errors import LineageError
from bq_lineage.sources.dataform.proto import ProtoMessage
from bq_lineage.sources.files import STDIN, StrPath, read_text

FILE_NAME = ".df-credentials.json"
_MAX_FILE_SIZE = 2**20
_RECREATE_ADVICE = "Create the file again with `dataform init-creds`."


@dataclass(frozen=True, kw_only=True)
class DataformCredentials(CredentialsConfig):
    project: str
    location: str | None = None


class _CredentialsFile(ProtoMessage):
    project_id: str = Field(min_length=1)
    location: str | None = None
    credentials: str | None = None
    impersonate_service_account: str = ""
    universe_domain: str = ""


def read_credentials(path: StrPath) -> DataformCredentials | None:
    """Return the credentials in a project directory or beside a graph file, if there are any."""
    file = (Path(path) if Path(path).is_dir() else Path(path).parent) / FILE_NAME
    return read_credentials_file(file) if path != STDIN and file.is_file() else None


def read_credentials_file(file: StrPath) -> DataformCredentials:
    """Parse `file`. The parsers' own errors are not propagated, because they quote the key."""
    try:
        content = _CredentialsFile.model_validate_json(read_text(file, _MAX_FILE_SIZE))
    except ValueError:
        raise LineageError(f"{file}: not a JSON object with a `projectId`. {_RECREATE_ADVICE}") from None
    try:
        key = json.loads(content.credentials) if content.credentials else {}
    except (ValueError, RecursionError):
        key = None
    if not isinstance(key, dict):
        raise LineageError(f"{file}: `credentials` is not the text of a JSON key file. {_RECREATE_ADVICE}")
    return DataformCredentials(
        project=content.project_id,
        location=content.location or None,
        key=key or None,
        impersonated_account=content.impersonate_service_account.strip() or None,
        universe_domain=content.universe_domain.strip().lower() or None,
    )
