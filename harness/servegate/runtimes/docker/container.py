"""A server in a Docker container."""

from __future__ import annotations

import os
import re
import resource
import threading
import time
import uuid
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from docker.errors import APIError, NotFound
from docker.models.containers import Container
from docker.types import CancellableStream, DeviceRequest, LogConfig, Mount, Ulimit

from servegate import clock
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import ROOT_SQUASH, Exit
from servegate.runtimes.container.spec import ContainerSpec, limit_note, start_error
from servegate.runtimes.docker.daemon import ERRORS, TIMEOUT, explanation
from servegate.runtimes.log_pump import pump

_DRAIN_SECONDS = 2
_RAISED_LIMITS = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE}
# A process that is stuck in the GPU's driver outlives SIGKILL for as long as its memory drains.
_STILL_DYING = ("did not receive an exit event", "resource busy", "timed out")
_RETRY_SECONDS = 2


class ContainerInstance:
    """A running container. `patience` is the seconds for which to go on removing one that is slow to die."""

    def __init__(
        self, name: str, spec: ContainerSpec, log: Path, secrets: Sequence[str] = (), *, patience: float = 0
    ) -> None:
        self.name = name
        self._patience = patience
        self.log = log
        self.notes: list[str] = []
        self._exit: Exit | None = None
        self._log_trouble: str | None = None
        log.touch()
        self._container, output = self._start(spec)
        self._pump = threading.Thread(target=self._copy_log, args=(output, secrets), daemon=True)
        self._waiter = threading.Thread(target=self._await_exit, daemon=True)
        self._pump.start()
        self._waiter.start()

    def _start(self, spec: ContainerSpec) -> tuple[Container, CancellableStream[bytes]]:
        # Here, as `servegate check` and `plan` load this module and start nothing.
        from testcontainers.core.docker_client import DockerClient

        try:
            self._docker = DockerClient(timeout=TIMEOUT)
            limits = spec.limits
            while True:
                try:
                    return self._create(spec, limits)
                except APIError as error:
                    if not (refused := _refused_limit(explanation(error), limits)):
                        raise
                del limits[refused]
                self.notes.append(limit_note("Docker", refused, "Docker's default"))
        except ERRORS as error:
            raise _start_error(explanation(error)) from None

    def _create(
        self, spec: ContainerSpec, limits: dict[str, int]
    ) -> tuple[Container, CancellableStream[bytes]]:
        """Without testcontainers' DockerContainer, whose Ryuk needs an image and kills without warning."""
        name = f"servegate-{self.name}-{uuid.uuid4().hex[:12]}"
        # Unlike `volumes`, these refuse a source that the daemon does not see, and make no empty folder.
        mounts = [Mount(str(m.target), str(m.source), "bind", read_only=not m.writable) for m in spec.mounts]
        nvidia = [DeviceRequest(device_ids=spec.nvidia, capabilities=[["gpu"]])] if spec.nvidia else []
        try:
            container = self._docker.create(
                spec.image,
                command=list(spec.argv[1:]),
                entrypoint=[spec.argv[0]],
                environment={
                    **spec.env,
                    **{key: os.environ[key] for key in spec.secrets if key in os.environ},
                },
                name=name,
                labels=dict(spec.labels),
                mounts=mounts,
                init=True,
                working_dir=spec.workdir,
                # Given as `network`, or testcontainers swaps in that of a container around pytest.
                network="host",
                ipc_mode="host",
                cap_add=spec.capabilities,
                devices=[f"{node}:{inside}" for node, inside in spec.devices.items()],
                device_requests=nvidia,
                group_add=spec.groups,
                security_opt=spec.security,
                ulimits=[Ulimit(name=name, soft=value, hard=value) for name, value in limits.items()],
                mem_limit=spec.memory_bytes,
                memswap_limit=spec.memory_bytes,
                # The daemon's own copy serves only a kept server.
                log_config=LogConfig(type=LogConfig.types.JSON, config={"max-size": "100m"}),
                use_config_proxy=False,
            )
            # Following the log instead would lose its end, which holds the cause, whenever we lag behind.
            output = container.attach(stream=True)
            self._docker.start(container)
        except BaseException:
            # By name: a create that timed out has given no id.
            with suppress(*ERRORS):
                self._docker.client.api.remove_container(name, force=True, v=True)
            raise
        return container, output

    def _copy_log(self, output: CancellableStream[bytes], secrets: Sequence[str]) -> None:
        try:
            pump(output, self.log, secrets)
        except ERRORS as error:
            # The SDK's errors are OSErrors too, but carry no errno.
            if isinstance(error, OSError) and error.errno and not isinstance(error, ConnectionError):
                self._log_trouble = f"cannot write {self.log}: {error.strerror}"
        finally:
            # An attached stream that nobody reads would block the server's writes.
            with suppress(*ERRORS):
                output.close()

    def _await_exit(self) -> None:
        try:
            code = self._container.wait()["StatusCode"]
        except ERRORS as error:
            self._exit = Exit(None, lost=f"the Docker daemon went away: {explanation(error)}")
            return
        size, at = -1, clock.monotonic()
        while self._pump.is_alive() and size != (size := self._log_size()):
            self._pump.join(_DRAIN_SECONDS)
        self._exit = Exit(code, self.oom_killed(), self._log_trouble, at)

    def _log_size(self) -> int:
        return self.log.stat().st_size if self.log.exists() else 0

    def exit(self) -> Exit | None:
        if self._exit is None and self._log_trouble:
            return Exit(None, lost=self._log_trouble)
        return self._exit

    def oom_killed(self) -> bool:
        if self._exit:
            return self._exit.oom_killed
        try:
            self._container.reload()
        except ERRORS:
            return False
        return bool(self._container.attrs["State"].get("OOMKilled"))

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        try:
            code, output = self._container.exec_run(["timeout", "-s", "KILL", str(timeout), *argv])
        except ERRORS:
            return None
        return output.decode(errors="replace") if code == 0 and isinstance(output, bytes) else None

    def pids(self) -> list[int]:
        return [int(name) for name in (self.run(["ls", "/proc"], 5) or "").split() if name.isdigit()]

    def stop(self, grace: float) -> bool:
        try:
            return stop_container(self._container, grace, drain=self._waiter, patience=self._patience)
        finally:
            self._docker.client.close()


