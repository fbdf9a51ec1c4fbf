"""How often the diagnosis gives a log the right verdict, and cites its cause.

python benchmarks/diagnosis.py FOLDER...

A folder holds NAME.log files and an expected.json, which tests/harness/diagnosis/logs/README.md describes.
"""

import argparse
import json
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

from servegate import clock
from servegate.client.endpoint import Endpoint
from servegate.config.site import Site
from servegate.diagnosis.diagnosis import Diagnosis
from servegate.diagnosis.signatures import load_signatures
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Exit
from servegate.serving import readiness, watchdog
from servegate.serving.readiness import HealthProbe

TARGET = 0.9
SIGNATURES = load_signatures(Site())
UNASKED = Endpoint("http://127.0.0.1", "m")
PAUSE = 60
"""Seconds after a line, longer than every grace period."""
TIMEOUT = 1e9


@dataclass
class ManualClock:
    """Stands still unless `now` is changed, and never blocks."""

    now: float = 0

    def monotonic(self):
        return self.now

    def wait(self, event, seconds):
        return event.is_set()


@dataclass
class LoggedInstance:
    """An `Instance` that is only a log and an exit."""

    log: Path
    name: str = "server"
    ended: Exit | None = None

    def exit(self):
        return self.ended

    def oom_killed(self):
        return False


class Unanswered(HealthProbe):
    """A probe that sends nothing."""

    def start(self):
        pass


@contextmanager
def while_starting(diagnosis, time):
    """Gives one poll by the wait for readiness."""
    deadline = time.now + TIMEOUT

    def poll():
        probe = Unanswered(UNASKED)
        try:
            readiness.await_probe(
                probe,
                [diagnosis],
                who="the server",
                timeout=deadline - time.now,
                advice="",
                progress=lambda _: probe.done.set(),
            )
        except FaultError as error:
            return error.fault
        return None

    yield poll


@contextmanager
def while_serving(diagnosis, time):
    """Gives one poll by the watchdog, in a measurement that gets no token."""
    diagnosis.mark_ready(0)
    dog = watchdog.Watchdog(
        UNASKED, [diagnosis], stall=TIMEOUT, read_counters=Counters, save_hang=lambda: None
    )

    def poll():
        dog.poll()
        return dog.fault

    with dog.expecting(watchdog.WatchMode(timed=True, telemetry=False)):
        poll()
        yield poll


def diagnose(path, expected):
    """A healthy server pauses after each of its lines, as it would for a long load or prefill."""
    healthy = expected["verdict"] == "passed"
    time = ManualClock()
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.multiple(clock, monotonic=time.monotonic, wait=time.wait),
    ):
        server = LoggedInstance(Path(folder, "server.log"))
        diagnosis = Diagnosis(server, SIGNATURES)
        with {"start": while_starting, "serving": while_serving}[expected["phase"]](diagnosis, time) as poll:
            if not healthy and expected["exit_code"] is not None:
                server.ended = Exit(expected["exit_code"])
            text = path.read_bytes()
            for piece in text.splitlines(keepends=True) if healthy else [text]:
                with server.log.open("ab") as file:
                    file.write(piece)
                diagnosis.scanner.scan(final=True)
                time.now += PAUSE
                if fault := poll():
                    return fault
            time.now += TIMEOUT
            return None if healthy else poll()


def is_right(fault, expected):
    return (fault.verdict if fault else "passed") in (expected["verdict"], *expected.get("also_ok", ()))


def is_cited(fault, expected):
    """True also for a log that states no cause."""
    wanted = expected.get("cause_substring") or ""
    texts = [wanted] if isinstance(wanted, str) else wanted
    return any(text in fault.cause or text in fault.evidence for text in texts)


def score(folder, *, misses):
    failures = right = exact = causes = cited = healthy = red = 0
    for name, expected in json.loads((folder / "expected.json").read_text()).items():
        fault = diagnose(folder / f"{name}.log", expected)
        good = is_right(fault, expected)
        if expected["verdict"] == "passed":
            healthy += 1
            red += not good
        else:
            failures += 1
            right += good
            exact += fault.verdict == expected["verdict"]
            if expected.get("cause_substring"):
                causes += 1
                cited += is_cited(fault, expected)
            good = good and is_cited(fault, expected)
        if misses and not good:
            print(f"{name}: wanted {expected['verdict']}, citing {expected.get('cause_substring')!r}")
            print(f"  {fault.verdict}: {fault.cause}\n  {fault.evidence}")
    print(
        f"{folder}: right verdicts {right} of {failures} ({exact} without also_ok), "
        f"causes cited {cited} of {causes}, healthy logs red {red} of {healthy}"
    )
    return right >= TARGET * failures and cited >= TARGET * causes and not red


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folders", nargs="+", type=Path, metavar="FOLDER")
    parser.add_argument(
        "--misses", action="store_true", help="show what was said of each log that was missed"
    )
    options = parser.parse_args()
    met = [score(folder, misses=options.misses) for folder in options.folders]
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
