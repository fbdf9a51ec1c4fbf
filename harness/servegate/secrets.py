"""What a secret is, and how one is taken out of text."""

import json
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING
from urllib.parse import quote, unquote

if TYPE_CHECKING:
    from servegate.config.site import Site

MASK = "***"
SHORTEST = 6
"""Masking a shorter value, such as `1`, would garble every log."""

_CREDENTIAL = re.compile(
    r"(^|_)(api_?keys?|(secret|access|private|license)_key|password|passwd|secret"
    r"|(hf|hub|auth|access|api|bearer|session|secret|github|gh|gitlab|slack|modelscope)_token)$|^token$"
)
_MODELS_TOKEN = ("_PER_TOKEN", "_EOS_TOKEN", "_BOS_TOKEN", "_PAD_TOKEN")
_SETTING = re.compile(r"(?i)\d{1,9}|true|false|on|off")
_URL_PASSWORD = re.compile(
    r"""
    (?P<before> ://[^\s/?#:"]*: | https?://(?=[\w-]{20,}@) )  # A long login with no password is a token.
    (?! \$\{?[A-Z_][A-Z\d_]*\}?@ )                           # A shell's variable only names one.
    (?P<password> [^\s/?#"]+ )
    (?= @(?!sha256:) )
    """,
    re.VERBOSE,
)
_ELLIPSIS = re.compile(r"(\.\.\.|…)")


def is_secret(name: str) -> bool:
    return name.endswith("_TOKEN") or _is_credential(name)


def looks_secret(name: str, value: object = None) -> bool:
    """For a cell, which may hold what is plainly a setting, such as `QUANT_PER_TOKEN` or `MAX_TOKEN: 8`."""
    setting = name.endswith(_MODELS_TOKEN) or _SETTING.fullmatch(str(value))
    return is_secret(name) and value is not True and value != "" and (_is_credential(name) or not setting)


def _is_credential(name: str) -> bool:
    return bool(_CREDENTIAL.search(name.lower().replace("-", "_").strip("_")))


def without_secret_names(env: Mapping[str, str], site: "Site") -> dict[str, str]:
    return {name: MASK if _holds_secret(name, site) else mask_urls(value) for name, value in env.items()}


def secret_values(site: "Site", definition: object = None) -> list[str]:
    """Those of this process's environment, the site and a cell's `definition`, each in all its spellings."""
    values = [value for name, value in os.environ.items() if _holds_secret(name, site)]
    values += url_passwords([os.environ, site.container.env, definition])
    return sorted({each for value in values for each in spellings(value)})


def url_passwords(data: object) -> Iterator[str]:
    """Those of the URLs in a text, or in maps and lists of texts: as written, and as a client sends them."""
    if isinstance(data, str):
        for found in _URL_PASSWORD.finditer(data):
            yield from (found["password"], unquote(found["password"]))
    elif isinstance(data, Mapping | list):
        for each in data.values() if isinstance(data, Mapping) else data:
            yield from url_passwords(each)


def mask_urls(text: str) -> str:
    """Its place in a URL tells a password, however short or ordinary it is."""
    return _URL_PASSWORD.sub(rf"\g<before>{MASK}", text) if "@" in text else text


def _holds_secret(name: str, site: "Site") -> bool:
    return name in (*site.secrets, site.api_key_env) or is_secret(name)


def spellings(secret: str) -> set[str]:
    """As it may come back in JSON, a repr, a URL or a shell's word, or with its lines apart."""
    if len(secret) < SHORTEST:
        return set()
    raw = os.fsencode(secret.strip())
    found = {secret.strip(), raw.decode(errors="surrogateescape"), raw.decode(errors="replace")}
    # Twice, as an error's body is often quoted within another.
    for _ in range(2):
        found |= {escaped for text in found for escaped in _escaped(text)}
    found |= {secret, quote(raw, safe=""), repr(raw)[2:-1], secret.replace("'", "'\"'\"'")}
    found |= {" ".join(secret.split()), *(line.strip() for line in secret.splitlines() if len(line) >= 16)}
    return {text for text in found if len(text) >= SHORTEST}


def _escaped(text: str) -> set[str]:
    quoted = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
    # Python escapes a ' only in text that also holds a ".
    return {*(each[1:-1] for each in quoted), repr(f'{text}"')[1:-2]}


def redact(text: str, secrets: Iterable[str]) -> str:
    """Also what is left of a secret where the text was clipped: at its ends, and at an ellipsis."""
    text, longest_first = mask_urls(text), sorted(secrets, key=len, reverse=True)
    for secret in longest_first:
        if secret.isdecimal():
            # Within a longer number, it is part of a figure.
            text = re.sub(rf"(?<!\d)(?<!\d\.){secret}(?!\d)", MASK, text)
        else:
            text = text.replace(secret, MASK)
    for secret in longest_first:
        if secret[:SHORTEST] in text or secret[-SHORTEST:] in text:
            text = "".join(_without_halves(piece, secret) for piece in _ELLIPSIS.split(text))
    return text


def _without_halves(text: str, secret: str) -> str:
    for size in range(min(len(secret) - 1, len(text)), SHORTEST - 1, -1):
        if text.endswith(secret[:size]):
            text = text[:-size] + MASK
        if text.startswith(secret[-size:]):
            text = MASK + text[size:]
    return text
