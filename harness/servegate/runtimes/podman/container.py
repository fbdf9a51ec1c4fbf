"""A server in a Podman container, whose output and end are those of an attached `podman start`."""

import json
import os
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from servegate.config.site import rlimit
from servegate.record.verdict import FaultError, Verdict, fault_error
from servegate.runtimes.base import Exit
from servegate.runtimes.container.program import ProgramError, call
from servegate.runtimes.container.spec import ContainerSpec, attainable, limit_note, start_error
from servegate.runtimes.process_tree import ProcessInstance

_RETRY_SECONDS = 2
_CALL_SECONDS = 60
_UNRUN = re.compile(rb"ERROR \(catatonit:\d+\): failed to exec pid1: (No such file)?")
_PID_MAX = Path("/proc/sys/kernel/pid_max")


def rootless() -> bool:
    return os.geteuid() != 0


def limits_of(spec: ContainerSpec) -> dict[str, int]:
    return attainable(spec.limits) if rootless() else spec.limits


def arguments(spec: ContainerSpec, limits: Mapping[str, int]) -> list[list[str]]:
    """Of `podman run` and `podman create`. Its default of 2048 tasks is too few for eight ranks."""
    # For the host's IPC, rootless Podman needs this folder.
    ipc = "--ipc=host" if Path("/dev/mqueue").is_dir() or not rootless() else "--volume=/dev/shm:/dev/shm"
    # The host's groups have no numbers in a rootless container, so it keeps the user's own.
    groups = ["keep-groups"] if rootless() and spec.groups else spec.groups
    return [
        ["--init", "--network=host", ipc, *(f"--cap-add={name}" for name in spec.capabilities)],
        ["--pids-limit=-1", "--http-proxy=false", "--security-opt=label=disable"],
        *([f"--device=nvidia.com/gpu={gpu}"] for gpu in spec.nvidia),
        *spec.run_arguments(groups, limits),
    ]


class PodmanInstance(ProcessInstance):
    """`patience` is the seconds for which to go on removing one that is slow to die."""

    def __init__(
        self,
        name: str,
        spec: ContainerSpec,
        log: Path,
        secrets: Sequence[str],
        *,
        patience: float,
        note: Callable[[str], None],
    ) -> None:
        self._container = f"servegate-{name}-{uuid.uuid4().hex[:12]}"
        self._patience = patience
        self.limits = limits_of(spec)
        """Those that it has."""
        try:
            self._create(spec, secrets)
            for limit, value in spec.limits.items():
                if self.limits[limit] != value:
                    note(limit_note("Podman", limit, self.limits[limit]))
            super().__init__(name, ["podman", "start", "--attach", self._container], {}, log, secrets)
        except BaseException:
            with suppress(FaultError):
                _remove(self._container, 0)
            raise

    def _create(self, spec: ContainerSpec, secrets: Sequence[str]) -> None:
        spec, hidden = spec.without_values(secrets)
        flags = [
            "--pull=never",
            f"--name={self._container}",
            *(f"--label={k}={v}" for k, v in spec.labels.items()),
        ]
        while True:
            try:
                words = [word for group in arguments(spec, self.limits) for word in group]
                call(["podman", "create", *flags, *words], hidden)
                # All that can go wrong before the command runs does so here, and not in the server's log.
                call(["podman", "init", self._container])
                return
            except ProgramError as error:
                if (lower := _lowered(str(error), self.limits)) == self.limits:
                    raise start_error("Podman", str(error), "Run `podman info` as this user.") from None
            self.limits = lower
            _remove(self._container, 0)

    def ending(self, code: int) -> Exit:
        state = self._state()
        if state.get("Running"):
            return Exit(None, lost="`podman start` ended while its container ran")
        # Podman's init gives 1 where a shell and Docker's give 127 or 126.
        with suppress(OSError), self.log.open("rb") as log:
            if code == 1 and (unrun := _UNRUN.match(log.readline(200))):
                code = 127 if unrun[1] else 126
        return replace(super().ending(code), oom_killed=bool(state.get("OOMKilled")))

    def oom_killed(self) -> bool:
        return ended.oom_killed if (ended := self.exit()) else bool(self._state().get("OOMKilled"))

    def run(self, argv: Sequence[str], timeout: float) -> str | None:
        limited = ["timeout", "-s", "KILL", str(timeout), *argv]
        return super().run(["podman", "exec", self._container, *limited], timeout + 1)

    def pids(self) -> list[int]:
        return [int(name) for name in (self.run(["ls", "/proc"], 5) or "").split() if name.isdigit()]

    def stop(self, grace: float) -> bool:
        try:
            return stop_container(self._container, grace, drain=self.await_end, patience=self._patience)
        finally:
            super().stop(0)

    def _state(self) -> dict[str, object]:
        with suppress(ProgramError, FaultError, ValueError):
            return dict(json.loads(call(["podman", "inspect", "--format={{json .State}}", self._container])))
        return {}


def _lowered(reason: str, limits: dict[str, int]) -> dict[str, int]:
    """With the one that was refused as high as it may be. runc gives its number, and crun its name."""
    # Podman asks for more processes by default than a confined root may have, and caps its own at pid_max.
    lower = attainable({"nproc": int(_PID_MAX.read_text()), **limits})
    refused = (n for n in lower if re.search(rf"rlimit type {rlimit(n)}\b|RLIMIT_{n.upper()}\b", reason))
    return limits | {name: lower[name] for name in refused}


def stop_container(
    container: str, grace: float, *, drain: Callable[[], None] = lambda: None, patience: float = 0
) -> bool:
    """Terminate, wait, and only then remove: killing an 8-GPU server can leave its VRAM held."""
    began, seconds = time.monotonic(), max(1, round(grace))
    try:
        # The removal kills whatever this leaves, and tells whether it could.
        with suppress(ProgramError):
            call(
                ["podman", "stop", "--ignore", f"--time={seconds}", container],
                timeout=seconds + _CALL_SECONDS,
            )
        graceful = time.monotonic() - began < seconds
        drain()
    finally:
        _remove(container, patience)
    return graceful


def _remove(container: str, patience: float) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            call(["podman", "rm", "--force", "--time=0", "--ignore", "--volumes", container])
            return
        except ProgramError as error:
            if time.monotonic() >= deadline:
                cause, advice = f"Podman could not remove the container {container}", "Run `servegate clean`."
                raise fault_error(Verdict.NODE, cause, evidence=str(error), advice=advice) from None
        time.sleep(_RETRY_SECONDS)
