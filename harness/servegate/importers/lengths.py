"""A benchmark's random prompts, as a workload of fixed lengths."""

from typing import Any

from servegate.gates.perf.spec import FixedLength, Range

USUAL_RATIO = 0.8
"""ATOM's and InferenceX's clients draw each length from this share of it up to the whole."""


def workload_name(inp: int, out: int) -> str:
    return f"{inp}_{out}" if inp % 1024 or out % 1024 else f"{inp // 1024}k{out // 1024}k"


def workload(inp: int, out: int, ratio: float, **fields: Any) -> FixedLength:
    return FixedLength(input=_length(inp, ratio), output=_length(out, ratio), **fields)


def _length(tokens: int, ratio: float) -> int | Range:
    return tokens if ratio == 1 else Range(min=max(1, int(tokens * ratio)), max=tokens)
