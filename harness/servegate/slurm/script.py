"""The scripts that jobs run: a cell's, the probe before any is queued, and the clean-up after a killed one.

The notes that they leave stand in for accounting.
"""

import hashlib
import shlex
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

from servegate.config.site import Site
from servegate.errors import InputError
from servegate.record.store import write_atomically
from servegate.slurm.cluster import ENDED, Cluster, SlurmError
from servegate.text import shown

WARNING_SIGNAL = "USR1"
TIME_LIMIT, CANCEL = "time-limit", "cancel"

_CELL = """\
note() {{ echo "$1=$2" >> {notes}; }}
# Docker starts a container outside the job, so only pytest can stop it. It is asked once.
stop() {{
  [ -z "$stopped" ] || return 0
  stopped=$1
  note stopped "$1"
  [ -z "$pid" ] || kill -TERM "$pid"
}}
stopped='' pid=''
trap 'stop {time_limit}' {warning}
trap 'stop {cancel}' TERM INT HUP
note job "$SLURM_JOB_ID"
note node "$SLURMD_NODENAME"
note nodes "$SLURM_JOB_NODELIST"
{run} &
pid=$!
[ -z "$stopped" ] || kill -TERM "$pid"
# A signal ends `wait` early.
while kill -0 "$pid" 2> /dev/null; do wait "$pid"; done
wait "$pid"
status=$? pid=''
# pytest was killed, and has cleaned up nothing.
[ "$status" -le 128 ] || {clean}
note status "$status"
exit "$status"
"""

FILE_POLLS = 6
"""A network file system may show a job's last lines some time after Slurm reports its end."""

_WAIT_SECONDS = 300
_END = "servegate: done"
_LACKS = "servegate: lacks "


@dataclass(frozen=True)
class Notes:
    """What a cell's script has written down about its own run."""

    job: str = ""
    node: str = ""
    stopped: str = ""
    status: int | None = None
    """None unless the script reached its end."""
    nodes: str = ""
    """All of the job's, as Slurm lists them."""


@dataclass(frozen=True)
class Script:
    """A job's batch script, and the files that it leaves beside itself."""

    path: Path

    @property
    def junit(self) -> Path:
        """Not named .xml, so that a search for junit files finds the merged one alone."""
        return self.path.with_suffix(".junit")

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    def output(self) -> list[str]:
        return [line for line in _lines(self.log) if line.strip()]

    def notes(self) -> Notes:
        noted = dict(line.partition("=")[::2] for line in _lines(self.path.with_suffix(".notes")))
        status = int(noted["status"]) if noted.get("status", "").isdecimal() else None
        return Notes(
            noted.get("job", ""),
            noted.get("node", ""),
            noted.get("stopped", ""),
            status,
            noted.get("nodes", ""),
        )

    def write(self, body: str, site: Site) -> None:
        """The rest of the environment, secrets included, reaches the job through Slurm and no file."""
        lines = [
            "#!/usr/bin/env bash",
            f"cd {_quoted(Path.cwd())} || exit",
            "unset GITHUB_ACTIONS GITHUB_STEP_SUMMARY SBATCH_SIGNAL SBATCH_NO_REQUEUE",
            *([f"export SERVEGATE_SITE={_quoted(site.file)}"] if site.file else []),
        ]
        write_atomically(self.path, "\n".join([*lines, body]))

    def write_run(self, args: Sequence[str], site: Site) -> None:
        # Jobs on many nodes share this folder, and would race for pytest's cache in it.
        own = [f"--junitxml={self.junit}", "-o", f"cache_dir={self.path.parent / '.pytest_cache'}"]
        run, clean = _servegate(site, "run", *args, *own), _servegate(site, "clean")
        words = {"warning": WARNING_SIGNAL, "time_limit": TIME_LIMIT, "cancel": CANCEL}
        notes = _quoted(self.path.with_suffix(".notes"))
        self.write(_CELL.format(notes=notes, run=run, clean=clean, **words), site)


def _servegate(site: Site, *words: str) -> str:
    return shlex.join([site.slurm.python or sys.executable, "-m", "servegate", *words])


