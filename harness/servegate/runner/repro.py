"""How to run again what ran: the command, a stand-alone script, and the cell pinned to what it used."""

import shlex
from argparse import ArgumentParser
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from servegate.assets.weights import Weights
from servegate.backends.disaggregation import Disaggregation
from servegate.catalog.cell import Cell, OverlayInput, runtime_names
from servegate.catalog.dump import definition, from_definition
from servegate.catalog.load import load_catalog
from servegate.catalog.mounts import Mount
from servegate.context import Context
from servegate.errors import InputError
from servegate.record.masking import dotted
from servegate.record.result import OWN, Outcome, Result
from servegate.registry import backend_for
from servegate.runner.layout import Placed
from servegate.runner.recorder import Recorder
from servegate.secrets import MASK
from servegate.text import escaped, shown

SCRIPT = "repro.sh"

_LAUNCH_KEYS = ("command", "args", "env", "roles", "packages", "overlay")
_REFUSE_MASKED = f"echo 'A secret below is masked as {MASK}. Put it back, and remove this line.' >&2; exit 1"


def command(recorder: Recorder, outcome: Outcome) -> str:
    result = recorder.result
    if not result.definition:
        catalog = shown(Path(result.used.catalog or "."))
        return shlex.join(["servegate", "check", f"--cell-catalog={catalog}", f"--cell={result.cell}"])
    only = [f"--test={outcome.test}"] if outcome.kind != OWN or "::" in outcome.test else []
    return shlex.join(["servegate", "repro", shown(recorder.folder), *only])


def write_script(
    cell: Cell, placed: Sequence[Placed], weights: Sequence[Weights], setup: Sequence[str], context: Context
) -> None:
    """The server alone, for a machine without servegate."""
    lines = ["#!/usr/bin/env bash", f"# Starts the server of {cell.id} as servegate did.", "set -eu"]
    if weights:
        lines.append("# On another machine, change the GPUs and the folders of these checkpoints:")
        lines += [f"#   {each.repo!r} at {each.revision}" for each in weights]
    if placed[-1].node:
        lines.append("# Run it in a Slurm allocation. In another one, change the nodes and their addresses.")
    lines.append("# Once it is up, this runs the recorded tests on it, your own too. FOLDER holds this file.")
    lines.append(f"#   servegate repro FOLDER --cell-url={placed[-1].address.url}")
    commands = list(setup)
    if placed[-1].node:
        commands.append("export here")
    if placed[1:] or placed[0].launch.sidecars:
        commands.append("trap 'kill $(jobs -p)' EXIT")
    commands.append(shell(cell, placed))
    if any(context.masker.command(each) != each for each in commands):
        lines.append(_REFUSE_MASKED)
    script = context.folder / SCRIPT
    script.write_text(context.masker.command("\n".join([*lines, *commands])) + "\n", encoding="utf-8")
    script.chmod(0o755)


def shell(cell: Cell, placed: Sequence[Placed]) -> str:
    """Every process's launch, in their order, for bash."""
    backend = backend_for(cell)
    if not isinstance(backend, Disaggregation):
        return placed[0].shell

    def background(each: Placed) -> str:
        srun = ["srun", "--nodes=1", "--ntasks=1", "--overlap", f"--nodelist={each.node}", "bash", "-c"]
        return f"# {each.member.name}\n{shlex.join([*srun, each.shell]) if each.node else each.shell} &"

    *workers, router = placed
    checks = " && ".join(f"curl -sf -o /dev/null {each.address.url}/health" for each in workers)
    started = len(workers) + backend.router_first(cell)
    wait = f'until {checks}; do\n  sleep 1\n  [ "$(jobs -rp | wc -l)" = {started} ] || exit 1\ndone'
    lines = [*map(background, workers), wait]
    lines.insert(0 if backend.router_first(cell) else len(lines), background(router))
    return "\n".join([*lines, "wait -n"])


