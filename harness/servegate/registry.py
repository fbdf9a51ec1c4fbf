"""Finds the gates, backends and runtimes that installed packages offer as entry points, ours among them."""

from __future__ import annotations

from functools import cache
from importlib.metadata import EntryPoint, entry_points
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, Literal

from servegate.errors import InputError

if TYPE_CHECKING:
    from servegate.backends.base import Backend
    from servegate.catalog.cell import Cell
    from servegate.gates.base import Gate
    from servegate.runtimes.base import Runtime

Group = Literal["gates", "backends", "runtimes"]

_BASES = {
    "gates": "servegate.gates.base:Gate",
    "backends": "servegate.backends.base:Backend",
    "runtimes": "servegate.runtimes.base:Runtime",
}
_installed = cache(entry_points)


@cache
def registered(group: Group) -> dict[str, EntryPoint]:
    """By name. Nothing is imported."""
    found: dict[str, EntryPoint] = {}
    for point in sorted(_installed().select(group=f"servegate.{group}"), key=lambda point: point.name):
        if (first := found.setdefault(point.name, point)).value != point.value:
            raise InputError(
                f"servegate.{group}: both {first.value} and {point.value} are called {point.name}; "
                "uninstall one of their packages"
            )
    if not any(point.module.startswith("servegate.") for point in found.values()):
        raise InputError(
            f"servegate's own {group} are not registered; install it again, as with `make setup`"
        )
    return found


def _load(group: Group, name: str) -> Any:
    point = registered(group)[name]
    try:
        loaded, base = point.load(), resolve_name(_BASES[group])
        if not (isinstance(loaded, type) and issubclass(loaded, base)):
            raise TypeError(f"it is not a subclass of servegate.ext.{base.__name__}")
        if lacking := getattr(loaded, "__abstractmethods__", ()):
            raise TypeError(f"it lacks {', '.join(sorted(lacking))}")
        # A copy that kept another's name would take that one's place.
        if group != "backends" and name != getattr(loaded, "name", None):
            raise TypeError(f'it must say name = "{name}", as its entry point does')
        return loaded
    except Exception as error:  # noqa: BLE001 - another package's code may raise anything
        raise InputError(
            f"servegate.{group}: {name} cannot be loaded from {point.value} "
            f"({type(error).__name__}: {error}); mend or uninstall its package"
        ) from None


@cache
def gates() -> dict[str, type[Gate[Any]]]:
    """By name, in the order in which they run."""
    loaded = [_load("gates", name) for name in registered("gates")]
    return {gate.name: gate for gate in sorted(loaded, key=lambda gate: gate.order)}


def gate_of_kind(kind: str) -> type[Gate[Any]] | None:
    """The gate that can read a stored outcome. None for a user's own test, and where it is not installed."""
    return next((gate for gate in gates().values() if gate.kind == kind), None)


@cache
def backend(name: str) -> Backend:
    made: Backend = _load("backends", name)()
    return made


def backend_for(cell: Cell) -> Backend:
    """For a cell with roles, that of its workers and its router together."""
    engine = backend(cell.backend)
    return (cell.roles and engine.disaggregation) or engine


@cache
def runtime(name: str) -> type[Runtime]:
    loaded: type[Runtime] = _load("runtimes", name)
    return loaded
