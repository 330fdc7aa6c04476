"""Load credentials for Google APIs. google-auth's error messages can quote keys, so they are never passed on."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from bq_lineage.errors import HIDDEN_VALUE, InvalidArgumentError, LineageError

LOGIN_HINT = "Run `gcloud auth application-default login`, or set GOOGLE_APPLICATION_CREDENTIALS."
DEFAULT_UNIVERSE_DOMAIN = "googleapis.com"

_SCOPES = ["https://www.googleapis.com/auth/cloud-platform"]
_UNSUPPORTED_KEY_TYPES = ("impersonated_service_account", "external_account_authorized_user", "gdch_service_account")
_KEY_DESCRIPTION = "The key passed as `credentials`, or in .df-credentials.json,"


@dataclass(frozen=True, kw_only=True)
class CredentialsConfig:
    """A description of credentials, which `load_credentials` resolves when the first call needs them."""

    key: Mapping[str, Any] | None = field(default=None, repr=False)
    """The content of a Google key file. None means the application default credentials."""
    impersonated_account: str | None = None
    universe_domain: str | None = None

    @property
    def is_default(self) -> bool:
        return not (self.key or self.impersonated_account or self.universe_domain)


class CallerIdentity(NamedTuple):
    """The credentials that authenticate API calls, and their project if they have one."""

    credentials: Any = None
    project: str | None = None

    @property
    def iam_member(self) -> str:
        """The IAM principal. With metadata server credentials, the email is known only after the first call."""
        email = getattr(self.credentials, "service_account_email", None)
        return f"serviceAccount:{email}" if isinstance(email, str) and "@" in email else "user:YOUR_EMAIL"


def get_universe_domain(credentials: Any) -> str:
    """Return the universe domain that a CredentialsConfig or a key names, without loading the credentials."""
    if isinstance(credentials, CredentialsConfig):
        return credentials.universe_domain or get_universe_domain(credentials.key)
    domain = credentials.get("universe_domain") if isinstance(credentials, Mapping) else None
    return str(domain or DEFAULT_UNIVERSE_DOMAIN).strip().lower()


def load_credentials(credentials: Any) -> CallerIdentity:
    """Load `credentials`: a google-auth object, a key as a dict, or None for application default credentials."""
    import google.auth
    from google.auth.exceptions import GoogleAuthError

    if isinstance(credentials, CredentialsConfig):
        return _load_from_config(credentials)
    if isinstance(credentials, str | bytes):
        requirement = "must be google-auth credentials or a key as a dict, not text"
        raise InvalidArgumentError("credentials", HIDDEN_VALUE, requirement)
    if credentials is None:
        try:
            return CallerIdentity(*google.auth.default(scopes=_SCOPES))
        except (GoogleAuthError, OSError, ValueError):
            raise LineageError(f"No usable Google credentials were found. {LOGIN_HINT}") from None
    if isinstance(credentials, Mapping):
        try:
            credentials = _load_key(dict(credentials))
        except (GoogleAuthError, AttributeError, KeyError, TypeError, ValueError):
            raise LineageError(f"{_KEY_DESCRIPTION} cannot be read. Download it again.") from None
    return CallerIdentity(credentials, getattr(credentials, "project_id", None))


def _load_from_config(config: CredentialsConfig) -> CallerIdentity:
    key = config.key
    if key and config.universe_domain:
        key = {"universe_domain": config.universe_domain, **key}
    caller = load_credentials(key)
    if not config.impersonated_account:
        return caller
    from google.auth import impersonated_credentials

    credentials = impersonated_credentials.Credentials(caller.credentials, config.impersonated_account, _SCOPES)
    return CallerIdentity(credentials, caller.project)


def _load_key(key: dict[str, Any]) -> Any:
    """Load `key` by its type. It can come from an untrusted project, so keys that run an executable are rejected."""
    from google.auth import identity_pool
    from google.oauth2 import credentials, service_account

    loaders: dict[str, Any] = {
        "service_account": service_account.Credentials.from_service_account_info,
        "authorized_user": credentials.Credentials.from_authorized_user_info,
        "external_account": identity_pool.Credentials.from_info,
    }
    if key["type"] in _UNSUPPORTED_KEY_TYPES or {"executable", "environment_id"} & set(
        key.get("credential_source", ())
    ):
        raise LineageError(
            f"{_KEY_DESCRIPTION} has an unsupported type. Save it as a file and set GOOGLE_APPLICATION_CREDENTIALS."
        )
    return loaders[key["type"]](key, scopes=_SCOPES)