def _refused_limit(reason: str, limits: dict[str, int]) -> str | None:
    """runc gives a limit's number. Where the runtime gives none, they are dropped in turn."""
    if "rlimit" not in reason.lower():
        return None
    raised = [name for name in _RAISED_LIMITS if name in limits]
    named = (name for name in raised if re.search(rf"type {_RAISED_LIMITS[name]}\b|_{name.upper()}", reason))
    return next(named, raised[0] if raised else None)


def _start_error(reason: str) -> FaultError:
    advice = "Run `servegate doctor` on this node."
    if "bind source path does not exist" in reason:
        advice = "Docker's daemon sees other folders than this process does. Give it the same ones."
    elif "mount" in reason and "permission denied" in reason.lower():
        advice = f"Docker's root may not enter that folder. {ROOT_SQUASH}"
    return start_error("Docker", reason, advice)


def stop_container(
    container: Container, grace: float, drain: threading.Thread | None = None, *, patience: float = 0
) -> bool:
    """Terminate, wait, and only then remove: killing an 8-GPU server can leave its VRAM held.

    False if it had to be killed. `drain` is given time to finish reading the log.
    """
    began, seconds, graceful = time.monotonic(), max(1, round(grace)), False
    # The removal kills whatever this leaves, and tells whether it could.
    with suppress(*ERRORS):
        try:
            container.stop(timeout=seconds)
            graceful = time.monotonic() - began < seconds
            if drain:
                drain.join(30)
        except NotFound:
            return True
        except KeyboardInterrupt:
            with suppress(*ERRORS):
                container.remove(force=True, v=True)
            raise
    deadline = time.monotonic() + patience
    while True:
        try:
            container.remove(force=True, v=True)
        except NotFound:
            pass
        except ERRORS as error:
            reason = explanation(error)
            if any(sign in reason for sign in _STILL_DYING) and time.monotonic() < deadline:
                time.sleep(_RETRY_SECONDS)
                continue
            if "already in progress" not in reason:
                cause = f"Docker could not remove the container {container.name}"
                advice = "Run `servegate clean` once the daemon answers."
                raise fault_error(Verdict.NODE, cause, evidence=reason, advice=advice) from None
        return graceful
