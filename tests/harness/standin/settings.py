"""The STANDIN_* variables, which __main__.py documents."""

import os
import sys
from dataclasses import dataclass, fields

from standin.faults import is_first_start

START_FAULTS = ("exit_start", "never_ready", "wrong_model", "ignore_sigterm")
REQUEST_FAULTS = ("crash", "freeze", "oom", "flood", "error_event", "http_500", "short_output")


@dataclass
class Settings:
    ttft_ms: float = 1
    itl_ms: float = 0.2
    crowd_ms: float = 0
    start_s: float = 0
    answers: str = ""
    wrong: float = 0
    truncate: float = 0
    empty: float = 0
    seed: int = 0
    slip: float = 0
    logprob_noise: float = 0
    logprob_shift: float = 0
    reasoning: str = ""
    accept: float = 0
    block_size: int = 0
    context: int = 262144
    pool: int = 262144
    tier: str = ""
    kv: str = ""
    host_pool: int = 2**30
    metrics: str = ""
    api_key: str = ""
    record: str = ""
    starts: str = ""
    clock: str = ""
    parent: int = 0
    fault: str = ""
    fault_after: int = 0
    fault_line: str = ""
    fault_once: str = ""
    flood_mb: float = 8


def from_environment(env=os.environ):
    given = {field: env.get(f"STANDIN_{field.name.upper()}") for field in fields(Settings)}
    settings = Settings(**{field.name: field.type(text) for field, text in given.items() if text})
    if settings.fault not in ("", *START_FAULTS, *REQUEST_FAULTS):
        sys.exit(f"stand-in: unknown STANDIN_FAULT {settings.fault!r}")
    if settings.kv not in ("", "recompute", "follow"):
        sys.exit(f"stand-in: unknown STANDIN_KV {settings.kv!r}")
    if settings.fault_once and not is_first_start(settings.fault_once):
        settings.fault = ""
    return settings
