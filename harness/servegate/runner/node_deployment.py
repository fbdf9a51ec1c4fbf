"""What a cell runs on this node: its checks, image, weights, rehearsal and processes, and the way back."""

import logging
import shlex
import socket
import time
import uuid
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path

from servegate.assets import weights
from servegate.assets.weights import Weights
from servegate.backends.launch import HOST, Address, ProcessSpec, port_count
from servegate.catalog.load import Entry
from servegate.catalog.roles import ROUTER, Member
from servegate.client.client import start_thread
from servegate.client.endpoint import Endpoint
from servegate.context import Context
from servegate.diagnosis.signatures import load_signatures
from servegate.node import network
from servegate.node.gpus import GpuSource, NoGpus, Reading
from servegate.node.owner import Owner
from servegate.node.preflight import check_capacity, detect, fit
from servegate.node.vram import await_release
from servegate.record.result import Provenance
from servegate.record.verdict import Fault, FaultError, Verdict
from servegate.registry import backend_for
from servegate.runner import keepalive, layout, rehearsal
from servegate.runner.interrupts import Interrupts
from servegate.runner.layout import Placed
from servegate.runner.preflight import check_node, check_weights, checkpoints, require, require_sound
from servegate.runner.rehearsal import Rehearsal
from servegate.runner.reservation import Reservation
from servegate.runtimes.base import Instance, LaunchConfig, Runtime, Tag, runtime_for
from servegate.serving.readiness import await_sidecar
from servegate.text import counted

PROFILES = "profiles"

_NOT_PINNED = (
    "The model is not pinned to a commit. result.json has the one that ran; `servegate pin` pins the cell."
)
_log = logging.getLogger(__name__)


