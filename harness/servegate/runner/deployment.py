"""A cell's processes on all its nodes. Every node ends a step before any begins the next."""

import json
import os
import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TypeVar, cast

from servegate.backends.launch import Address
from servegate.catalog.load import Entry
from servegate.catalog.roles import ROUTER, Member, members
from servegate.client.client import start_thread
from servegate.client.endpoint import Endpoint
from servegate.context import Context
from servegate.diagnosis.signatures import load_signatures
from servegate.gates.base import Service
from servegate.node import network, node_lock
from servegate.node.gpus import Gpu, Reading
from servegate.record.result import GpuRecord, ProcessRecord, Provenance
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error
from servegate.registry import backend_for
from servegate.runner import layout
from servegate.runner.interrupts import Interrupts
from servegate.runner.layout import Placed, main_launch
from servegate.runner.node_deployment import NodeDeployment
from servegate.runner.preflight import require
from servegate.runner.rehearsal import Rehearsal
from servegate.runner.remote_node import RemoteNode
from servegate.runner.repro import write_script
from servegate.runtimes.base import Instance, runtime_for
from servegate.secrets import spellings
from servegate.serving.roles import RolesSupervisor
from servegate.serving.supervisor import RoleProcess, Supervisor

T = TypeVar("T")

_OF_THE_NODE = ("runtime", "image", "image_digest", "image_env", "mounts", "overlay", "revision", "drafts")


