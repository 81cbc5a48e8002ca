"""Tells this machine's own addresses from others, and hides an address's secrets."""

import ipaddress
import re
from contextlib import suppress


def is_loopback(host: str | None) -> bool:
    with suppress(ValueError):
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    return False


def shown_url(url: str) -> str:
    """Without a password or a query, which may be secret."""
    return re.sub(r"(?<=//)[^/]*@|\?.*", "", url)