class NodeDeployment:
    """`stop` undoes however much was done, after which it may be started again.

    `name` is the node's, where the cell spans several. Then `logs` and `profiles` may lie elsewhere than in
    the context's folder.
    """

    def __init__(
        self,
        entry: Entry,
        members: Sequence[Member],
        context: Context,
        interrupts: Interrupts,
        name: str | None = None,
        logs: Path | None = None,
        profiles: Path | None = None,
    ) -> None:
        assert entry.cell
        self.name = name
        self.instances: list[Instance] = []
        self._entry, self._cell, self._members = entry, entry.cell, members
        self._share = layout.share(entry.cell, members) if name else entry.cell
        self._context, self._options, self._status = context, context.options, context.status
        self._site = context.options.site
        self._interrupts = interrupts
        self._logs = logs or context.folder
        self._profiles = profiles or context.folder.resolve() / PROFILES
        self._signatures = load_signatures(self._site)
        self._runtime = self._router_runtime = runtime_for(entry.cell, self._options.runtime, self._site)
        self._router_digest: str | None = None
        self._source: GpuSource = detect(self._site) if self._runtime.launches else NoGpus()
        self._host = HOST
        self._weights: Sequence[Weights] = ()
        self._configs: dict[str, LaunchConfig] = {}
        self._devices_untried = False
        self._vram_before: dict[int, int | None] = {}
        self._renew()

    def check(self) -> None:
        """What takes seconds."""
        site, note = self._site, self._context.note
        fits = fit(self._share, self._source, site)
        if not self.name and (nodes := len(layout.nodes_of(self._cell, self._source, site))) > 1:
            text = f"needs a Slurm allocation of {nodes} nodes for its roles: it {fits.text}"
            advice = f"`servegate submit` takes one, as does `salloc --nodes={nodes}`."
            fits = replace(fits, text=text, advice=advice) if fits.verdict is Verdict.SKIPPED else fits
        require([fits], note)
        workers = (member.cell for member in self._members if member.role and member.cell.gpus.count)
        require(filter(None, (check_capacity(each, self._source.gpus()) for each in workers)), note)
        require(check_node(self._runtime, self._source, site, self._context.folder, share=self._share), note)
        self._host = network.address(site) if self.name else HOST
        self._renew()

    def check_weights(self) -> None:
        require(check_weights(self._cell, self._options))

    def prepare(self, *, fetch: bool = True) -> bool:
        """The image or the packages. False where they are not here, and are not to be fetched."""

        def prepared(runtime: Runtime, context: Context) -> Runtime | None:
            return runtime.prepare(context) if fetch else runtime.find(context)

        if not (runtime := prepared(self._runtime, self._context)):
            return False
        self._runtime = self._router_runtime = runtime
        self._context.used.runtime, self._router_digest = runtime.name, self._context.used.image_digest
        last = self._members[-1]
        if last.role == ROUTER and runtime.isolated and last.cell.roles and last.cell.roles.router.image:
            own = replace(self._context, used=Provenance())
            if not (router := prepared(runtime_for(last.cell, runtime.name, self._site), own)):
                return False
            self._router_runtime, self._router_digest = router, own.used.image_digest
        if runtime.launches:
            require_sound(self._entry, runtime.image_env)
        return True

    def fetch_weights(self, *, small: bool = False) -> Sequence[Weights]:
        """`small`: of a checkpoint that is not here, only the config, the tokenizer and the like."""
        if self._weights and all(each.whole for each in self._weights):
            return self._weights
        fetched, used = [], self._context.used
        for checkpoint, size in checkpoints(self._cell, self._options).items():
            with self._context.working("download", checkpoint.repo):
                fetch = weights.fetch_small if small else partial(weights.fetch, size_gb=size)
                fetched.append(fetch(checkpoint, self._site, self._status.progress))
        self._weights = fetched
        if fetched:
            used.revision = fetched[0].revision
            used.drafts = {draft.repo: draft.revision for draft in fetched[1:]}
            if fetched[0].revision not in (None, self._cell.model.revision):
                self._context.note(_NOT_PINNED)
        return fetched

    def rehearse(self, *, wait: bool = True) -> Rehearsal:
        """With the cell's GPUs if they are free. Otherwise with none, so that no server loses memory to it.

        Where that leaves something open, `wait` has it wait for them and try again.
        """
        # Of a custom command nothing is known but its container or its packages.
        known = backend_for(self._members[0].cell).loaders or self._runtime.has_packages
        if not (self._cell.rehearse and known):
            return Rehearsal()
        self.fetch_weights(small=True)
        self._reservation.take_what_is_free()
        result = self._rehearse()
        if result.needs_gpus and wait and not result.fault:
            self._take()
            result = self._rehearse()
        self._devices_untried = not self._reservation.complete
        # No GPU is held during a download, nor while another node's are waited for.
        if self.name or not all(each.whole for each in self._weights):
            self._reservation.release()
        return result

    def reserve(self) -> list[Address]:
        """The GPUs and the ports of all its members, at once."""
        if self._runtime.launches:
            self._take()
        if self._devices_untried and (fault := self._rehearse(engine=False).fault):
            raise FaultError(fault)
        self._devices_untried = False
        self._place()
        return [each.address for each in self.place()]

    def listen(self) -> tuple[str, int]:
        """At a leased port that no process of the cell uses, for the other nodes to try."""
        address = self._host, self._configs[self._members[0].name].ports[3]
        self._reservation.held.enter_context(socket.create_server(address))
        return address

    def reach(self, listeners: Mapping[str, tuple[str, int]]) -> None:
        require([network.check_reach(listeners)])

    def place(self, peers: Sequence[Address] = ()) -> list[Placed]:
        """Each member as it is to start, or as it was rehearsed."""
        placed = []
        for member in self._members if self._configs else ():
            config = self._configs[member.name] = replace(self._configs[member.name], peers=peers)
            digest = self._router_digest if member.role == ROUTER else self._context.used.image_digest
            placed.append(Placed.of(member, self._runtime_of(member), config, digest, self.name))
        return placed

    def check_pools(self) -> None:
        """The host memory of its members' offload tiers, which is known once they are placed."""
        launches = (self._runtime.launch(config) for config in self._configs.values())
        if pools := [launch.offload for launch in launches if launch.offload]:
            pool = pools[0].model_copy(update={"allocated_gb": sum(each.allocated_gb for each in pools)})
            require(
                check_node(self._runtime, self._source, self._site, self._context.folder, pool, self._share)
            )

    def provenance(self) -> Provenance:
        self._context.used.driver = self._source.driver() if self._reservation.gpus else None
        return self._context.used

    def script_setup(self) -> tuple[Sequence[Weights], list[str]]:
        return self._weights, self._runtime.setup_commands()

    def start(self, name: str, hidden: Mapping[str, str], secrets: Sequence[str]) -> list[Instance]:
        """One member, after its sidecars. The `hidden` variables are kept out of the recorded launch."""
        self._context.secrets.extend([each for each in secrets if each not in self._context.secrets])
        member = next(each for each in self._members if each.name == name)
        config, before = self._configs[name], len(self.instances)
        for process in self._runtime_of(member).launch(config).processes:
            if process.ready_url:
                await_sidecar(self._start(member, process), process, self._signatures, self._status.progress)
            else:
                self._start(member, replace(process, name=name, env={**process.env, **hidden}))
        return self.instances[before:]

    def endpoint(self, name: str) -> Endpoint:
        return self._runtime.endpoint(self._context, self._configs[name])

    def readings(self) -> dict[int, Reading]:
        """Of the leased GPUs, by index."""
        return {gpu.index: self._source.reading(gpu) for gpu in self._reservation.gpus}

    def reclaim_profiles(self) -> None:
        """Make this user the owner of the traces that a container's root has written."""
        for config in self._configs.values():
            if config.profile_dir:
                with self._interrupts.put_off():
                    self._runtime.reclaim(config, config.profile_dir)

    def keep(self, seconds: float) -> bool:
        """Leave its processes running. False where there are none of ours, or one has ended."""
        lease, timeouts = self._reservation.lease, self._cell.timeouts
        if not (lease and self.instances) or any(
            each.exit() for each in self.instances[-len(self._members) :]
        ):
            return False
        config = keepalive.KeepAliveConfig(
            seconds=seconds,
            grace=timeouts.stop,
            release=timeouts.release,
            root=self._site.node.root,
            vram_before=self._vram_before,
        )
        with self._reservation.held:
            lease.hand_over(keepalive.start(self._tag.server, config, lease.owner_lock.fileno()))
        return True

    def stop(self) -> Fault | None:
        """Gives what went wrong on the way, if anything did."""
        try:
            with self._reservation.held:
                began = time.monotonic()
                stuck = self.stop_instances()
                # A container that would not go has had the time for its VRAM already.
                unreleased = self._await_vram(time.monotonic() - began if stuck else 0)
                self.reclaim_profiles()
                return stuck or unreleased
        finally:
            self.instances, self._configs = [], {}
            self._renew()

    def stop_instances(self) -> Fault | None:
        """Roles stop side by side, and a server before its sidecars."""
        if not self._cell.roles:
            return next(filter(None, [self._stop(each) for each in reversed(self.instances)]), None)
        stopping = [start_thread(partial(self._stop, each)) for each in self.instances]
        try:
            return next(filter(None, [each.result() for each in stopping]), None)
        except KeyboardInterrupt:
            for instance in self.instances:
                with suppress(FaultError):
                    instance.stop(0)
            raise

    def _renew(self) -> None:
        cell, ports = self._cell, sum(port_count(member.cell) for member in self._members)
        self._tag = Tag(uuid.uuid4().hex, cell.id, str(Owner.me()), str(cell.timeouts.stop))
        progress = self._status.progress
        self._reservation = Reservation(self._share, self._site, self._source, progress, ports, self._host)

    def _runtime_of(self, member: Member) -> Runtime:
        return self._router_runtime if member.role == ROUTER else self._runtime

    def _take(self) -> None:
        with self._status.phase("wait"):
            checks = self._reservation.take(containers=self._runtime.isolated)
        require(checks)
        if noted := [check for check in checks if check.note]:
            more = f" Memory is in use on {counted(len(noted) - 1, 'more GPU')} too." if noted[1:] else ""
            self._context.note(f"{noted[0].text}.{more}")
        self._vram_before = {index: reading.vram_used for index, reading in self.readings().items()}

    def _rehearse(self, *, engine: bool = True) -> Rehearsal:
        """One member of each role. For the devices alone, every member that has any."""
        self._place()
        of_each_role = {member.role: member for member in reversed(self._members)}
        result = Rehearsal()
        for member in self._members:
            if result.fault or (member is not of_each_role[member.role] if engine else member.role == ROUTER):
                continue
            name = f"{rehearsal.NAME}-{member.name}" if member.role else rehearsal.NAME
            (self._logs / f"{name}.log").unlink(missing_ok=True)
            runtime, config = self._runtime_of(member), self._configs[member.name]
            start, progress = partial(self._start, member), self._status.progress
            with self._context.working("rehearse", member.role or ""):
                result.add(
                    rehearsal.rehearse(
                        runtime, config, start, self._signatures, progress, engine=engine, name=name
                    )
                )
            self.instances.clear()
        return result

    def _place(self) -> None:
        """Share out what is held now."""
        held, image = self._reservation, self._runtime.image_id
        ports, gpus = iter(held.lease.ports if held.lease else ()), iter(held.gpus)
        tag = replace(self._tag, owner=str(held.lease.owner_lock.owner)) if held.lease else self._tag
        for member in self._members:
            cell = member.cell
            config = LaunchConfig(
                cell,
                self._site,
                tuple(islice(ports, port_count(cell))),
                self._weights,
                len(self._source.gpus()),
                tuple(islice(gpus, cell.gpus.count)),
                tag=tag,
                host=self._host,
            )
            # A kept server would go on writing to a cache that we no longer hold.
            if image and config.gpus and not self._options.keep:
                config = replace(config, jit_cache=held.jit_cache(image, member.name))
            if self._options.profile and self._runtime.launches and member.role != ROUTER:
                folder = self._profiles / member.name if member.role else self._profiles
                folder.mkdir(parents=True, exist_ok=True)
                config = replace(config, profile_dir=folder)
            self._configs[member.name] = config

    def _start(self, member: Member, process: ProcessSpec) -> Instance:
        runtime, masked = self._runtime_of(member), self._context.secrets
        if process.name.startswith(rehearsal.NAME):
            masked = rehearsal.maskable(masked)
        _log.debug("starting the %s with %s: %s", process.name, runtime.name, shlex.join(process.argv))
        log = self._logs / f"{process.name}.log"
        # The daemon goes on creating a container after its caller has gone.
        with self._interrupts.put_off():
            self.instances.append(runtime.start(self._configs[member.name], process, log, masked))
        return self.instances[-1]

    def _stop(self, instance: Instance) -> Fault | None:
        grace = self._cell.timeouts.stop
        try:
            if not instance.stop(grace):
                titles = {member.name: member.title for member in self._members}
                who = titles.get(instance.name, f"the {instance.name}").capitalize()
                self._context.note(f"{who} ignored SIGTERM for {grace:g} s and was killed.")
        except FaultError as error:
            return error.fault
        return None

    def _await_vram(self, spent: float) -> Fault | None:
        if not (self._reservation.gpus and self.instances):
            return None
        check = await_release(
            self._reservation.gpus,
            self._source,
            self._vram_before,
            max(0, self._cell.timeouts.release - spent),
            self._status.progress,
            interrupted=lambda: bool(self._interrupts.signal),
        )
        if check.note:
            self._context.note(f"{check.text}.")
        return None if check.ok else check.error().fault
