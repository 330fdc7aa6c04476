"""Resolve a local or `gs://` path to an fsspec file system."""

import os
from typing import TYPE_CHECKING

from bq_lineage.errors import InputFileError, LineageError

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

StrPath = str | os.PathLike[str]


def resolve_filesystem(path: StrPath) -> tuple["AbstractFileSystem", str]:
    """Return the file system of `path`, and the path within that file system."""
    name = os.fspath(path)
    if name.startswith("gs://"):
        return _create_gcs_filesystem(name), name.removeprefix("gs://")
    if "://" in name:
        raise LineageError(f"{name.partition('://')[0]}://...: only local paths and gs:// URIs are supported.")
    from fsspec.implementations.local import LocalFileSystem

    return LocalFileSystem(), os.path.abspath(os.path.expanduser(name))


def _create_gcs_filesystem(name: str) -> "AbstractFileSystem":
    from google.auth.exceptions import GoogleAuthError

    try:
        # fsspec's default is a subclass that requires an additional permission and grpc.aio, which breaks on fork.
        from gcsfs.core import GCSFileSystem
    except ImportError:
        raise InputFileError(name, "Cloud Storage paths need the package's `gcs` extra. Install it.") from None
    # By default, gcsfs falls back to anonymous access when it finds no credentials, and every call is denied.
    token = "anon" if os.environ.get("STORAGE_EMULATOR_HOST") else "google_default"
    try:
        return GCSFileSystem(token=token, use_listings_cache=False)  # other tasks write concurrently
    except (GoogleAuthError, ValueError):
        raise InputFileError(
            name, "no Google credentials were found. Run `gcloud auth application-default login`."
        ) from None
