"""How to run again what ran: the command, a stand-alone script, and the cell pinned to what it used."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from servegate.catalog.cell import Cell, OverlayInput
from servegate.catalog.dump import definition, from_definition
from servegate.errors import InputError
from servegate.gates.accuracy.task_files import restore
from servegate.gates.traces.spec import Traces
from servegate.record.result import Outcome, Result
from servegate.runner.commands import LaunchConfig
from servegate.runner.recorder import Recorder
from servegate.runtimes.docker.overlay import build_args
from servegate.secrets import MASK
from servegate.text import shown

SCRIPT = "repro.sh"
BASELINE = "baseline"


def command(recorder: Recorder, outcome: Outcome) -> str:
    result = recorder.result
    if not result.definition:
        catalog = shown(Path(result.used.catalog or "."))
        return shlex.join(["servegate", "check", f"--cell-catalog={catalog}", f"--cell={result.cell}"])
    only = [f"--test={outcome.test}"] if outcome.kind != "custom" or "::" in outcome.test else []
    return shlex.join(["servegate", "repro", shown(recorder.folder), *only])


def write_script(setup: LaunchConfig, recorder: Recorder) -> None:
    """The server alone, for a machine without servegate."""
    used, script = recorder.result.used, recorder.folder / SCRIPT
    lines = ["#!/usr/bin/env bash", f"# Starts the server of {setup.cell.id} as servegate did.", "set -eu"]
    if setup.weights:
        lines.append("# On another machine, change the GPUs and the folders of these checkpoints:")
        lines += [f"#   {each.repo!r} at {each.revision}" for each in setup.weights]
    image = used.image_digest if setup.image else None
    if image and used.overlay and setup.cell.overlay:
        values = build_args(setup.cell.overlay, image)
        build = ["docker", "build", "--network=host", *(f"--build-arg={k}={v}" for k, v in values.items())]
        image = used.overlay.tag
        lines.append(f'{shlex.join([*build, "-t", image])} "$(dirname "$0")/overlay"')
    if setup.launch.sidecars:
        lines.append("trap 'kill $(jobs -p)' EXIT")
    lines.append(replace(setup, image=image, jit_cache=None, profile_dir=None).shell())
    script.write_text(recorder.masker.command("\n".join(lines)) + "\n", encoding="utf-8")
    script.chmod(0o755)


def departures(result: Result) -> Iterator[str]:
    """Where a new run cannot be as the recorded one was."""

    def walk(stored: object, known: object, path: str) -> Iterator[str]:
        if isinstance(stored, dict) and isinstance(known, dict):
            for key, value in stored.items():
                if key in known:
                    yield from walk(value, known[key], f"{path}{key}.")
                else:
                    yield f"{path}{key} is unknown to this servegate, and is left out"
        elif MASK in str(stored) and path.startswith(("command.", "args.", "env.")):
            yield f"{path[:-1]} was stored with a secret masked; give it again with --cell-set"

    return walk(result.definition, definition(from_definition(result.definition)), "")


def pinned(result: Result, folder: Path) -> Cell:
    """The cell as it ran, needing nothing from its catalog. `folder` holds a copy of its artifacts."""
    if not result.definition:
        raise InputError(f"{result.cell} never ran, as its catalog entry is broken: see `servegate check`")
    used = result.used
    cell = from_definition(result.definition).model_copy(update={"file": Path(used.catalog or "cells.yaml")})

    def found(path: str) -> str:
        return str(cell.locate(path)) if cell.locate(path).exists() else path

    changes: dict[str, object] = {
        "image": used.image_digest or cell.image,
        "model": cell.model.model_copy(update={"revision": used.revision or cell.model.revision}),
        "accuracy": {
            key: task.model_copy(update={"task": str(restore(folder, key) or found(task.task))})
            for key, task in cell.accuracy.items()
        },
        "perf": {
            key: load.model_copy(update={"traces": found(load.traces)}) if isinstance(load, Traces) else load
            for key, load in cell.perf.items()
        },
    }
    if used.runtime in ("docker", "process"):
        changes["runtime"] = used.runtime
    if used.runtime == "process" and used.argv:
        # The files that the command found then, unless this is a machine that lacks them.
        changes["command"] = tuple(
            ran if ran.endswith(f"/{Path(word)}") and Path(ran).is_file() else word
            for word, ran in zip(cell.command, used.argv, strict=False)
        )
    if cell.overlay and used.overlay:
        inputs = {
            name: OverlayInput(path=str(folder / path), sha256=used.overlay.sha256.get(name))
            for name, path in used.overlay.inputs.items()
        }
        kept = {"dockerfile": str(folder / used.overlay.dockerfile), "inputs": inputs}
        changes["overlay"] = cell.overlay.model_copy(update=kept)
    return cell.model_copy(update=changes)
