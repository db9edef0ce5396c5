"""Web addresses, of models and of whatever a dataset fetches."""

from __future__ import annotations

import ipaddress
import re
from urllib.parse import urlsplit


def is_web_address(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def without_credentials(text: str) -> str:
    """For showing and storing: web addresses lose the user and password before their host."""
    return re.sub(r"(https?://)[^/\s]*@", r"\1", text)


def is_loopback(url: str | None) -> bool:
    try:
        host = urlsplit(url or "").hostname or ""
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
