"""The certificate authorities that every request to a server trusts. The load client imports this."""

import os
import ssl
from functools import cache
from pathlib import Path

from servegate.errors import InputError

_VARIABLES = ("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE")


def tls_context() -> ssl.SSLContext:
    """The system's, those that `requests` ships, and any that the environment names."""
    return _context(tuple((name, path) for name in _VARIABLES if (path := os.environ.get(name))))


@cache
def _context(bundles: tuple[tuple[str, str], ...]) -> ssl.SSLContext:
    from requests.utils import DEFAULT_CA_BUNDLE_PATH

    context = ssl.create_default_context()
    for name, path in (("requests", DEFAULT_CA_BUNDLE_PATH), *bundles):
        folder = Path(path).is_dir()
        try:
            context.load_verify_locations(cafile=None if folder else path, capath=path if folder else None)
        except OSError as error:
            raise InputError(f"{name}: {path}: {error.strerror}; name a file of PEM certificates") from None
    return context
