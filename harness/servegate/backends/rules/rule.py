"""A rule, and the cell as a rule sees it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

from servegate.backends.base import Backend, Requested
from servegate.backends.flags import Flags, leaves, same, words
from servegate.backends.launch import Command
from servegate.backends.tiers import HICACHE, TRANSFER
from servegate.catalog.cell import Cell, Model, PrecisionRule
from servegate.catalog.spec import Problems
from servegate.client.endpoint import Dialect
from servegate.registry import backend_for

_CONNECTORS = {
    "SimpleCPUOffload": "vllm-simple",
    "Offloading": "vllm-native",
    "LMCache": "lmcache",
    "lmcache": "lmcache",
    "Mooncake": "mooncake",
    "mooncake": "mooncake",
}


@dataclass(frozen=True)
class RuleContext:
    cell: Cell
    backend: Backend
    command: Command
    image_env: Mapping[str, str] | None

    @property
    def flags(self) -> Flags:
        """With those that the tier adds."""
        return self.command.flags

    @property
    def env(self) -> dict[str, str]:
        """The final environment, as far as it is known."""
        return {**(self.image_env or {}), **self.command.env}

    @property
    def requested(self) -> Requested:
        return self.backend.requested(self.cell)

    @property
    def dialect(self) -> Dialect:
        """Of what takes the requests, which for a worker is its router."""
        return ((self.cell.role and self.backend.disaggregation) or self.backend).dialect

    @property
    def tiers(self) -> set[str]:
        """The tiers that the command turns on, whether by `offload` or by the cell's own flags."""
        connectors = [str(value) for _, value in leaves(self.flags.config(TRANSFER))]
        found = {tier for part, tier in _CONNECTORS.items() if any(part in name for name in connectors)}
        if self.cell.role:
            # That is its transport.
            found.discard("mooncake")
        if "--kv-offloading-size" in self.flags:
            found.add("lmcache" if self.flags.text("--kv-offloading-backend") == "lmcache" else "vllm-native")
        if HICACHE in self.flags:
            found.add("hicache")
        if self.flags.text("--hicache-storage-backend") == "mooncake":
            found.add("mooncake")
        return found

    @property
    def context_flag(self) -> str:
        return "--context-length" if "--context-length" in self.flags else "--max-model-len"


Check = Callable[[RuleContext], Problems]


@dataclass(frozen=True)
class Rule:
    """Something that a cell must hold before anything starts. Rules of one name are waived together."""

    name: str
    reason: str
    check: Check
    backends: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    """Patterns for the last part of the repo."""
    images: tuple[str, ...] = ()
    """Patterns for the images on which it was seen. Each scope that is empty allows all."""
    firm: bool = False
    """It cannot be waived."""
    on_flags: bool = False
    """It holds only for a backend with `plain_flags`."""

    def covers(self, cell: Cell) -> bool:
        return (
            (not self.backends or cell.backend in self.backends)
            and (not self.on_flags or backend_for(cell).plain_flags)
            and is_model(cell, self.models)
            and _matches((cell.image or "").removeprefix("docker.io/"), self.images)
        )


class RuleSet(list[Rule]):
    """The rules of one subject, in the order in which they are written."""

    def rule(self, name: str, reason: str, **scope: Any) -> Callable[[Check], Rule]:
        """Decorates a check. `scope` holds the other fields of `Rule`."""

        def add(check: Check) -> Rule:
            self.append(Rule(name, reason, check, **scope))
            return self[-1]

        return add


def is_model(cell: Cell, patterns: tuple[str, ...]) -> bool:
    return _matches(cell.model.repo.rstrip("/").rpartition("/")[2], patterns)


def _matches(text: str, patterns: tuple[str, ...]) -> bool:
    return not patterns or any(fnmatchcase(text.lower(), pattern.lower()) for pattern in patterns)


def precision_rules(model: Model) -> list[Rule]:
    return [
        Rule(name, rule.reason.rstrip("."), partial(_check_precision, rule))
        for name, rule in model.precision.items()
    ]


def _check_precision(rule: PrecisionRule, context: RuleContext) -> Problems:
    cell, flags = context.cell, context.flags
    image_may_set_it = context.image_env is None and cell.image and cell.runtime != "process"
    for name, wanted in rule.env.items():
        found = context.env.get(name)
        if found is None and not image_may_set_it:
            yield ("env", name), f"{name} is not set; set it to {wanted}"
        elif found is not None and found != wanted:
            setter = "the cell" if name in context.command.env else "the image"
            yield ("env", name), f"{setter} sets {name} to {found}; set it to {wanted} in `env`"
    for flag, value in (rule.if_given | rule.args).items():
        if (flag in flags or flag in rule.args) and not same(flags.get(flag), value):
            given = flags.text(flag) if flag in flags else "not given"
            yield flags.field(flag), f"{flag} is {given}; set it to {' '.join(words(value)) or 'true'}"
    for flag in rule.without:
        if flag in flags:
            yield flags.field(flag), f"{flag} is not allowed; remove it"
