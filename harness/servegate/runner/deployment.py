"""One start of a cell's server: rehearsal, last checks, launch, readiness, and the way back."""

import os
import secrets
import threading
import time
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

from servegate.backends.launch import HOST
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.client.client import as_served
from servegate.client.endpoint import Endpoint
from servegate.config.options import Options
from servegate.diagnosis.signatures import load_signatures
from servegate.node import node_lock
from servegate.node.gpus import GpuSource
from servegate.node.host import check_host
from servegate.node.owner import Owner
from servegate.node.vram import await_release
from servegate.progress import Status
from servegate.record.result import GpuRecord
from servegate.record.verdict import Fault, FaultError
from servegate.runner import keepalive, rehearsal
from servegate.runner.commands import LaunchConfig
from servegate.runner.interrupts import Interrupts
from servegate.runner.preflight import require
from servegate.runner.recorder import Recorder
from servegate.runner.rehearsal import Rehearsal
from servegate.runner.repro import write_script
from servegate.runner.reservation import Reservation
from servegate.runner.supplies import Supplies
from servegate.runtimes.base import Instance
from servegate.runtimes.docker.container import ContainerInstance
from servegate.runtimes.docker.runtime import reclaim
from servegate.runtimes.orphans import Tag
from servegate.runtimes.process import ProcessInstance
from servegate.secrets import spellings
from servegate.serving.readiness import await_sidecar
from servegate.serving.supervisor import Supervisor

PROFILES = "profiles"


