"""The processes of a cell, each as a cell of its own, and what a cell with `roles` must hold."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeVar

from servegate.catalog.cell import Cell, Gpus, Role, Roles, Router
from servegate.catalog.parallel import long_name
from servegate.catalog.spec import FieldPath, Problems

PREFILL, DECODE, ROUTER = "prefill", "decode", "router"
ONE_NODE = "a worker must fit one node, as servegate starts each with one command on one node"

_MOST_GPUS = 1024

V = TypeVar("V")


@dataclass(frozen=True)
class Member:
    """One worker, the router, or the only server of a cell without roles."""

    name: str
    """Such as `decode-2`. It names the log."""
    cell: Cell

    @property
    def role(self) -> str | None:
        return self.cell.role

    @property
    def title(self) -> str:
        role, _, number = self.name.partition("-")
        if role not in (PREFILL, DECODE):
            return f"the {role}"
        return f"{role} worker {number}" if number else f"the {role} worker"


def members(cell: Cell) -> list[Member]:
    """The last takes the requests."""
    if not cell.roles:
        return [Member("server", cell)]
    workers = [
        Member(f"{name}-{number + 1}" if role.workers > 1 else name, worker)
        for name, role in cell.roles.of_workers.items()
        for worker in [worker_cell(cell, name)]
        for number in range(role.workers)
    ]
    return [*workers, Member(ROUTER, router_cell(cell))]


def worker_cell(cell: Cell, name: str) -> Cell:
    """A host tier serves the prefix cache, which is prefill's. Draft tokens are accepted in decode."""
    assert cell.roles
    role = cell.roles.of_workers[name]
    gpus = role.gpus.model_copy(update={"arch": cell.gpus.arch})
    own = {"args": _over(cell.args, role.args), "env": _over(cell.env, role.env), "gpus": gpus}
    not_its = "speculation" if name == PREFILL else "offload"
    return cell.model_copy(update={**own, not_its: None, "role": name, "roles": None})


def router_cell(cell: Cell) -> Cell:
    """It keeps `roles`, by which its backend is the router's."""
    assert cell.roles
    router = cell.roles.router
    # Decode's flags may name the transport.
    decode = cell.roles.decode.model_copy(update={"args": worker_cell(cell, DECODE).args})
    own: dict[str, object] = {"args": _over({}, router.args), "env": _over(cell.env, router.env)}
    own["roles"] = cell.roles.model_copy(update={DECODE: decode})
    image = {"image": router.image, "overlay": None} if router.image else {}
    return cell.model_copy(update={**own, **image, "role": ROUTER, "gpus": Gpus(count=0)})


def parts(cell: Cell) -> dict[FieldPath, Cell | Role | Router]:
    """All that has `args` and `env`."""
    given = cell.roles.each if cell.roles else {}
    return {(): cell, **{("roles", name): part for name, part in given.items()}}


def total_gpus(roles: Roles) -> int:
    return sum(role.workers * role.gpus.count for role in roles.of_workers.values())


def field_of(cell: Cell, role: str, path: FieldPath) -> FieldPath:
    """Where a field of one role's own cell is written in the whole one."""
    assert cell.roles
    given = cell.roles.each[role]
    if path[0] in ("args", "env"):
        shared = path[1:] and path[1] not in getattr(given, path[0]) and path[1] in getattr(cell, path[0])
        return path if shared and role != ROUTER else ("roles", role, *path)
    return ("roles", role, *path) if path[0] == "gpus" else path


def problems(cell: Cell) -> Problems:
    if not cell.roles:
        if cell.transport:
            yield ("transport",), "is only for a cell with roles; add them, or remove it"
        return
    total = total_gpus(cell.roles)
    if cell.gpus.count != total:
        fix = "remove it (null removes an inherited one), and give each role its own gpus"
        yield ("gpus", "count"), f"is {cell.gpus.count}, but the roles' workers take {total}; {fix}"
    if cell.gpus.tensor_parallel is not None:
        yield ("gpus", "tensor_parallel"), "belongs to a role; move it to roles.prefill and roles.decode"
    for name, role in cell.roles.of_workers.items():
        if max(role.gpus.count, role.gpus.tensor_parallel or 0) > _MOST_GPUS:
            yield ("roles", name, "gpus"), f"is more than any node has; {ONE_NODE}"
        elif role.gpus.arch:
            yield ("roles", name, "gpus", "arch"), "is the same for all roles; move it to the cell's gpus"
        elif (total or cell.gpus.arch) and "count" not in role.gpus.model_fields_set:
            yield ("roles", name, "gpus"), "is required; write how many GPUs one of its workers takes"


def _over(shared: Mapping[str, V], own: Mapping[str, V | None]) -> dict[str, V]:
    replaced = set(map(long_name, own))
    kept = {key: value for key, value in shared.items() if long_name(key) not in replaced}
    return kept | {key: value for key, value in own.items() if value is not None}
