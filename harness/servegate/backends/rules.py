"""Holds a cell to the rules, with no GPU, image or network."""

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from servegate.backends.command import Violation
from servegate.backends.launch import PORTS, Placement
from servegate.backends.registry import backend_for
from servegate.backends.rulebook import general, kimi, offload, precision
from servegate.backends.rulebook.rule import Rule, Subject
from servegate.catalog.cell import Cell

__all__ = ["REFUSALS", "RULES", "Violation", "violations"]

RULES = (*general.RULES, *kimi.RULES, *offload.RULES)
REFUSALS = ("owned_flag", "tier_backend", "tier_budget", "tier_setting", "forced_curve")
"""What a backend itself refuses, because there is no command that does what the cell says."""


def violations(cell: Cell, image_env: Mapping[str, str] | None = None) -> list[Violation]:
    """What the cell breaks and has not waived. `image_env` is the image's baked environment, if known."""
    backend = backend_for(cell)
    command = backend.command(cell, Placement(ports=tuple(range(PORTS))))
    subject = Subject(cell, backend, command, image_env)
    rules = (*RULES, *precision.rules(cell.model))
    found = [
        Violation(rule.name, field, _message(rule, fix))
        for rule in rules
        if rule.covers(cell) and (rule.firm or rule.name not in cell.waive)
        for field, fix in rule.check(subject)
    ]
    return [*command.refusals, *found, *_bad_waivers(cell, rules)]


def _message(rule: Rule, fix: str) -> str:
    return f"{fix}. {rule.reason}" + ("" if rule.firm else f" (to run it anyway, waive {rule.name})")


def _bad_waivers(cell: Cell, rules: tuple[Rule, ...]) -> Iterator[Violation]:
    waivable = [rule.name for rule in rules if not rule.firm]
    for name, reason in cell.waive.items():
        if name in waivable:
            if not reason.strip():
                yield Violation("waive", ("waive", name), "a waiver is recorded with its reason; give one")
        elif name in REFUSALS or any(rule.name == name for rule in rules):
            yield Violation("waive", ("waive", name), f"{name} cannot be waived; remove the waiver")
        else:
            near = get_close_matches(name, waivable, n=1)
            hint = f"did you mean {near[0]}?" if near else f"the rules are: {', '.join(waivable)}"
            yield Violation("waive", ("waive", name), f"there is no rule {name!r}; {hint}")
