"""Finds, fetches and checks a task's questions, before any server starts."""

import codecs
import hashlib
import io
import itertools
import json
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from servegate.assets.outage import is_outage_status
from servegate.config.options import Options
from servegate.gates.accuracy.spec import AccuracyTask
from servegate.record.store import write_atomically
from servegate.record.verdict import Fault, FaultError, Verdict, fault_error

GSM8K, GSM8K_INFERENCEX = "gsm8k", "gsm8k_inferencex"
GSM8K_TASKS = (GSM8K, GSM8K_INFERENCEX)
"""Those whose data servegate fetches and checks itself."""
GSM8K_REPO = "openai/gsm8k"
GSM8K_REVISION = "740312add88f781978c0658806c59bc2815b9866"
GSM8K_HASHES = {
    "test": "524c11ab4ee19ae27e71a10fff523a583dbba0a714e6be0ff2518668c0071daa",
    "train": "fced0849c018610984e1493088b43d38ac54c27c1cf387658e947cc40c54248b",
}
"""`content_hash` of the files in openai/grade-school-math."""

_SILENCE = 10
_PAUSES = (0.5, 1, 2)
_LONGEST_PAUSE = 60
_SAVE_BY_HAND = (
    "Save test.jsonl and train.jsonl of github.com/openai/grade-school-math in DIR/gsm8k/, "
    "and pass --cell-data=DIR."
)

ARITHMETIC = "servegate_arithmetic"
"""Our own task, which needs no download."""
_LARGEST_TERM, _SUMS, _SEED = 11, 100, 1

Question = dict[str, str]
FIELDS = ("question", "answer")


class DataUnavailable(FaultError):
    """Nothing is wrong with the task, but its data cannot be had here."""

    @classmethod
    def of(cls, task: str, reason: str, advice: str, *, outage: bool = False) -> "DataUnavailable":
        cause = f"the data of {task} is unavailable: {reason}"
        return cls(Fault(verdict=Verdict.NODE if outage else Verdict.CONFIG, cause=cause, advice=advice))


def prepare_data(spec: AccuracyTask, options: Options, progress: Callable[[str], None]) -> Path | None:
    """The folder of gsm8k's test.jsonl and train.jsonl, checked. None for a task that needs none."""
    # lm-eval's gsm8k_cot and its kin ask the same questions.
    if options.data is not None and spec.task.startswith(GSM8K):
        return _given(options.data.expanduser().absolute(), progress)
    if spec.task in GSM8K_TASKS:
        return _official(options.site.cache.absolute() / "data" / GSM8K, progress)
    return None


def _given(data_dir: Path, progress: Callable[[str], None]) -> Path:
    folder = data_dir / GSM8K
    for split, official in GSM8K_HASHES.items():
        path = folder / f"{split}.jsonl"
        if not path.is_file():
            advice = "Give the folder that holds gsm8k/test.jsonl and gsm8k/train.jsonl."
            if data_dir.name == GSM8K:
                advice = f"Give the folder above: --cell-data={data_dir.parent}"
            raise fault_error(Verdict.CONFIG, f"--cell-data: there is no {path}", advice=advice)
        if content_hash(read_rows(path)) != official:
            progress(f"{path} is not the official gsm8k; published scores do not apply")
    return folder


def _official(folder: Path, progress: Callable[[str], None]) -> Path:
    for split, official in GSM8K_HASHES.items():
        path = folder / f"{split}.jsonl"
        with suppress(FaultError):
            if content_hash(read_rows(path)) == official:
                continue
        progress(f"downloading gsm8k's {split} split")
        if content_hash(rows := download_gsm8k(split)) != official:
            raise DataUnavailable.of(GSM8K, f"the hub's {split} split is not the official one", _SAVE_BY_HAND)
        try:
            write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows))
        except OSError as error:
            cause = f"{path} cannot be written: {error.strerror}"
            advice = "Make room there, or set `cache` in servegate.toml."
            raise fault_error(Verdict.NODE, cause, advice=advice) from None
    return folder


