"""The scripts that jobs run, and the notes that they leave, which stand in for accounting."""

import shlex
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from servegate.config.site import Site
from servegate.record.store import write_atomically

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


@dataclass(frozen=True)
class Notes:
    job: str = ""
    node: str = ""
    stopped: str = ""
    status: int | None = None
    """None unless the script reached its end."""


@dataclass(frozen=True)
class Script:
    path: Path

    @property
    def junit(self) -> Path:
        """Not named .xml, so that a search for junit files finds the merged one alone."""
        return self.path.with_suffix(".junit")

    @property
    def log(self) -> Path:
        return self.path.with_suffix(".log")

    def output(self) -> list[str]:
        return [line for line in _read(self.log).splitlines() if line.strip()]

    def notes(self) -> Notes:
        noted = dict(line.partition("=")[::2] for line in _read(self.path.with_suffix(".notes")).splitlines())
        status = int(noted["status"]) if noted.get("status", "").isdecimal() else None
        return Notes(noted.get("job", ""), noted.get("node", ""), noted.get("stopped", ""), status)

    def write(self, body: str, site: Site) -> None:
        """The rest of the environment, secrets included, reaches the job through Slurm and no file."""
        lines = [
            "#!/usr/bin/env bash",
            f"cd {quoted(Path.cwd())} || exit",
            "unset GITHUB_ACTIONS GITHUB_STEP_SUMMARY",
            *([f"export SERVEGATE_SITE={quoted(site.file)}"] if site.file else []),
        ]
        write_atomically(self.path, "\n".join([*lines, body]))

    def write_run(self, args: Sequence[str], site: Site) -> None:
        # Jobs on many nodes share this folder, and would race for pytest's cache in it.
        own = [f"--junitxml={self.junit}", "-o", f"cache_dir={self.path.parent / '.pytest_cache'}"]
        body = _CELL.format(
            notes=quoted(self.path.with_suffix(".notes")),
            run=servegate(site, "run", *args, *own),
            clean=servegate(site, "clean"),
            warning=WARNING_SIGNAL,
            time_limit=TIME_LIMIT,
            cancel=CANCEL,
        )
        self.write(body, site)


def servegate(site: Site, *words: str) -> str:
    return shlex.join([site.slurm.python or sys.executable, "-m", "servegate", *words])


def quoted(path: Path) -> str:
    return shlex.quote(str(path))


def _read(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8", errors="replace")
    except OSError:
        return ""
