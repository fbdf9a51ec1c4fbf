"""The probes on real engines with SmolLM2, on CPU. Exits 1 if a verdict or a trigger is not the right one.

`sound` runs every probe on a healthy server. `planted` puts a fault for each trigger between the client and
that server. `logprobs` holds a rerun, float32 and noisy weights against a baseline in bfloat16.
"""

import argparse
import io
import json
import sys
import tempfile
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests" / "harness"))

from support.planted import PLANTED, run_behind
from support.real_engines import real_project, shipped, with_noise

PARTS = ("sound", "planted", "logprobs")
PARSER = {
    "vllm": ["args.--tool-call-parser=hermes", "args.--enable-auto-tool-choice=true"],
    "sglang": ["args.--tool-call-parser=hermes"],
}
SMALL = {"cache": {"length": 256}, "after_load": {"seconds": 30}}
"""For the planted faults, as CPUs are slow."""
NOISE = 0.02


def sets(*changes):
    return [f"--cell-set={change}" for change in ("rehearse=false", "quick_check=false", *changes)]


def quietly(work, *arguments, **options):
    with redirect_stdout(io.StringIO()):
        return work(*arguments, **options)


def show(label, case, right):
    facts = case.properties
    told = [case["verdict"], case["gate"], facts.get("trigger"), f"{float(case['seconds']):.0f} s"]
    said = case["cause"] if case["probe"] == "logprobs" else facts.get("ladder")
    print(f"{'  ' if right else '✕ '}{label:<36}{', '.join(filter(None, told))}: {said}", flush=True)
    return right


@contextmanager
def serving(project, engine):
    served = quietly(
        project.servegate,
        "serve",
        f"smollm2-{engine}",
        shipped(engine)[1],
        *sets(*PARSER[engine]),
        timeout=900,
    )
    try:
        yield served.output.split()[-1]
    finally:
        quietly(project.servegate, "clean", "--kept")


def sound(project, engine, url, probes):
    flags = ("-m", "probes", f"--cell-url={url}", *sets(f"probes={probes}", *PARSER[engine]))
    for case in quietly(project.servegate, "run", f"--cell=smollm2-{engine}", *flags, timeout=3000).cases:
        yield show(case["probe"], case, case["verdict"] == "passed")


def planted(project, engine, url):
    for fault in PLANTED:
        selection = (f"--cell=smollm2-{engine}", *sets())
        case = quietly(run_behind, project, url, fault, *selection, settings=SMALL.get(fault.probe))
        right = (case["verdict"], case.properties.get("trigger")) == ("regressed", fault.trigger)
        yield show(f"{fault.probe}: {fault.trigger}", case, right)


def logprobs(project, engine):
    def run(label, verdict, gate, *changes):
        changes = ("probes.logprobs={}", "args.--dtype=bfloat16", *changes)
        flags = ("-m", "probes", "--cell-baselines=baselines", *shipped(engine), *sets(*changes))
        (case,) = quietly(project.servegate, "run", *flags, timeout=1500).cases
        return show(label, case, (case["verdict"], case["gate"]) == (verdict, gate))

    (project.root / "baselines").mkdir()
    yield run("bfloat16", "passed", "threshold")
    quietly(project.servegate, "baseline", "add", "results", "--to", "baselines")
    checkpoint = next(word for word in project.result(engine)["used"]["argv"] if "snapshots" in word)
    noisy = with_noise(checkpoint, project.root / "noisy", NOISE)
    yield run("rerun", "passed", "baseline")
    yield run("float32", "passed", "baseline", "args.--dtype=float32")
    yield run(f"{NOISE:.0%} noise", "regressed", "baseline", f"model.repo={noisy}", "model.revision=null")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("engine", choices=PARSER)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument(
        "--probes", type=json.loads, default="null", help="for `sound`, as JSON; default: all"
    )
    args, right = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        project = real_project(folder)
        if {"sound", "planted"} & set(args.parts):
            with serving(project, args.engine) as url:
                if "sound" in args.parts:
                    right += sound(project, args.engine, url, json.dumps(args.probes or "all"))
                if "planted" in args.parts:
                    right += planted(project, args.engine, url)
        if "logprobs" in args.parts:
            right += logprobs(project, args.engine)
    return int(not all(right))


if __name__ == "__main__":
    sys.exit(main())
