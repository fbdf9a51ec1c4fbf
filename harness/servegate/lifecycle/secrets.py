"""The values that must reach no file and no report."""

import json
import os
import re

from servegate.catalog.site import Site

_SECRET_NAME = re.compile(r"(^|_)(TOKEN|SECRET|PASSWORD|API_KEY|ACCESS_KEY)$")
_SHORTEST = 6
"""Masking a shorter value, such as `1`, would garble every log."""


def secret_values(site: Site) -> list[str]:
    named = {*site.secrets, site.api_key_env}
    return sorted(
        {
            value
            for name, value in os.environ.items()
            if len(value) >= _SHORTEST and (name in named or _SECRET_NAME.search(name))
        }
    )


def without_secret_names(env: dict[str, str]) -> dict[str, str]:
    return {name: "***" if _SECRET_NAME.search(name) else value for name, value in env.items()}


def redact(text: str, secrets: list[str]) -> str:
    for secret in secrets:
        text = text.replace(secret, "***").replace(json.dumps(secret, ensure_ascii=False)[1:-1], "***")
    return text