class Deployment:
    """`stop` undoes however much was done. After it, `prepare` and `start` make another try."""

    def __init__(self, entry: Entry, context: Context, interrupts: Interrupts) -> None:
        assert entry.cell
        self.supervisor: Supervisor | None = None
        self.weights: Path | None = None
        """The model's folder, if this node has it."""
        self.kept = False
        self._cell = cell = entry.cell
        self._backend = backend_for(cell)
        self._context, self._options, self._status = context, context.options, context.status
        self._launches = runtime_for(cell, self._options.runtime, self._options.site).launches
        self._members = members(cell) if self._launches else [Member("server", cell)]
        spread = layout.spread(cell, self._options.site) if self._launches else {}
        self.nodes = list(spread)
        """Their names, where there are several."""
        self._remote = [
            RemoteNode(entry, its, context, name, first=name == next(iter(spread)))
            for name, its in spread.items()
            if name != layout.this_node()
        ]
        self._nodes = [cast(NodeDeployment, node) for node in self._remote]
        if len(self._remote) < max(len(spread), 1):
            name = layout.this_node() if spread else None
            its = spread[name] if name else self._members
            self._nodes.insert(0, NodeDeployment(entry, its, context, interrupts, name))
        self._checked = self._prepared = False
        self._placed: list[Placed] = []

    def check(self) -> None:
        """What takes seconds."""
        if self._launches and not self._checked:
            self._each(lambda node: node.check())
        self._checked = True

    def prepare(self) -> None:
        """All that takes no GPU for long: the image or environment, a rehearsal, and the weights."""
        if self._prepared:
            return
        if self._launches:
            with self._status.phase("preflight"):
                self.check()
                self._each(lambda node: node.check_weights())
        self.obtain()
        if self._launches:
            self._judge(self.rehearse())
            first = self._each(lambda node: node.fetch_weights())[0]
            self.weights = first[0].path if first and first[0].path.exists() else None
            self._require_alike(self._gather())
        self._prepared = True

    def obtain(self, *, fetch: bool = True) -> bool:
        """The image or the packages. False where a node lacks them, and they are not to be fetched."""
        return all(self._each(lambda node: node.prepare(fetch=fetch)))

    def rehearse(self, *, wait: bool = True) -> Rehearsal:
        whole = Rehearsal()
        for node, own in zip(self._nodes, self._each(lambda node: node.rehearse(wait=wait)), strict=True):
            whole.add(replace(own, fault=own.fault and _at(node, own.fault)))
        return whole

    def start(self, meanwhile: Callable[[], None]) -> Supervisor:
        """`meanwhile` is called again and again while the server loads, and may raise."""
        site, progress = self._options.site, self._status.progress
        # In one order, so that two cells cannot each hold a node that the other waits for.
        in_order = sorted(self._nodes, key=lambda node: str(node.name))
        peers = [peer for node in in_order for peer in _on(node, lambda it: it.reserve())]
        if self._remote:
            listeners = {str(node.name): _on(node, lambda it: it.listen()) for node in self._nodes}
            self._each(lambda node: node.reach(listeners))
            require([network.check_reach(listeners)])
        self._record(self._place(peers))
        self._each(lambda node: node.check_pools())
        with (
            self._status.phase("start"),
            node_lock.shared(site, self._cell.id, progress) if self._launches else nullcontext(),
        ):
            admin_env = self._admin_env()
            if self._cell.roles and self._launches:
                supervisor: Supervisor = self._start_roles(admin_env, meanwhile)
            else:
                supervisor = self._start_server(admin_env)
            # Again, with the limits that the node turned out to allow.
            self._write_script(self._place(peers))
            supervisor.await_ready(progress, meanwhile)
        self._record_settings(supervisor)
        return supervisor

    @contextmanager
    def service(self, *, telemetry: bool = False) -> Iterator[Service]:
        """The ready server for a gate, from which the watchdog expects tokens meanwhile."""
        server = self.supervisor
        assert server
        with server.watch(self._status.progress, telemetry=telemetry) as watch:
            yield Service(
                server.endpoint,
                watch,
                server.settings,
                server.counters,
                [gpu for each in self._placed for gpu in each.gpus],
                self._placed[0].launch.offload,
                main_launch(self._placed).forced_acceptance,
                server.workers,
            )
        server.require_all()

    @contextmanager
    def watch_user_test(self) -> Iterator[None]:
        """While a user's test has the server. A hung one is stopped, so that the test's request returns."""
        supervisor, progress, returned = self.supervisor, self._status.progress, threading.Event()
        assert supervisor

        def guard() -> None:
            while not returned.wait(0.5):
                if supervisor.fault():
                    # The first node has the router.
                    with suppress(FaultError):
                        self._nodes[0].stop_instances()
                    break

        with (
            node_lock.shared(self._options.site, self._cell.id, progress),
            supervisor.watch(progress, timed=False),
        ):
            (thread := threading.Thread(target=guard, daemon=True)).start()
            try:
                yield
            finally:
                returned.set()
                thread.join()

    def reclaim_profiles(self) -> None:
        self._each(lambda node: node.reclaim_profiles())

    def stop(self, *, keep: float | None = None) -> Fault | None:
        """Gives what went wrong on the way, if anything did."""
        supervisor, self.supervisor = self.supervisor, None
        with self._status.phase("stop"):
            if supervisor:
                supervisor.close()
            if keep and supervisor and self._keep(keep, supervisor.endpoint):
                return None
            if self._remote:
                # Their steps end, and all that those knew with them.
                self._checked = self._prepared = False
            for remote in self._remote:
                remote.dismiss()
            faults = [(node, node.stop()) for node in self._nodes]
            return next((_at(node, fault) for node, fault in faults if fault), None)

    def _keep(self, seconds: float, endpoint: Endpoint) -> bool:
        if self._remote:
            self._context.note(
                "The server was not kept, as it spans nodes and would end with its Slurm steps."
            )
        elif self._nodes[0].keep(seconds):
            self.kept = True
            self._status.say(
                f"{endpoint.url} serves {endpoint.model} for {seconds / 60:g} minutes; "
                "`servegate clean --kept` stops it sooner"
            )
        return self.kept

    def _each(self, step: Callable[[NodeDeployment], T]) -> list[T]:
        """On all nodes at once. This node's part stays in this thread, where a signal can end it."""
        local = self._nodes[: len(self._nodes) - len(self._remote)]
        begun = [start_thread(partial(_on, node, step)) for node in self._nodes[len(local) :]]
        return [*(_on(node, step) for node in local), *(future.result() for future in begun)]

    def _judge(self, whole: Rehearsal) -> None:
        self._context.used.components = whole.components
        for note in whole.notes:
            self._context.note(note)
        if whole.fault:
            self._record(self._place())
            raise FaultError(whole.fault)

    def _gather(self) -> list[Provenance]:
        """What each node has used. The first one's is recorded."""
        each = self._each(lambda node: node.provenance())
        for name in (*_OF_THE_NODE, "driver"):
            setattr(self._context.used, name, getattr(each[0], name))
        return each

    def _require_alike(self, each: Sequence[Provenance]) -> None:
        for what, name in (("image", "image_digest"), ("model's revision", "revision"), ("drafts", "drafts")):
            found = [
                f"{node.name} has {getattr(used, name)}" for node, used in zip(self._nodes, each, strict=True)
            ]
            if any(getattr(used, name) != getattr(each[0], name) for used in each):
                cause, advice = f"the nodes differ in the {what}", "Pin the cell with `servegate pin`."
                raise fault_error(Verdict.CONFIG, cause, evidence="; ".join(found), advice=advice)

    def _admin_env(self) -> dict[str, str]:
        """The key without which the engine refuses its profiler's routes, under its variable."""
        variable = self._backend.admin_key_env
        if not variable or (self._launches and not self._options.profile):
            return {}
        fresh = secrets.token_hex(16) if self._launches else ""
        key = self._backend.admin_key(self._cell) or os.environ.get(variable) or fresh
        self._context.secrets.extend(spellings(key).difference(self._context.secrets))
        return {variable: key} if key else {}

    def _launch(self, placed: Placed, admin_env: dict[str, str]) -> tuple[Endpoint, list[Instance]]:
        name, hidden = placed.member.name, tuple(self._context.secrets)
        node = next(node for node in self._nodes if node.name == placed.node)
        instances = _on(node, lambda it: it.start(name, admin_env, hidden))
        endpoint = _on(node, lambda it: it.endpoint(name))
        return replace(endpoint, admin_key=next(iter(admin_env.values()), None), secrets=hidden), instances

    def _start_server(self, admin_env: dict[str, str]) -> Supervisor:
        self.supervisor = Supervisor(
            self._cell,
            self._backend,
            *self._launch(self._placed[0], admin_env),
            folder=self._context.folder,
            signatures=load_signatures(self._options.site),
            readings=self._readings,
        )
        return self.supervisor

    def _start_roles(self, admin_env: dict[str, str], meanwhile: Callable[[], None]) -> RolesSupervisor:
        def start(placed: Placed) -> RoleProcess:
            endpoint, (instance,) = self._launch(placed, {} if placed.member.role == ROUTER else admin_env)
            return RoleProcess(placed.member, endpoint, instance, placed.node)

        *workers, router = self._placed
        self.supervisor = supervisor = RolesSupervisor.start(
            self._cell,
            [partial(start, each) for each in workers],
            partial(start, router),
            folder=self._context.folder,
            signatures=load_signatures(self._options.site),
            readings=self._readings,
            in_doubt=lambda: any(node.in_doubt() for node in self._remote),
            progress=self._status.progress,
            tick=meanwhile,
        )
        return supervisor

    def _readings(self) -> list[tuple[Gpu, Reading]]:
        by_node = {node.name: node.readings() for node in self._nodes}
        return [
            (gpu, by_node[each.node].get(gpu.index, Reading())) for each in self._placed for gpu in each.gpus
        ]

    def _place(self, peers: Sequence[Address] = ()) -> list[Placed]:
        """The members of all nodes, in the cell's order."""
        by_node = self._each(lambda node: node.place(peers))
        by_name = {each.member.name: each for node in by_node for each in node}
        self._placed = [by_name[member.name] for member in self._members if member.name in by_name]
        return self._placed

    def _record(self, placed: Sequence[Placed]) -> None:
        if not (self._launches and placed):
            return
        self._gather()
        used, main = self._context.used, main_launch(placed)
        used.argv, used.env, used.forced_acceptance = list(main.argv), dict(main.env), main.forced_acceptance
        used.offload = placed[0].launch.offload
        used.gpus = [
            GpuRecord(index=gpu.index, arch=gpu.arch, model=gpu.model, vram_bytes=gpu.vram_bytes)
            for each in placed
            for gpu in each.gpus
        ]
        used.processes = [
            ProcessRecord(
                name=each.member.name,
                role=each.member.role,
                host=each.node or used.host,
                url=each.address.url,
                image_digest=each.image_digest,
                gpus=[gpu.index for gpu in each.gpus],
                argv=list(each.launch.argv),
                env=dict(each.launch.env),
            )
            for each in placed
            if each.member.role
        ]
        self._context.save()
        self._write_script(placed)

    def _write_script(self, placed: Sequence[Placed]) -> None:
        if self._launches:
            write_script(self._cell, placed, *self._nodes[0].script_setup(), self._context)

    def _record_settings(self, supervisor: Supervisor) -> None:
        used = self._context.used
        used.settings = dict(supervisor.settings)
        for record, worker in zip(used.processes, supervisor.workers, strict=False):
            record.settings = worker.settings
        if self._launches:
            used.changed_settings = supervisor.changed_settings
            return
        # Nobody gave this server the cell's flags, so it has not changed them.
        for name, setting in supervisor.changed_settings.items():
            found, written = json.dumps(setting.effective), json.dumps(setting.requested)
            self._context.note(f"The server at --cell-url has {name} {found}, where the cell has {written}.")


def _on(node: NodeDeployment, step: Callable[[NodeDeployment], T]) -> T:
    try:
        return step(node)
    except FaultError as error:
        raise (FaultError(_at(node, error.fault)) if node.name else error) from None


def _at(node: NodeDeployment, fault: Fault) -> Fault:
    """Naming the node, where there are several."""
    if not node.name or fault.host:
        return fault
    return fault.model_copy(update={"host": node.name, "cause": f"on node {node.name}: {fault.cause}"})
