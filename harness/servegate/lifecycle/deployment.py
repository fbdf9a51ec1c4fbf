"""One start of a cell's server: lease, last checks, launch, readiness, and the way back."""

import os
import threading
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace

from servegate.backends.launch import HOST, PORTS
from servegate.backends.registry import backend_for
from servegate.catalog.cell import Cell
from servegate.lifecycle import keeper
from servegate.lifecycle.commands import Setup
from servegate.lifecycle.interrupts import Interrupts
from servegate.lifecycle.options import Options
from servegate.lifecycle.preflight import require
from servegate.lifecycle.recorder import Recorder
from servegate.lifecycle.repro import write_script
from servegate.lifecycle.status import Status
from servegate.lifecycle.supplies import Supplies
from servegate.node import leases, preflight, quiet
from servegate.node.gpus import Gpu, GpuSource
from servegate.node.jit_cache import jit_cache
from servegate.node.leases import Lease
from servegate.node.owner import Owner
from servegate.record.result import GpuRecord
from servegate.record.verdict import Fault, FaultError
from servegate.runtimes.container import ContainerInstance
from servegate.runtimes.instance import Instance
from servegate.runtimes.orphans import Tag, sweep
from servegate.runtimes.process import ProcessInstance
from servegate.server.control import as_served
from servegate.server.endpoint import Endpoint
from servegate.server.readiness import await_sidecar
from servegate.server.signatures import load_signatures
from servegate.server.supervisor import Supervisor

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
        self._tag = Tag(uuid.uuid4().hex, cell.id, str(Owner.me()))
        self._lease: Lease | None = None
        self._instances: list[Instance] = []
        self._vram_before: dict[int, int | None] = {}
        self._held = ExitStack()

    def attach(self, url: str, meanwhile: Callable[[], None]) -> Supervisor:
        used = self._recorder.result.used
        used.runtime, used.url = "attached", url
        key = os.environ.get(self._options.site.api_key_env, "").strip() or None
        with self._status.phase("start"):
            endpoint = Endpoint(url, self._cell.model.repo, self._backend.dialect, key)
            return self._await_ready(as_served(endpoint), meanwhile)

    def start(self, supplies: Supplies, meanwhile: Callable[[], None]) -> Supervisor:
        """`meanwhile` is called again and again while the server loads, and may raise."""
        site, progress = self._options.site, self._status.progress
        with self._status.phase("wait"):
            lease = self._take_lease(docker=supplies.image is not None)
        setup = self._setup(supplies, lease)
        launch = setup.launch
        self._record(setup)
        if launch.offload:
            results = self._recorder.folder
            require(
                preflight.host_findings(
                    self._cell, self._source, site, results=results, allocation=launch.offload
                )
            )
        with self._status.phase("start"), quiet.working(site, progress):
            for sidecar in launch.sidecars:
                instance = self._launch(setup, sidecar.name, sidecar.argv, sidecar.env)
                await_sidecar(instance, sidecar, self._signatures, progress)
            self._launch(setup, "server", launch.argv, launch.env)
            name = self._backend.served_name(self._cell, setup.placement)
            url = f"http://{HOST}:{lease.ports[0]}"
            return self._await_ready(Endpoint(url, name, self._backend.dialect), meanwhile)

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

        with quiet.working(self._options.site, progress), supervisor.watch(progress, timed=False):
            (thread := threading.Thread(target=guard, daemon=True)).start()
            try:
                yield
            finally:
                returned.set()
                thread.join()

    def stop(self, *, keep: float | None = None) -> Fault | None:
        """Gives what went wrong on the way, if anything did."""
        with self._held, self._status.phase("stop"):
            if self.supervisor:
                self.supervisor.close()
            self.kept = bool(keep and self._keep(keep))
            if self.kept:
                return None
            stuck, unreleased = self._stop_instances(), self._await_vram()
            return stuck or unreleased

    def _keep(self, seconds: float) -> bool:
        """False where there is no running server of ours to keep."""
        if not (self._lease and self.supervisor and self._instances[-1].exit() is None):
            return False
        timeouts, endpoint = self._cell.timeouts, self.supervisor.endpoint
        terms = keeper.Terms(
            seconds=seconds,
            grace=timeouts.stop,
            release=timeouts.release,
            root=self._options.site.node.root,
            vram_before=self._vram_before,
        )
        self._lease.hand_over(keeper.start(self._tag.server, terms))
        self._status.say(
            f"{endpoint.url} serves {endpoint.model} for {seconds / 60:g} minutes; "
            "`servegate clean --kept` stops it sooner"
        )
        return True

    def _take_lease(self, *, docker: bool) -> Lease:
        cell, source, progress = self._cell, self._source, self._status.progress
        fraction = self._backend.requested(cell).memory_fraction

        def clean(gpu: Gpu) -> bool:
            return all(finding.ok for finding in preflight.vram_findings([gpu], source, fraction))

        def remove_orphans() -> None:
            # One that will not go is this cell's trouble only if it holds VRAM, which is checked below.
            with suppress(FaultError):
                sweep(progress, containers=docker)

        remove_orphans()
        self._lease = lease = leases.acquire(
            self._options.site,
            label=cell.id,
            candidates=preflight.candidates(cell, source),
            count=cell.gpus.count,
            ports=PORTS,
            progress=progress,
            usable=clean,
        )
        self._held.callback(lease.release)
        # A lock dies with its holder, whose server does not: it may have died while we waited.
        if lease.gpus and not all(map(clean, lease.gpus)):
            remove_orphans()
            progress("waiting for VRAM to come free")
            idle = dict.fromkeys((gpu.index for gpu in lease.gpus), 0)
            preflight.await_release(lease.gpus, source, idle, min(cell.timeouts.release, 10))
        require(preflight.vram_findings(lease.gpus, source, fraction, balanced=cell.backend == "sglang"))
        self._vram_before = {gpu.index: source.reading(gpu).vram_used for gpu in lease.gpus}
        return lease

    def _setup(self, supplies: Supplies, lease: Lease) -> Setup:
        site, image = self._options.site, supplies.image
        setup = Setup(
            self._cell,
            site,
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
            setup = replace(setup, jit_cache=self._held.enter_context(jit_cache(site, image.id)))
        if self._options.profile:
            (profiles := self._recorder.folder.resolve() / PROFILES).mkdir(exist_ok=True)
            setup = replace(setup, profile_dir=profiles)
        return setup

    def _record(self, setup: Setup) -> None:
        used, launch = self._recorder.result.used, setup.launch
        used.argv, used.env = list(launch.argv), dict(launch.env)
        used.offload, used.forced_acceptance = launch.offload, launch.forced_acceptance
        used.driver = self._source.driver() if setup.gpus else None
        used.gpus = [
            GpuRecord(index=g.index, arch=g.arch, model=g.model, vram_bytes=g.vram_bytes) for g in setup.gpus
        ]
        self._recorder.save()
        write_script(setup, self._recorder)

    def _launch(self, setup: Setup, name: str, argv: Sequence[str], env: Mapping[str, str]) -> Instance:
        log, secrets = self._recorder.folder / f"{name}.log", self._recorder.secrets
        instance: Instance
        # The daemon goes on creating a container after its caller has gone.
        with self._interrupts.put_off():
            if setup.image:
                instance = container = ContainerInstance(name, setup.container(argv, env), log, secrets)
                for note in container.notes:
                    self._recorder.note(note)
            else:
                instance = ProcessInstance(
                    name, argv, {**setup.process_env(env), **self._tag.env}, log, secrets
                )
            self._instances.append(instance)
        return instance

    def _await_ready(self, endpoint: Endpoint, meanwhile: Callable[[], None]) -> Supervisor:
        self.supervisor = supervisor = Supervisor(
            self._cell,
            self._backend,
            endpoint,
            self._instances,
            folder=self._recorder.folder,
            signatures=self._signatures,
            gpus=self._lease.gpus if self._lease else (),
            source=self._source,
        )
        supervisor.await_ready(self._status.progress, meanwhile)
        used = self._recorder.result.used
        used.settings, used.changed_settings = supervisor.effective()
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

    def _await_vram(self) -> Fault | None:
        if not (self._lease and self._lease.gpus and self._instances):
            return None
        self._status.progress("waiting for VRAM to come free")
        gpus, seconds = self._lease.gpus, self._cell.timeouts.release
        finding = preflight.await_release(gpus, self._source, self._vram_before, seconds)
        return None if finding.ok else finding.error().fault