class Deployment:
    """`stop` undoes however much of `start` was done."""

    def __init__(
        self,
        cell: Cell,
        options: Options,
        recorder: Recorder,
        status: Status,
        source: GpuSource,
        interrupts: Interrupts,
    ) -> None:
        self.supervisor: Supervisor | None = None
        self.kept = False
        self._cell = cell
        self._backend = backend_for(cell)
        self._options = options
        self._recorder = recorder
        self._status = status
        self._source = source
        self._interrupts = interrupts
        self._signatures = load_signatures(options.site)
        self._tag = Tag(uuid.uuid4().hex, cell.id, str(Owner.me()), str(cell.timeouts.stop))
        self._reservation = Reservation(cell, options.site, source, status.progress)
        self._devices_untried = False
        self._setup: LaunchConfig | None = None
        self._instances: list[Instance] = []
        self._vram_before: dict[int, int | None] = {}

    def attach(self, url: str, meanwhile: Callable[[], None]) -> Supervisor:
        used = self._recorder.result.used
        used.runtime, used.url = "attached", url
        key = os.environ.get(self._options.site.api_key_env, "").strip() or None
        endpoint = Endpoint(
            url, self._cell.model.repo, self._backend.dialect, key, admin_key=self._admin_key()
        )
        with self._status.phase("start"):
            return self._await_ready(as_served(endpoint), meanwhile)

    def rehearse(self, supplies: Supplies, *, wait: bool = True) -> Rehearsal:
        """With the cell's GPUs if they are free. Otherwise with none, so that no server loses memory to it.

        Where that leaves something open, `wait` has it wait for them and try again.
        """
        self._reservation.take_what_is_free()
        result = self._rehearse(supplies)
        if result.needs_gpus and wait and not result.fault:
            self._reserve(supplies)
            result = self._rehearse(supplies)
        self._devices_untried = not self._reservation.complete
        if not all(each.whole for each in supplies.weights):
            # No GPU is held during a download.
            self._reservation.release()
        return result

    def start(self, supplies: Supplies, meanwhile: Callable[[], None]) -> Supervisor:
        """`meanwhile` is called again and again while the server loads, and may raise."""
        site, progress = self._options.site, self._status.progress
        self._reserve(supplies)
        if self._devices_untried and (fault := self._rehearse(supplies, engine=False).fault):
            raise FaultError(fault)
        self._setup = setup = self._place(supplies)
        launch = setup.launch
        self._record(setup)
        if launch.offload:
            results = self._recorder.folder
            require(check_host(self._cell, self._source, site, results=results, allocation=launch.offload))
        env, admin_key = dict(launch.env), None
        if self._options.profile and (variable := self._backend.admin_key_env):
            # Kept out of the launch, which is recorded.
            env[variable] = admin_key = self._admin_key(secrets.token_hex(16)) or ""
        with self._status.phase("start"), node_lock.shared(site, progress):
            for sidecar in launch.sidecars:
                instance = self._launch(setup, sidecar.name, sidecar.argv, sidecar.env)
                await_sidecar(instance, sidecar, self._signatures, progress)
            self._launch(setup, "server", launch.argv, env)
            name = self._backend.served_name(self._cell, setup.placement)
            endpoint = Endpoint(
                f"http://{HOST}:{setup.ports[0]}", name, self._backend.dialect, admin_key=admin_key
            )
            return self._await_ready(endpoint, meanwhile)

    def reclaim_profiles(self) -> None:
        """Make this user the owner of the traces that a container's root has written."""
        setup = self._setup
        if setup and setup.image and setup.profile_dir:
            with self._interrupts.put_off():
                if trouble := reclaim(setup.profile_dir, setup.image, self._tag.labels):
                    self._recorder.note(trouble)

    @contextmanager
    def lent(self) -> Iterator[None]:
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

    def stop(self, *, keep: float | None = None) -> Fault | None:
        """Gives what went wrong on the way, if anything did."""
        with self._reservation.held(), self._status.phase("stop"):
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
        terms = keepalive.KeepAliveConfig(
            seconds=seconds,
            grace=timeouts.stop,
            release=timeouts.release,
            root=self._options.site.node.root,
            vram_before=self._vram_before,
        )
        lease.hand_over(keepalive.start(self._tag.server, terms))
        self._status.say(
            f"{endpoint.url} serves {endpoint.model} for {seconds / 60:g} minutes; "
            "`servegate clean --kept` stops it sooner"
        )
        return True

    def _admin_key(self, default: str | None = None) -> str | None:
        variable = self._backend.admin_key_env
        key = self._backend.admin_key(self._cell) or (variable and os.environ.get(variable)) or default
        self._recorder.secrets.extend(spellings(key or "").difference(self._recorder.secrets))
        return key

    def _reserve(self, supplies: Supplies) -> None:
        with self._status.phase("wait"):
            findings = self._reservation.take(containers=supplies.image is not None)
        require(findings)
        if noted := [finding for finding in findings if finding.note]:
            more = f" {len(noted) - 1} more GPUs are not empty either." if noted[1:] else ""
            self._recorder.note(f"{noted[0].text}.{more}")
        self._vram_before = {gpu.index: self._source.reading(gpu).vram_used for gpu in self._reservation.gpus}

    def _rehearse(self, supplies: Supplies, *, engine: bool = True) -> Rehearsal:
        setup, progress = self._place(supplies), self._status.progress
        (self._recorder.folder / f"{rehearsal.NAME}.log").unlink(missing_ok=True)
        start = partial(self._launch, setup, rehearsal.NAME)
        with self._status.phase("rehearse"), node_lock.shared(self._options.site, progress):
            result = rehearsal.rehearse(setup, start, self._signatures, progress, engine=engine)
        self._instances.clear()
        if result.fault:
            self._record(setup)
        return result

    def _place(self, supplies: Supplies) -> LaunchConfig:
        image, lease = supplies.image, self._reservation.lease
        assert lease
        setup = LaunchConfig(
            self._cell,
            self._options.site,
            lease.ports,
            supplies.weights,
            node_gpus=len(self._source.gpus()),
            gpus=lease.gpus,
            image=image.id if image else None,
            programs=supplies.programs,
            labels=self._tag.labels,
        )
        # A kept server would go on writing to a cache that we no longer hold.
        if image and lease.gpus and not self._options.keep:
            setup = replace(setup, jit_cache=self._reservation.jit_cache(image.id))
        if self._options.profile:
            (profiles := self._recorder.folder.resolve() / PROFILES).mkdir(exist_ok=True)
            setup = replace(setup, profile_dir=profiles)
        return setup

    def _record(self, setup: LaunchConfig) -> None:
        used, launch = self._recorder.result.used, setup.launch
        used.argv, used.env = list(launch.argv), dict(launch.env)
        used.offload, used.forced_acceptance = launch.offload, launch.forced_acceptance
        used.driver = self._source.driver() if setup.gpus else None
        used.gpus = [
            GpuRecord(index=g.index, arch=g.arch, model=g.model, vram_bytes=g.vram_bytes) for g in setup.gpus
        ]
        self._recorder.save()
        write_script(setup, self._recorder)

    def _launch(
        self, setup: LaunchConfig, name: str, argv: Sequence[str], env: Mapping[str, str]
    ) -> Instance:
        log, masked = self._recorder.folder / f"{name}.log", self._recorder.secrets
        if name == rehearsal.NAME:
            masked = rehearsal.maskable(masked)
        instance: Instance
        # The daemon goes on creating a container after its caller has gone.
        with self._interrupts.put_off():
            if setup.image:
                spec, patience = setup.container(argv, env), self._cell.timeouts.release
                instance = container = ContainerInstance(name, spec, log, masked, patience=patience)
                for note in container.notes:
                    self._recorder.note(note)
            else:
                instance = ProcessInstance(
                    name, argv, {**setup.process_env(env), **self._tag.env}, log, masked
                )
            self._instances.append(instance)
        return instance

    def _await_ready(self, endpoint: Endpoint, meanwhile: Callable[[], None]) -> Supervisor:
        self.supervisor = supervisor = Supervisor(
            self._cell,
            self._backend,
            replace(endpoint, secrets=tuple(self._recorder.secrets)),
            self._instances,
            folder=self._recorder.folder,
            signatures=self._signatures,
            gpus=self._reservation.gpus,
            source=self._source,
        )
        supervisor.await_ready(self._status.progress, meanwhile)
        used = self._recorder.result.used
        used.settings, used.changed_settings = supervisor.settings, supervisor.changed_settings
        return supervisor

    def _stop_instances(self) -> Fault | None:
        faults = [self._stop_instance(instance) for instance in reversed(self._instances)]
        return next(filter(None, faults), None)

    def _stop_instance(self, instance: Instance) -> Fault | None:
        grace = self._cell.timeouts.stop
        try:
            if not instance.stop(grace):
                self._recorder.note(f"The {instance.name} ignored SIGTERM for {grace:g} s and was killed.")
        except FaultError as error:
            return error.fault
        return None

    def _await_vram(self, spent: float) -> Fault | None:
        if not (self._reservation.gpus and self._instances):
            return None
        finding = await_release(
            self._reservation.gpus,
            self._source,
            self._vram_before,
            max(0, self._cell.timeouts.release - spent),
            self._status.progress,
            interrupted=lambda: bool(self._interrupts.signal),
        )
        if finding.note:
            self._recorder.note(f"{finding.text}.")
        return None if finding.ok else finding.error().fault
