"""Load the trusted CA certificates and the client certificate for an HTTPS backend."""

import os
import re
import ssl
import warnings
from urllib.parse import urlsplit

from requests.utils import DEFAULT_CA_BUNDLE_PATH
from urllib3.exceptions import InsecureRequestWarning
from urllib3.util import create_urllib3_context

from bq_lineage.delivery.destinations.http.backend import HttpBackend
from bq_lineage.errors import LineageError


def create_tls_context(backend: HttpBackend) -> ssl.SSLContext:
    """Return the TLS context for `backend`.

    If no CA bundle is set, it trusts the system's certificates (SSL_CERT_FILE) and the default bundle of requests.
    """
    should_verify = backend.verify_tls or backend.ca_bundle_path
    context = create_urllib3_context(cert_reqs=ssl.CERT_REQUIRED if should_verify else ssl.CERT_NONE)
    bundle_path = backend.ca_bundle_path or os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    try:
        if not should_verify:  # the user disabled verification, and urllib3 would warn about it for every event
            host_pattern = re.escape(urlsplit(backend.url.origin).hostname or "")
            warnings.filterwarnings("ignore", f".* host '{host_pattern}'", InsecureRequestWarning)
        elif bundle_path:
            path = os.path.expanduser(bundle_path)
            if os.path.isdir(path):
                context.load_verify_locations(capath=path)
            else:
                context.load_verify_locations(cafile=path)
        else:
            context.load_default_certs()
            context.load_verify_locations(DEFAULT_CA_BUNDLE_PATH)
    except (OSError, ValueError):
        raise LineageError(
            f"Cannot load CA bundle {bundle_path!r}. It must be a PEM file with the certificate of the server's CA."
        ) from None
    if backend.client_cert_path:
        try:
            key_path = backend.client_key_path and os.path.expanduser(backend.client_key_path)
            # Without `password`, OpenSSL would prompt on the terminal for an encrypted key.
            context.load_cert_chain(os.path.expanduser(backend.client_cert_path), key_path, password="")
        except (OSError, ValueError):
            raise LineageError(
                f"Cannot load client certificate {backend.client_cert_path!r} or its key. "
                "Set `clientCertPath` and `clientKeyPath` to unencrypted PEM files."
            ) from None
    return context