def download_gsm8k(split: str) -> list[Question]:
    import pyarrow.parquet

    file = io.BytesIO(_download(f"main/{split}-00000-of-00001.parquet"))
    try:
        rows: list[Question] = pyarrow.parquet.read_table(file, columns=list(FIELDS)).to_pylist()
    except (pyarrow.ArrowException, OSError):
        raise DataUnavailable.of(GSM8K, f"the hub's {split} file is damaged", _SAVE_BY_HAND) from None
    return rows


def _download(file: str) -> bytes:
    """Tries again after each of `_PAUSES`, while the hub is down."""
    # hf_hub_download lets HF_HUB_ETAG_TIMEOUT, which sites set high for weights, override its own limit.
    import requests
    from huggingface_hub import constants, get_token

    if constants.HF_HUB_OFFLINE:
        raise DataUnavailable.of(GSM8K, "HF_HUB_OFFLINE is set", _SAVE_BY_HAND, outage=True)
    url = f"{constants.ENDPOINT}/datasets/{GSM8K_REPO}/resolve/{GSM8K_REVISION}/{file}"
    headers = {"Authorization": f"Bearer {token}"} if (token := get_token()) else {}
    pauses = iter(_PAUSES)
    while True:
        try:
            response = requests.get(url, headers=headers, timeout=_SILENCE)
        except requests.RequestException as error:
            reason, outage, retry_after = f"the hub cannot be reached ({type(error).__name__})", True, ""
        else:
            if (status := response.status_code) == 200:
                return response.content
            reason, outage = f"the hub answered HTTP {status}", is_outage_status(status)
            retry_after = response.headers.get("Retry-After", "")
        if not outage or (pause := next(pauses, None)) is None:
            raise DataUnavailable.of(GSM8K, reason, _SAVE_BY_HAND, outage=outage)
        time.sleep(max(pause, min(float(retry_after) if retry_after.isdecimal() else 0, _LONGEST_PAUSE)))


def arithmetic_splits() -> dict[str, list[Question]]:
    """Every sum of two small numbers, shuffled. No example is also a question."""
    pairs = list(itertools.product(range(1, _LARGEST_TERM + 1), repeat=2))
    # random.shuffle may change between Python releases, and baselines would not survive that.
    pairs.sort(key=lambda pair: hashlib.sha256(f"{_SEED} {pair}".encode()).digest())
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    return {"test": rows[:_SUMS], "train": rows[_SUMS:]}


def content_hash(rows: Iterable[Mapping[str, object]]) -> str:
    """Of what the rows say, rather than of how they were saved."""
    digest = hashlib.sha256()
    for row in rows:
        digest.update(json.dumps(row, sort_keys=True, default=_name).encode() + b"\n")
    return digest.hexdigest()


def _name(value: object) -> str:
    """A function's repr holds its address, which differs from run to run."""
    return getattr(value, "__name__", type(value).__name__) if callable(value) else str(value)


def read_rows(path: Path) -> list[Question]:
    try:
        content = path.read_bytes()
    except OSError as error:
        raise _bad_file(f"{path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        content = content.decode("utf-16", "replace").encode()
    lines = content.removeprefix(codecs.BOM_UTF8).splitlines()
    rows = [_row(line, f"{path}:{number}") for number, line in enumerate(lines, 1) if line.strip()]
    if not rows:
        raise _bad_file(f"{path}: holds no questions")
    return rows


def _row(line: bytes, where: str) -> Question:
    try:
        row = json.loads(line.decode())
    except UnicodeDecodeError:
        raise _bad_file(f"{where}: not UTF-8") from None
    except (ValueError, RecursionError):
        raise _bad_file(f"{where}: not valid JSON") from None
    for name in FIELDS:
        if not isinstance(row, dict) or not isinstance(row.get(name), str) or not row[name].strip():
            raise _bad_file(f"{where}: {name}: missing, empty or not text")
    return {name: row[name] for name in FIELDS}


def _bad_file(cause: str) -> FaultError:
    advice = 'Each line must be an object like {"question": "...", "answer": "..."}.'
    return fault_error(Verdict.CONFIG, cause, advice=advice)