def departures(result: Result) -> Iterator[str]:
    """Where a new run cannot be as the recorded one was."""

    def walk(stored: object, known: object, path: str) -> Iterator[str]:
        if isinstance(stored, dict) and isinstance(known, dict):
            for key, value in stored.items():
                if key in known:
                    yield from walk(value, known[key], f"{path}{key}.")
                else:
                    yield f"{path}{key} is unknown to this servegate, and is left out"

    yield from walk(result.definition, definition(from_definition(result.definition)), "")
    # A result of an earlier release does not say which it has masked.
    for key in _masked_keys(result.definition) if "masked" not in result.used.model_fields_set else ():
        yield f"{key} holds {MASK}; if that stands for a secret, give the value again with --cell-set"


def require_secrets(result: Result, catalog: Path, flags: Sequence[str]) -> None:
    """Refuse to start the cell of this `catalog` with a mask in the place of a secret that `flags` lack."""
    parser = ArgumentParser(add_help=False, allow_abbrev=False)
    parser.add_argument("--cell-set", action="append", default=[])
    parser.add_argument("--cell-url")
    given = parser.parse_known_args(flags)[0]
    if given.cell_url or not result.used.masked:
        return
    entry = load_catalog([catalog], sets=given.cell_set, bundled=False).entries.get(result.cell)
    if entry is None or entry.cell is None:
        return  # The run says what is wrong with it.
    lacking = set(result.used.masked).difference(entry.overridden)
    if keys := [key for key in _masked_keys(definition(entry.cell)) if key in lacking]:
        options = shlex.join(f"--cell-set={key}=VALUE" for key in keys)
        raise InputError(
            escaped(
                f"{result.cell} cannot start: secrets are not stored, so its result has {MASK} in "
                f"{', '.join(keys)}. Give the whole value again, with {options}"
            )
        )


def _masked_keys(cell: Mapping[str, object]) -> list[str]:
    """Those of its launch that hold what looks like a mask, which the cell's author may have written."""
    launch = {key: cell.get(key) for key in _LAUNCH_KEYS}
    return [key for key, value in dotted(launch) if MASK in str(value)]


def pinned(result: Result, folder: Path) -> Cell:
    """The cell as it ran, but for its gates' files. `folder` holds a copy of its artifacts."""
    if not result.definition:
        raise InputError(f"{result.cell} never ran, as its catalog entry is broken: see `servegate check`")
    used = result.used
    cell = from_definition(result.definition).model_copy(update={"file": Path(used.catalog or "cells.yaml")})

    changes: dict[str, object] = {
        "image": used.image_digest or cell.image,
        "model": cell.model.model_copy(update={"revision": used.revision or cell.model.revision}),
    }
    if cell.roles and cell.roles.router.image and used.processes and (own := used.processes[-1].image_digest):
        router = cell.roles.router.model_copy(update={"image": own})
        changes["roles"] = cell.roles.model_copy(update={"router": router})
    if used.runtime in runtime_names():
        changes["runtime"] = used.runtime
    if used.argv and not used.image_digest:
        # The files that the command found then, unless this is a machine that lacks them.
        changes["command"] = tuple(
            ran if ran.endswith(f"/{Path(word)}") and Path(ran).is_file() else word
            for word, ran in zip(cell.command, used.argv, strict=False)
        )
    if used.mounts:
        mounts = [Mount(folder / (m.kept or m.source), Path(m.target), m.writable) for m in used.mounts]
        changes["mounts"] = tuple(mount.written for mount in mounts)

        def mounted(word: str) -> bool:
            return any(Path(word).is_relative_to(mount.target) for mount in mounts)

        found = {word: ran for word, ran in zip(cell.command, used.argv, strict=False) if mounted(ran)}
        changes["command"] = tuple(word if "{" in word else found.get(word, word) for word in cell.command)
    if cell.overlay and used.overlay:
        inputs = {
            name: OverlayInput(path=str(folder / path), sha256=used.overlay.sha256.get(name))
            for name, path in used.overlay.inputs.items()
        }
        kept = {"dockerfile": str(folder / used.overlay.dockerfile), "inputs": inputs}
        changes["overlay"] = cell.overlay.model_copy(update=kept)
    return cell.model_copy(update=changes)