def _quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _lines(path: Path) -> list[str]:
    try:
        return path.read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return []


@dataclass(frozen=True)
class AuxiliaryJobs:
    """Queues the probe and the clean-up, and waits for them."""

    cluster: Cluster
    site: Site
    folder: Path
    say: Callable[[str], None]
    cleaning: list[Script] = field(default_factory=list)

    def probe(self, name: str, paths: Sequence[Path], *, gpus: int) -> None:
        """Raises InputError unless a compute node sees this servegate and these files as we do."""
        expected = shlex.quote(f"servegate {version('servegate')}")
        python = shlex.quote(f"{_LACKS}this release of servegate as `{_servegate(self.site)}` (slurm.python)")
        lines = [f'[ "$({_servegate(self.site, "--version")})" = {expected} ] || echo {python}']
        script = self._script(name, [*lines, *map(_check, dict.fromkeys(paths))])
        try:
            job = self.cluster.queue(script.path, ["--time=5"], gpus=gpus)
        except SlurmError as error:
            raise InputError(f"Slurm refused the probe job: {error}; see [slurm] in servegate.toml") from None
        self.say(f"job {job} checks what a compute node sees")
        try:
            node = self._await(script)
        except BaseException:
            self.cluster.cancel(job)
            raise
        if node is None:
            self.cluster.cancel(job)
            self.say(f"the probe got no node within {_WAIT_SECONDS} s; going on without it")
            return
        output = script.output()
        lacking = [line.removeprefix(_LACKS) for line in output if line.startswith(_LACKS)]
        if _END not in output:
            lacking = [f"the working folder {Path.cwd()} or the results folder {self.folder.parent}"]
        if lacking:
            raise InputError(
                f"compute node {node or '(unknown)'} does not see {'; '.join(lacking[:5])}. "
                "Jobs need them at the same paths, on a shared file system. "
                f"See {shown(script.log)}; --no-probe skips this check"
            )

    def clean(self, name: str, node: str, *, gpus: int, wait: bool = True) -> None:
        """A job of its own, since Slurm kills all that the dead one could have left running for this.

        Without `wait` it is for a node that is down, and runs if that comes back within a day.
        """
        script = self._script(name, [_servegate(self.site, "clean")])
        wants = ["--time=10", f"--nodelist={node}", "--deadline=now+1day"]
        try:
            job = self.cluster.queue(script.path, wants, gpus=gpus)
        except SlurmError as error:
            self.say(f"run `servegate clean` on {node}, as Slurm refused a job for that: {error}")
            return
        self.say(f"job {job} removes what was left on {node}{'' if wait else ', once that is back'}")
        self.cleaning.extend([script] * wait)

    def await_clean(self, script: Script) -> None:
        if self._await(script) is None:
            self.say(f"{script.path.stem} stays queued, and cleans its node when it gets its turn")

    def _script(self, name: str, lines: Sequence[str]) -> Script:
        script = Script(self.folder / f"{name}.sh")
        script.write("\n".join([*lines, f"echo {shlex.quote(_END)}", ""]), self.site)
        return script

    def _await(self, script: Script) -> str | None:
        """The node on which it ran, or None if it has not ended in time."""
        deadline, node, late = time.monotonic() + _WAIT_SECONDS, "", 0
        while time.monotonic() < deadline:
            with suppress(SlurmError):
                listing = self.cluster.listings([script.path.stem]).get(script.path.stem)
                node = listing.node if listing else node
                if listing is None or listing.state in ENDED:
                    late += 1
                    if _END in script.output() or late > FILE_POLLS:
                        return node
            time.sleep(self.site.slurm.poll)
        return None


def _check(path: Path) -> str:
    test = f"[ -r {_quoted(path)} ]"
    if path.is_file():
        digest = hashlib.sha256(path.read_bytes()).hexdigest()
        test = f"""[ "$(sha256sum < {_quoted(path)})" = '{digest}  -' ]"""
    return f"{test} || echo {shlex.quote(f'{_LACKS}{path}')}"
