"""Web addresses that a user gives."""

from urllib.parse import urlsplit


def is_web_address(url: object) -> bool:
    """Whether this is an http or https address with a host, and a valid port if it has one."""
    if not isinstance(url, str):
        return False
    try:
        parts = urlsplit(url)
        return parts.scheme in ("http", "https") and bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False
