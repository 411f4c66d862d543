"""Tells URLs from paths, and keeps their credentials out of all that is printed or stored."""

import re
from typing import Any
from urllib.parse import parse_qsl

HIDDEN = "REDACTED"
# Any other query may be a credential, whatever its keys are called.
_PUBLIC_QUERY_KEYS = {"download", "raw", "dl", "versionid"}
_URL_IN_TEXT = re.compile(r"""[A-Za-z][\w+-]+://\S*[^\s.,:;'")\]}]""")
# A user's name alone is a secret only on the web. In abfs://container@account it is part of the address.
_LOGIN = re.compile(r"(?<=://)[^/?]*:[^/?]*@|(?<=http://)[^/?]+@|(?<=https://)[^/?]+@", re.IGNORECASE)


def is_url(name: object) -> bool:
    return bool(re.match(r"(?!file://)[A-Za-z][\w+-]+://", str(name)))


def is_http(url: str) -> bool:
    return url.lower().startswith(("http://", "https://"))


def split_query(url: str) -> tuple[str, str]:
    """In an object store's URL, a question mark that no `key=value` follows is a wildcard."""
    address, _, query = url.partition("?")
    if is_http(url) or "=" in query.partition("/")[0]:
        return address, query
    return url, ""


def without_credentials(value: Any) -> Any:
    """A URL, or nested options, as they may be shown."""
    if isinstance(value, dict):
        return {key: without_credentials(item) for key, item in value.items()}
    if isinstance(value, list):
        return [without_credentials(item) for item in value]
    if not (isinstance(value, str) and is_url(value)):
        return value
    address, query = split_query(value)
    address = _LOGIN.sub(f"{HIDDEN}@", address)
    if not query:
        return address
    keys = {key.lower() for key, _ in parse_qsl(query, keep_blank_values=True)}
    return f"{address}?{query if keys <= _PUBLIC_QUERY_KEYS else HIDDEN}"


def hide_credentials_in(message: str) -> str:
    return _URL_IN_TEXT.sub(lambda url: without_credentials(url[0]), message)


def has_lost_credentials(url: str) -> bool:
    return is_url(url) and (f"://{HIDDEN}@" in url or url.endswith(f"?{HIDDEN}"))
