"""Two short jobs: the probe before any cell is queued, and the clean-up after a job that was killed."""

import hashlib
import shlex
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path

from servegate.config.site import Site
from servegate.errors import InputError
from servegate.slurm.cluster import ENDED, Cluster, SlurmError
from servegate.slurm.script import Script, quoted, servegate
from servegate.text import shown

FILE_POLLS = 6
"""A network file system may show a job's last lines some time after Slurm reports its end."""

_WAIT_SECONDS = 300
_END = "servegate: done"
_LACKS = "servegate: lacks "


@dataclass(frozen=True)
class AuxiliaryJobs:
    """Queues them, and waits for them."""

    cluster: Cluster
    site: Site
    folder: Path
    say: Callable[[str], None]

    def probe(self, name: str, paths: Sequence[Path], *, gpus: int) -> None:
        """Raises InputError unless a compute node sees this servegate and these files as we do."""
        expected = shlex.quote(f"servegate {version('servegate')}")
        python = shlex.quote(f"{_LACKS}this release of servegate as `{servegate(self.site)}` (slurm.python)")
        lines = [f'[ "$({servegate(self.site, "--version")})" = {expected} ] || echo {python}']
        script = self._script(name, [*lines, *_checks(paths)])
        try:
            job = self.cluster.queue(name, script.path, ["--time=5"], gpus=gpus)
        except SlurmError as error:
            raise InputError(f"Slurm refused the probe job: {error}; see [slurm] in servegate.toml") from None
        self.say(f"job {job} checks what a compute node sees")
        try:
            node = self._await(name, script)
        except BaseException:
            self._cancel(job)
            raise
        output = script.output()
        if node is None:
            self._cancel(job)
            self.say(f"the probe got no node within {_WAIT_SECONDS} s; going on without it")
            return
        lacking = [line.removeprefix(_LACKS) for line in output if line.startswith(_LACKS)]
        if _END not in output:
            lacking = [f"the working folder {Path.cwd()} or the results folder {self.folder.parent}"]
        if lacking:
            raise InputError(
                f"compute node {node or '(unknown)'} does not see {'; '.join(lacking[:5])}. "
                "Jobs need them at the same paths, on a shared file system. "
                f"See {shown(script.log)}; --no-probe skips this check"
            )

    def clean(self, name: str, node: str, *, gpus: int) -> Script | None:
        """A job of its own, since Slurm kills all that the dead one could have left running for this."""
        script = self._script(name, [servegate(self.site, "clean")])
        wants = ["--time=10", f"--nodelist={node}", "--deadline=now+1day"]
        try:
            job = self.cluster.queue(name, script.path, wants, gpus=gpus)
        except SlurmError as error:
            self.say(f"run `servegate clean` on {node}, as Slurm refused a job for that: {error}")
            return None
        self.say(f"job {job} removes what was left on {node}")
        return script

    def await_clean(self, script: Script) -> None:
        if self._await(script.path.stem, script) is None:
            self.say(f"{script.path.stem} stays queued, and cleans its node when it gets its turn")

    def _script(self, name: str, lines: Sequence[str]) -> Script:
        script = Script(self.folder / f"{name}.sh")
        script.write("\n".join([*lines, f"echo {shlex.quote(_END)}", ""]), self.site)
        return script

    def _await(self, name: str, script: Script) -> str | None:
        """The node on which it ran, or None if it has not ended in time."""
        deadline, node, late = time.monotonic() + _WAIT_SECONDS, "", 0
        while time.monotonic() < deadline:
            with suppress(SlurmError):
                listing = self.cluster.listings([name]).get(name)
                node = listing.node if listing else node
                if listing is None or listing.state in ENDED:
                    late += 1
                    if _END in script.output() or late > FILE_POLLS:
                        return node
            time.sleep(self.site.slurm.poll)
        return None

    def _cancel(self, job: str) -> None:
        with suppress(SlurmError):
            self.cluster.cancel(job)


def _checks(paths: Sequence[Path]) -> Iterator[str]:
    for path in dict.fromkeys(paths):
        test = f"[ -r {quoted(path)} ]"
        if path.is_file():
            digest = hashlib.sha256(path.read_bytes()).hexdigest()
            test = f"""[ "$(sha256sum < {quoted(path)})" = '{digest}  -' ]"""
        yield f"{test} || echo {shlex.quote(f'{_LACKS}{path}')}"
