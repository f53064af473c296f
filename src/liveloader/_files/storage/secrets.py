"""Taking passwords and signatures out of URLs, and out of text that quotes them."""

from __future__ import annotations

import hashlib
import re
import urllib.parse

from ..._formats.readers import format_of

_PARTS = re.compile(r"::(?=[\w+.-]+(?:://|::))")
_USER = re.compile(r"([\w+.-]+)://([^/?#]*|[^/?#:@\[]*:(?!\d*(?:[/?#]|$))[^@]*)@")
"""The user and password. The second branch is for a password with "/" or "#" left unescaped."""
_NO_PASSWORD = ("github", "gist")
"""The protocols whose `a:b@` is an owner and a repository."""
_SIGNATURE = re.compile(
    r"x-(amz|goog|oss|obs|bce|tos|xet)-.*|q-(ak|sign-.*|key-time)|temp_url_.*|hdn(ts|ea)"
    r"|.*(signature|secret|passw(or)?d|credentials?|hmac|jwt|(access|api|auth|private)[-_]?key).*"
    r"|.*(access|auth|api|private|security|session|id|bearer|hf)[-_]?token"
    r"|sig|sign|pwd?|pass|auth|authorization|expires?|policy|key-pair-id|googleaccessid",
    re.IGNORECASE,
)
"""The names of parameters that grant access, or change whenever a URL is signed."""
_AZURE_SIGNATURE = re.compile(r"s(v|s|r|rt|p|t|e|i|ip|pr|dd|es|k\w+|[au]?u?oid|cid)")
_AMBIGUOUS = re.compile(r".*(token|key|ticket|session).*|code", re.IGNORECASE)
"""The names of parameters that may grant access, and may as well say which file is meant."""
_QUOTED_URL = re.compile(r"[\w+.-]+://[^\s'\"<>]+|/[^\s'\"<>?]*\?[^\s'\"<>]+")
_SHORTEST_SECRET = 4


def public_url(url: str) -> str:
    """Return a URL without its secrets, which is the same however it was signed."""
    if "@" not in url and "?" not in url:
        return url
    return "::".join(_split(part)[0] for part in _PARTS.split(url))


def unsigned_url(url: str) -> str:
    """Return `public_url`, but with any parameter that may say which file is meant as it is."""
    return "::".join(_split(part, hashed=False)[0] for part in _PARTS.split(url))


def without_secrets(text: str, url: str) -> str:
    """Return a text without the secrets of `url`, or of any URL that it quotes."""
    text = text.replace(url, public_url(url))
    text = _QUOTED_URL.sub(lambda quoted: public_url(quoted[0]), text)
    for part in _PARTS.split(url):
        for secret in _split(part)[1]:
            for spelled in {secret, urllib.parse.unquote(secret)}:
                text = text.replace(spelled, "***") if len(spelled) >= _SHORTEST_SECRET else text
    return text


def digest(text: str) -> str:
    return "~" + hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


def _split(url: str, hashed: bool = True) -> tuple[str, list[str]]:
    """Return an unchained URL without its secrets, and those."""
    secrets = []
    if (match := _USER.match(url)) and match[1] not in _NO_PASSWORD:
        user, _, password = match[2].partition(":")
        # Over HTTP a token often stands for the user. Elsewhere the user may be a container.
        kept = "" if match[1].lower().startswith("http") else f"{user}@"
        secrets += re.split("[/?#]", password or user * (not kept))
        url = f"{match[1]}://{kept}{url[match.end() :]}"
    base, _, query = url.partition("?")
    if not query:
        return url, secrets
    parameters = [parameter.partition("=") for parameter in query.split("&")]
    is_azure = any(name == "sig" for name, _, _ in parameters)
    names_a_file = format_of(base.rpartition("/")[2]) is not None
    public = []
    for name, equals, value in parameters:
        is_ambiguous = bool(value and _AMBIGUOUS.fullmatch(name))
        if (value and _SIGNATURE.fullmatch(name)) or (is_ambiguous and names_a_file):
            secrets.append(value)
        elif is_ambiguous and not value.startswith("~"):
            secrets.append(value)
            public.append(f"{name}={digest(value) if hashed else value}")
        elif not (is_azure and _AZURE_SIGNATURE.fullmatch(name)):
            public.append(name + equals + value)
    return base + "?" * bool(public) + "&".join(public), secrets
