"""Loopback and origin checks for URLs."""

import ipaddress
from urllib.parse import urlsplit


def get_url_origin(url: str) -> str:
    """Return the scheme, host and port of `url`, in lower case."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc}".lower()


def is_loopback(url: str) -> bool:
    """Return whether the host of `url` is `localhost`, a loopback address or the unspecified address."""
    host = urlsplit(url).hostname or ""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return address.is_loopback or address.is_unspecified
