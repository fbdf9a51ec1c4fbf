"""Slurm's client programs. Nothing here needs accounting.

Spur has programs of the same names, which refuse the flags that they lack. What only Slurm can do is asked
for through its variables, which Spur passes over.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from servegate.config.site import Site
from servegate.errors import InputError
from servegate.node.hostlist import hostnames

ENDED = {
    *("COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "DEADLINE"),
    *("NODE_FAIL", "BOOT_FAIL", "PREEMPTED", "OUT_OF_MEMORY", "REVOKED"),
}
_CALL_SECONDS = 120
_FILTERS = ("SQUEUE_", "SCANCEL_", "SINFO_", "SBATCH_REQUEUE")
"""A user's own defaults for these programs would hide our jobs from us."""


class SlurmError(Exception):
    """A program refused, or did not answer."""


@dataclass(frozen=True)
class JobListing:
    """One line of `squeue`."""

    id: str
    state: str
    node: str
    partition: str
    reason: str


class Cluster:
    """Queues, lists and cancels jobs, with the site's Slurm settings."""

    def __init__(self, site: Site) -> None:
        self._config = site.slurm
        self._site_file = site.file
        if absent := next((name for name in ("sbatch", "squeue", "scancel") if not shutil.which(name)), None):
            raise InputError(f"{absent} is not on PATH; submit from a Slurm host, or use `servegate run`")

    def queue(
        self,
        script: Path,
        wants: Sequence[str],
        *,
        gpus: int,
        nodes: int = 1,
        avoid: Sequence[str] = (),
        signal: str = "",
    ) -> str:
        """Gives the id of a job named as its script. The site's own arguments come last, where they win.

        `signal` is the warning before the time limit, as for Slurm's `--signal`. Spur gives none.
        """
        config = self._config
        named = {
            "account": config.account,
            "partition": config.partition,
            "qos": config.qos,
            "exclude": ",".join(filter(None, (config.exclude, *self._unlisted, *avoid))),
            "gres": f"{config.gres}:{gpus}" if config.gres and gpus else None,
        }
        log = str(script.with_suffix(".log")).replace("%", "%%")
        output = _call(
            *("sbatch", "--parsable", f"--nodes={nodes}", f"--ntasks={nodes}", "--export=ALL", *wants),
            *(f"--{flag}={value}" for flag, value in named.items() if value),
            # Slurm's own retry would hide the first attempt, and could choose the same node.
            *(word for word in config.sbatch if word != "--requeue"),
            # Spur would put the errors in a file of their own.
            *(f"--job-name={script.stem}", f"--output={log}", f"--error={log}"),
            str(script),
            SBATCH_NO_REQUEUE="1",
            **({"SBATCH_SIGNAL": signal} if signal else {}),
        )
        job = (output.split() or [""])[-1].partition(";")[0]
        if not job.isdecimal():
            raise SlurmError(f"sbatch gave no job id, but {output.strip()[:200]!r}")
        return job

    def listings(self, names: Sequence[str]) -> dict[str, JobListing]:
        """By name, which is known before `sbatch` answers. Slurm forgets a job minutes after its end."""
        wanted = ("--states=all", f"--name={','.join(names)}", "--format=%j|%i|%T|%N|%P|%r")
        output = _call("squeue", "--noheader", *wanted, SQUEUE_ALL="1")
        lines = (line.strip().split("|", 5) for line in output.splitlines())
        return {fields[0]: JobListing(*fields[1:]) for fields in lines if len(fields) == 6}

    def cancel(self, job: str, *, graceful: bool = False) -> None:
        """If `graceful`, only the script gets the signal, and Slurm's KillWait does not begin to run.

        Spur takes those flags, and cancels the job all the same.
        """
        # It may have ended meanwhile.
        with suppress(SlurmError):
            _call("scancel", *(("--batch", "--signal=TERM") if graceful else ()), job)

    def nodes_besides(self, avoid: Sequence[str]) -> int:
        return len(self._nodes - {*self._unlisted, *hostnames(self._config.exclude), *avoid})

    def down(self) -> set[str]:
        """The nodes that take no job, or do not respond."""
        lines = _call("sinfo", "--noheader", "-N", "--format=%N %t", SINFO_ALL="1").splitlines()
        return {line.split()[0] for line in lines if re.search(r" (down|fail|drain|drng|unk)|\*$", line)}

    @cached_property
    def _nodes(self) -> set[str]:
        partition = [f"--partition={self._config.partition}"] if self._config.partition else []
        return set(_call("sinfo", "--noheader", "-N", "--format=%N", *partition, SINFO_ALL="1").split())

    @cached_property
    def _unlisted(self) -> list[str]:
        """Older releases take `--nodelist` to mean all of those nodes, so the others are excluded."""
        if not self._config.nodelist:
            return []
        listed = hostnames(self._config.nodelist)
        if unknown := sorted(listed - self._nodes):
            raise InputError(f"{self._site_file}: slurm.nodelist: sinfo does not list {', '.join(unknown)}")
        return sorted(self._nodes - listed)


def _call(*argv: str, **variables: str) -> str:
    env = {name: value for name, value in os.environ.items() if not name.startswith(_FILTERS)}
    try:
        # In a session of its own, so that Ctrl-C cannot cut `sbatch` off before it has named its job.
        done = subprocess.run(
            argv,
            env=env | variables,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            timeout=_CALL_SECONDS,
            start_new_session=True,
        )
    except subprocess.TimeoutExpired:
        raise SlurmError(f"{argv[0]} did not answer within {_CALL_SECONDS} s") from None
    except OSError as error:
        raise SlurmError(f"{argv[0]}: {error.strerror}") from None
    if done.returncode:
        raise SlurmError(" ".join(done.stderr.split())[:500] or f"{argv[0]} exited with {done.returncode}")
    return done.stdout
