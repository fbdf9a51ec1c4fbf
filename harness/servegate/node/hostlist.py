"""Slurm's way to write many nodes, such as `gpu[01-04,07],login1`. Spur has no command that expands it."""

import re

_ITEM = re.compile(r"(?:\[[^\]]*\]|[^,\s])+")
_SPAN = r"\d{1,6}(?:-\d{1,6})?"
_BRACKET = re.compile(rf"\[({_SPAN}(?:,{_SPAN})*)\]")


def hostnames(hosts: str | None) -> set[str]:
    """What makes no sense stays as it is, and so names no node."""
    return {name for item in _ITEM.findall(hosts or "") for name in _expanded(item) or [item]}


def _expanded(item: str) -> list[str]:
    if not (bracket := _BRACKET.search(item)):
        return [item]
    head, tails = item[: bracket.start()], _expanded(item[bracket.end() :])
    spans = (span.partition("-")[::2] for span in bracket[1].split(","))
    numbers = (str(n).zfill(len(low)) for low, high in spans for n in range(int(low), int(high or low) + 1))
    return [f"{head}{number}{tail}" for number in numbers for tail in tails]
