"""One start of a cell's server: what it needs, its rehearsal, launch and readiness, and the way back."""

import logging
import os
import secrets
import shlex
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial

from servegate.assets import weights
from servegate.assets.weights import Weights
from servegate.backends.launch import Launch, ProcessSpec
from servegate.context import Context
from servegate.diagnosis.signatures import load_signatures
from servegate.gates.base import Service
from servegate.node import node_lock
from servegate.node.gpus import GpuSource
from servegate.node.owner import Owner
from servegate.node.vram import await_release
from servegate.record.result import GpuRecord
from servegate.record.verdict import Fault, FaultError
from servegate.registry import backend_for
from servegate.runner import keepalive, rehearsal
from servegate.runner.interrupts import Interrupts
from servegate.runner.preflight import check_node, checkpoints, require
from servegate.runner.rehearsal import Rehearsal
from servegate.runner.repro import write_script
from servegate.runner.reservation import Reservation
from servegate.runtimes.base import Instance, LaunchConfig, Runtime, Tag
from servegate.secrets import spellings
from servegate.serving.readiness import await_sidecar
from servegate.serving.supervisor import Supervisor

PROFILES = "profiles"

_log = logging.getLogger(__name__)


class Deployment:
    """`stop` undoes however much of `start` was done. `runtime` has been prepared."""

    def __init__(self, runtime: Runtime, context: Context, source: GpuSource, interrupts: Interrupts) -> None:
        self.supervisor: Supervisor | None = None
        self.weights: Sequence[Weights] = ()
        self.kept = False
        self._cell = cell = runtime.cell
        self._backend = backend_for(cell)
        self._runtime = runtime
        self._context = context
        self._options = context.options
        self._status = context.status
        self._source = source
        self._interrupts = interrupts
        self._signatures = load_signatures(context.options.site)
        self._tag = Tag(uuid.uuid4().hex, cell.id, str(Owner.me()), str(cell.timeouts.stop))
        self._reservation = Reservation(cell, context.options.site, source, context.status.progress)
        self._devices_untried = False
        self._config: LaunchConfig | None = None
        self._launch = Launch(processes=())
        self._instances: list[Instance] = []
        self._vram_before: dict[int, int | None] = {}

    def fetch_weights(self, *, small: bool = False) -> None:
        """`small`: of a checkpoint that is not here, only the config, the tokenizer and the like."""
        if self.weights and all(each.whole for each in self.weights):
            return
        fetched, used = [], self._context.used
        for checkpoint, size in checkpoints(self._cell, self._options).items():
            with self._context.working("download", checkpoint.repo):
                fetch = weights.fetch_small if small else partial(weights.fetch, size_gb=size)
                fetched.append(fetch(checkpoint, self._options.site, self._status.progress))
        self.weights = fetched
        if fetched:
            used.revision = fetched[0].revision
            used.drafts = {draft.repo: draft.revision for draft in fetched[1:]}
            if fetched[0].revision not in (None, self._cell.model.revision):
                self._context.note(f"The model is not pinned; it resolved to {fetched[0].revision}.")

    def rehearse(self, *, wait: bool = True) -> Rehearsal:
        """With the cell's GPUs if they are free. Otherwise with none, so that no server loses memory to it.

        Where that leaves something open, `wait` has it wait for them and try again.
        """
        # Of a custom command nothing is known but its container or its packages.
        if not (self._cell.rehearse and (self._backend.loaders or self._runtime.has_packages)):
            return Rehearsal()
        self.fetch_weights(small=True)
        self._reservation.take_what_is_free()
        result = self._rehearse()
        if result.needs_gpus and wait and not result.fault:
            self._reserve()
            result = self._rehearse()
        self._devices_untried = not self._reservation.complete
        if not all(each.whole for each in self.weights):
            # No GPU is held during a download.
            self._reservation.release()
        return result

    def start(self, meanwhile: Callable[[], None]) -> Supervisor:
        """`meanwhile` is called again and again while the server loads, and may raise."""
        runtime, site, progress = self._runtime, self._options.site, self._status.progress
        if runtime.launches:
            self._reserve()
        if self._devices_untried and (fault := self._rehearse(engine=False).fault):
            raise FaultError(fault)
        self._config = config = self._place()
        self._launch = launch = runtime.launch(config)
        self._record(config)
        if launch.offload:
            require(check_node(runtime, self._source, site, self._context.folder, launch.offload))
        admin_env = self._admin_env()
        with (
            self._status.phase("start"),
            node_lock.shared(site, progress) if runtime.launches else nullcontext(),
        ):
            for process in launch.processes:
                if process.ready_url:
                    await_sidecar(self._start(config, process), process, self._signatures, progress)
                else:
                    # The key stays out of the launch, which is recorded.
                    self._start(config, replace(process, env={**process.env, **admin_env}))
            if launch.processes:
                # Again, with the limits that the node turned out to allow.
                write_script(runtime, config, self._context)
            endpoint = replace(
                runtime.endpoint(self._context, config),
                admin_key=next(iter(admin_env.values()), None),
                secrets=tuple(self._context.secrets),
            )
            self.supervisor = supervisor = Supervisor(
                self._cell,
                self._backend,
                endpoint,
                self._instances,
                folder=self._context.folder,
                signatures=self._signatures,
                gpus=self._reservation.gpus,
                source=self._source,
            )
            supervisor.await_ready(progress, meanwhile)
        used = self._context.used
        used.settings, used.changed_settings = dict(supervisor.settings), supervisor.changed_settings
        return supervisor

    @contextmanager
    def service(self, *, telemetry: bool = False) -> Iterator[Service]:
        """The ready server for a gate, from which the watchdog expects tokens meanwhile."""
        server, launch = self.supervisor, self._launch
        assert server
        with server.watch(self._status.progress, telemetry=telemetry) as watch:
            yield Service(
                server.endpoint,
                watch,
                server.settings,
                server.counters,
                self._reservation.gpus,
                launch.offload,
                launch.forced_acceptance,
            )

    @contextmanager
    def watch_user_test(self) -> Iterator[None]:
        """While a user's test has the server. A hung one is stopped, so that the test's request returns."""
        supervisor, progress, returned = self.supervisor, self._status.progress, threading.Event()
        assert supervisor

        def guard() -> None:
            while not returned.wait(0.5):
                if supervisor.fault():
                    self._stop_instances()
                    break

        with node_lock.shared(self._options.site, progress), supervisor.watch(progress, timed=False):
            (thread := threading.Thread(target=guard, daemon=True)).start()
            try:
                yield
            finally:
                returned.set()
                thread.join()

    def reclaim_profiles(self) -> None:
        """Make this user the owner of the traces that a container's root has written."""
        if self._config and self._config.profile_dir:
            with self._interrupts.put_off():
                self._runtime.reclaim(self._config, self._config.profile_dir)

    def stop(self, *, keep: float | None = None) -> Fault | None:
        """Gives what went wrong on the way, if anything did."""
        with self._reservation.held, self._status.phase("stop"):
            if self.supervisor:
                self.supervisor.close()
            self.kept = bool(keep and self._keep(keep))
            if self.kept:
                return None
            began = time.monotonic()
            stuck = self._stop_instances()
            # A container that would not go has had the time for its VRAM already.
            unreleased = self._await_vram(time.monotonic() - began if stuck else 0)
            self.reclaim_profiles()
            return stuck or unreleased

    def _keep(self, seconds: float) -> bool:
        """False where there is no running server of ours to keep."""
        lease = self._reservation.lease
        if not (lease and self.supervisor and self._instances[-1].exit() is None):
            return False
        timeouts, endpoint = self._cell.timeouts, self.supervisor.endpoint
        config = keepalive.KeepAliveConfig(
            seconds=seconds,
            grace=timeouts.stop,
            release=timeouts.release,
            root=self._options.site.node.root,
            vram_before=self._vram_before,
        )
        lease.hand_over(keepalive.start(self._tag.server, config, lease.owner_lock.fileno()))
        self._status.say(
            f"{endpoint.url} serves {endpoint.model} for {seconds / 60:g} minutes; "
            "`servegate clean --kept` stops it sooner"
        )
        return True

    def _admin_env(self) -> dict[str, str]:
        """The key without which the engine refuses its profiler's routes, under its variable."""
        variable = self._backend.admin_key_env
        if not variable or (self._runtime.launches and not self._options.profile):
            return {}
        fresh = secrets.token_hex(16) if self._runtime.launches else ""
        key = self._backend.admin_key(self._cell) or os.environ.get(variable) or fresh
        self._context.secrets.extend(spellings(key).difference(self._context.secrets))
        return {variable: key} if key else {}

    def _reserve(self) -> None:
        with self._status.phase("wait"):
            checks = self._reservation.take(containers=self._runtime.isolated)
        require(checks)
        if noted := [check for check in checks if check.note]:
            more = f" {len(noted) - 1} more GPUs are not empty either." if noted[1:] else ""
            self._context.note(f"{noted[0].text}.{more}")
        self._vram_before = {gpu.index: self._source.reading(gpu).vram_used for gpu in self._reservation.gpus}

    def _rehearse(self, *, engine: bool = True) -> Rehearsal:
        config, progress = self._place(), self._status.progress
        (self._context.folder / f"{rehearsal.NAME}.log").unlink(missing_ok=True)
        start = partial(self._start, config)
        with self._context.working("rehearse"):
            result = rehearsal.rehearse(
                self._runtime, config, start, self._signatures, progress, engine=engine
            )
        self._instances.clear()
        if result.fault:
            self._record(config)
        return result

    def _place(self) -> LaunchConfig:
        held, image = self._reservation, self._runtime.image_id
        ports, node_gpus = held.lease.ports if held.lease else (), len(self._source.gpus())
        tag = replace(self._tag, owner=str(held.lease.owner_lock.owner)) if held.lease else self._tag
        config = LaunchConfig(
            self._cell, self._options.site, ports, self.weights, node_gpus, held.gpus, tag=tag
        )
        # A kept server would go on writing to a cache that we no longer hold.
        if image and held.gpus and not self._options.keep:
            config = replace(config, jit_cache=held.jit_cache(image))
        if self._options.profile and self._runtime.launches:
            (profiles := self._context.folder.resolve() / PROFILES).mkdir(exist_ok=True)
            config = replace(config, profile_dir=profiles)
        return config

    def _record(self, config: LaunchConfig) -> None:
        used, launch = self._context.used, self._runtime.launch(config)
        if not launch.processes:
            return
        used.argv, used.env = list(launch.argv), dict(launch.env)
        used.offload, used.forced_acceptance = launch.offload, launch.forced_acceptance
        used.driver = self._source.driver() if config.gpus else None
        used.gpus = [
            GpuRecord(index=g.index, arch=g.arch, model=g.model, vram_bytes=g.vram_bytes) for g in config.gpus
        ]
        self._context.save()
        write_script(self._runtime, config, self._context)

    def _start(self, config: LaunchConfig, process: ProcessSpec) -> Instance:
        log, masked = self._context.folder / f"{process.name}.log", self._context.secrets
        if process.name == rehearsal.NAME:
            masked = rehearsal.maskable(masked)
        _log.debug("starting the %s with %s: %s", process.name, self._runtime.name, shlex.join(process.argv))
        # The daemon goes on creating a container after its caller has gone.
        with self._interrupts.put_off():
            self._instances.append(self._runtime.start(config, process, log, masked))
        return self._instances[-1]

    def _stop_instances(self) -> Fault | None:
        grace, first = self._cell.timeouts.stop, None
        for instance in reversed(self._instances):
            try:
                if not instance.stop(grace):
                    self._context.note(f"The {instance.name} ignored SIGTERM for {grace:g} s and was killed.")
            except FaultError as error:
                first = first or error.fault
        return first

    def _await_vram(self, spent: float) -> Fault | None:
        if not (self._reservation.gpus and self._instances):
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
