"""Finds and checks a task's data, before any server starts."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from servegate.config.site import Site
from servegate.gates.accuracy import arithmetic, gsm8k
from servegate.gates.accuracy.rows import content_hash, read_rows
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.store import write_atomically
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error


class DataUnavailable(FaultError):
    """Nothing is wrong with the task, but its data cannot be had here."""

    @classmethod
    def of(cls, task: str, reason: str, advice: str, *, outage: bool = False) -> "DataUnavailable":
        cause = f"the data of {task} cannot be had: {reason}"
        return cls(Fault(verdict=Verdict.NODE if outage else Verdict.CONFIG, cause=cause, advice=advice))


@dataclass(frozen=True)
class Data:
    origin: str
    """Where it comes from, for people."""
    folder: Path | None = None
    """Holds gsm8k's test.jsonl and train.jsonl, checked."""


def prepare_data(
    spec: AccuracyTask, *, data_dir: Path | None, site: Site, progress: Callable[[str], None]
) -> Data:
    if spec.task == arithmetic.NAME:
        return Data("generated")
    # lm-eval's gsm8k_cot and its kin ask the same questions.
    if data_dir is not None and spec.task.startswith(gsm8k.NAME):
        return _given(data_dir.expanduser().absolute(), progress)
    if spec.task in gsm8k.TASKS:
        return _official(site.cache.absolute() / "data" / gsm8k.NAME, progress)
    return Data("as the lm-eval task names it")


def _given(data_dir: Path, progress: Callable[[str], None]) -> Data:
    folder = data_dir / gsm8k.NAME
    for split, official in gsm8k.HASHES.items():
        path = folder / f"{split}.jsonl"
        if not path.is_file():
            advice = "Give the folder that holds gsm8k/test.jsonl and gsm8k/train.jsonl."
            if data_dir.name == gsm8k.NAME:
                advice = f"Give the folder above: --cell-data={data_dir.parent}"
            raise fault_error(Verdict.CONFIG, f"--cell-data: there is no {path}", advice=advice)
        if content_hash(read_rows(path)) != official:
            progress(f"{path} is not the official gsm8k; published scores do not apply")
    return Data(str(folder), folder)


def _official(folder: Path, progress: Callable[[str], None]) -> Data:
    for split, official in gsm8k.HASHES.items():
        path = folder / f"{split}.jsonl"
        if not _holds(path, official):
            progress(f"downloading gsm8k's {split} split")
            _fetch(split, path)
    return Data(str(folder), folder)


def _holds(path: Path, official: str) -> bool:
    try:
        return content_hash(read_rows(path)) == official
    except FaultError:
        return False


def _fetch(split: str, path: Path) -> None:
    advice = (
        "Save test.jsonl and train.jsonl of github.com/openai/grade-school-math in DIR/gsm8k/, "
        "and pass --cell-data=DIR."
    )
    try:
        rows = gsm8k.download(split)
    except gsm8k.HubError as error:
        raise DataUnavailable.of(gsm8k.NAME, str(error), advice, outage=error.outage) from None
    if content_hash(rows) != gsm8k.HASHES[split]:
        raise DataUnavailable.of(gsm8k.NAME, f"the hub's {split} split is not the official one", advice)
    try:
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
    except OSError as error:
        raise fault_error(
            Verdict.NODE,
            f"{path} cannot be written: {error.strerror}",
            advice="Make room there, or set `cache` in servegate.toml.",
        ) from None
