"""Holds a cell to the rules, with no GPU, image or network."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from servegate.backends.launch import Command, FieldProblem, Placement, port_count
from servegate.backends.rules import general, kimi, offload
from servegate.backends.rules.rule import Rule, RuleContext, precision_rules
from servegate.catalog.cell import Cell
from servegate.catalog.roles import ROUTER, field_of, router_cell, worker_cell
from servegate.registry import backend, backend_for, gates, registered
from servegate.text import hint

REFUSALS = ("owned_flag", "tier_backend", "tier_budget", "tier_setting", "forced_curve", "roles")
"""What a backend itself refuses, because there is no command that does what the cell says."""
HOST_FILES = "host_files"
"""The rule that a container sees each file that its cell names. It is the runtime that holds a cell to it."""


def shared_rules() -> list[Rule]:
    """Those that do not come from a cell's own model or backend."""
    of_gates = (rule for gate in gates().values() for rule in gate.rules)
    return [*general.RULES, *of_gates, *kimi.RULES, *offload.RULES]


def rule_problems(cell: Cell, image_env: Mapping[str, str] | None = None) -> list[FieldProblem]:
    """What the cell breaks and has not waived. `image_env` is the image's baked environment, if known."""
    if not cell.roles:
        return _of_server(cell, image_env)
    if not (pairing := backend(cell.backend).disaggregation):
        able = ", ".join(name for name in registered("backends") if backend(name).disaggregation)
        return [FieldProblem("roles", ("roles",), f"{cell.backend} has no router; use one of: {able}")]
    if len(named := {pairing.transport(worker_cell(cell, role)) for role in cell.roles.of_workers}) > 1:
        message = f"prefill's and decode's flags name {' and '.join(sorted(named))}; both must use one"
        return [FieldProblem("roles", ("transport",), message)]
    found = {role: _of_server(worker_cell(cell, role), image_env) for role in cell.roles.of_workers}
    found[ROUTER] = _command(router_cell(cell)).problems
    placed = (replace(it, field=field_of(cell, role, it.field)) for role in found for it in found[role])
    return list(dict.fromkeys(placed))


def _command(cell: Cell) -> Command:
    return backend_for(cell).command(cell, Placement(ports=tuple(range(port_count(cell)))))


def _of_server(cell: Cell, image_env: Mapping[str, str] | None) -> list[FieldProblem]:
    backend, command = backend_for(cell), _command(cell)
    context = RuleContext(cell, backend, command, image_env)
    rules = (*shared_rules(), *backend.rules, *precision_rules(cell.model))
    found = [
        FieldProblem(rule.name, field, _message(rule, fix))
        for rule in rules
        if rule.covers(cell) and (rule.firm or rule.name not in cell.waive)
        for field, fix in rule.check(context)
    ]
    return [*command.problems, *found, *_bad_waivers(cell, rules)]


def _message(rule: Rule, fix: str) -> str:
    anyway = "" if rule.firm else f" (to run it anyway, add `waive: {{{rule.name}: your reason}}`)"
    return f"{fix}. {rule.reason}{anyway}"


def _bad_waivers(cell: Cell, rules: tuple[Rule, ...]) -> Iterator[FieldProblem]:
    waivable = [*dict.fromkeys(rule.name for rule in rules if not rule.firm), HOST_FILES]
    for name, reason in cell.waive.items():
        if name in waivable:
            if not reason.strip():
                yield FieldProblem("waive", ("waive", name), "a waiver is recorded with its reason; give one")
        elif name in REFUSALS or any(rule.name == name for rule in rules):
            yield FieldProblem("waive", ("waive", name), f"{name} cannot be waived; remove the waiver")
        else:
            yield FieldProblem("waive", ("waive", name), f"there is no rule {name!r}{hint(name, waivable)}")
