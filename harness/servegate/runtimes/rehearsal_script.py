"""The part of a rehearsal that runs where the engine does: in its image, or in its environment.

Its text is run twice. As the main program it tries the devices and folders, and then becomes the engine's
own command. As that command's `sitecustomize` it stops the engine once argparse has accepted the command
line, and loads the config and the tokenizer there, with the engine's own imports and patches.

It needs only the standard library of Python 3.8. What it finds goes to its output, one JSON object a line.
"""

from __future__ import annotations

import argparse
import errno
import importlib
import importlib.machinery
import importlib.util
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

JOB = "SERVEGATE_REHEARSAL"
MARK = "servegate rehearsal: "

_DISTRIBUTIONS = {
    "vllm": ["vllm"],
    "sglang": ["sglang"],
    "atom": ["atom"],
    "aiter": ["amd-aiter", "aiter"],
    "triton": ["triton", "triton-rocm", "pytorch-triton-rocm", "pytorch-triton"],
    "torch": ["torch"],
    "transformers": ["transformers"],
    "lmcache": ["lmcache"],
    "rocm": ["rocm-sdk-core"],
}
# With any of these set, the engine reads the checkpoint in a way that is not imitated here.
_OTHER_READINGS = (
    *("hf_overrides", "json_model_override_args", "config_format", "model_config_parser"),
    *("decrypted_config_file", "tokenizer_backend"),
)
_UNSET: tuple[object, ...] = (None, "", "auto", "huggingface", "{}", {})
_NODE_ERRNOS = (errno.EACCES, errno.EPERM, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.EIO)
_REMOTE_CODE = "transformers_modules"
"""The folder to which transformers copies a checkpoint's code."""
_NETWORK = re.compile(r"httpx|httpcore|requests|urllib|socket|huggingface_hub\.errors\.(?!Strict)")


def _report(**facts: object) -> None:
    os.write(1, f"\n{MARK}{json.dumps(facts)}\n".encode())


def _words(error: BaseException) -> str:
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text[:1000]


def _components() -> dict[str, str]:
    from importlib import metadata

    found = {}
    for name, distributions in _DISTRIBUTIONS.items():
        # A checkout on PYTHONPATH has no metadata.
        versions = [getattr(sys.modules.get(name), "__version__", None)]
        for distribution in reversed(distributions):
            with suppress(metadata.PackageNotFoundError):
                versions.insert(0, metadata.version(distribution))
        if isinstance(versions[0], str):
            found[name] = versions[0]
    with suppress(OSError, ValueError):
        found["rocm"] = Path(os.environ.get("ROCM_PATH", "/opt/rocm"), ".info/version").read_text().strip()
    return found


def _open_device(path: str) -> None:
    os.close(os.open(path, os.O_RDWR))


def _write_in(path: str) -> None:
    Path(path).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=path, buffering=0) as file:
        file.write(b"0")


def _read_from(path: str) -> None:
    for file in Path(path).iterdir():
        needed = file.name == "config.json" or file.suffix == ".safetensors"
        if needed and file.exists() and not os.access(file, os.R_OK):
            raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), str(file))


def _host_is_sound(job: dict[str, Any]) -> bool:
    attempts: dict[str, Callable[[str], object]] = {
        "devices": _open_device,
        "caches": _write_in,
        "checkpoints": _read_from,
        "files": os.stat,
    }
    for check, attempt in attempts.items():
        for path in job[check]:
            try:
                attempt(path)
            except OSError as error:
                _report(check=check, path=path, error=_words(error))
                return False
    return True


def _loader(names: list[str]) -> Callable[..., Any] | None:
    """The first of these that this release of the engine has."""
    for name in names:
        module, _, function = name.rpartition(".")
        with suppress(Exception):
            found: Callable[..., Any] = getattr(importlib.import_module(module), function)
            return found
    return None


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__ or (None if error.__suppress_context__ else error.__context__)


def _origin(error: BaseException, folder: str) -> str:
    """Where a failure to load lies. The engines wrap it in errors of their own."""
    chain = list(_chain(error))
    kinds = [f"{type(each).__module__}.{type(each).__name__}" for each in chain]
    stacks = [[frame.filename for frame in traceback.extract_tb(each.__traceback__)] for each in chain]
    files = [name for stack in stacks for name in stack]
    files += [each.filename or "" for each in chain if isinstance(each, SyntaxError)]
    if any(map(_NETWORK.match, kinds)):
        return "network"
    if any(isinstance(each, OSError) and each.errno in _NODE_ERRNOS for each in chain):
        return "node"
    if any(isinstance(each, FileNotFoundError) and ".py" not in str(each) for each in chain):
        return "missing file"
    if any(re.search(rf"{_REMOTE_CODE}|dynamic_module_utils|^{re.escape(folder)}/", f) for f in files):
        return "remote code"
    # The tokenizers library reports bad JSON as a bare Exception.
    if any(re.match(r"(JSONDecodeError|Exception): .*line \d+ column \d+", _words(each)) for each in chain):
        return "bad JSON"
    if any(re.search(r"/(transformers|huggingface_hub)/", name) for stack in stacks for name in stack[-1:]):
        return "transformers"
    return "unknown"


def _explained(error: BaseException) -> str:
    """The error that began it, with its line in the checkpoint's code, and what the engine made of it."""
    *_, first = _chain(error)
    frames = [frame for frame in traceback.extract_tb(first.__traceback__) if _REMOTE_CODE in frame.filename]
    place = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}: " if frames else ""
    return place + (_words(error) if str(first) in str(error) else f"{_words(first)}; then {_words(error)}")


def _load(job: dict[str, Any], options: dict[str, Any]) -> None:
    """`options` are the engine's parsed flags."""
    trust = bool(options.get("trust_remote_code", job["trust"]))
    mode = options.get("tokenizer_mode")
    usual = all(options.get(name) in _UNSET for name in _OTHER_READINGS)
    steps = {"config": (options.get("hf_config_path"), "AutoConfig")}
    if not options.get("skip_tokenizer_init"):
        steps["tokenizer"] = (options.get("tokenizer") or options.get("tokenizer_path"), "AutoTokenizer")
    for step, (given, auto) in steps.items():
        folder, own = given or job["model"], _loader(job["loaders"][step])
        more = {"tokenizer_mode": mode} if step == "tokenizer" and mode not in _UNSET else {}
        try:
            load = own or getattr(importlib.import_module("transformers"), auto).from_pretrained
            loaded = load(folder, trust_remote_code=trust, **(more if own else {}))
            if step == "tokenizer":
                loaded.decode(loaded.encode("Hello"))
        except (Exception, SystemExit) as error:  # noqa: BLE001 - the caller decides what it means
            traceback.print_exc()
            facts = {"own": bool(own), "trust": trust, "usual": usual and bool(own or not more)}
            _report(check=step, path=folder, error=_explained(error), origin=_origin(error, folder), **facts)
        else:
            _report(loaded=step)
    # With none of its loaders it is another engine than we know, which may have other libraries.
    if job["library"] and _loader(job["loaders"]["config"]):
        try:
            importlib.import_module(job["library"])
        except ImportError as error:
            _report(check="transport", path=job["library"], error=_words(error))
        else:
            _report(loaded="transport")


def _finish(**facts: object) -> None:
    for stream in (sys.stdout, sys.stderr):
        stream.flush()
    _report(done=True, **facts)
    os._exit(0)


def _stop_after_parsing(job: dict[str, Any]) -> None:
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(*given: Any, **named: Any) -> Any:
        parsed = parse_args(*given, **named)
        options = getattr(parsed, "__dict__", {})
        # Any other parser is a wrapper's or a library's.
        if job["parsed"] in [value for value in options.values() if isinstance(value, (str, int))]:
            _report(parsed=True)
            if job["model"]:
                _load(job, options)
            _finish(components=_components())
        return parsed

    def never_serve(event: str, details: tuple[Any, ...]) -> None:
        if event == "socket.bind" and isinstance(details[1], tuple) and details[1][1] in job["ports"]:
            _finish()

    argparse.ArgumentParser.parse_args = parse_and_stop  # type: ignore[method-assign]
    sys.addaudithook(never_serve)
    # A kernel build that is cut short must release its lock, or the real start would wait for it.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    _report(hooked=True)


def _run_hidden_sitecustomize() -> None:
    others = [entry for entry in sys.path if entry != str(Path(__file__).parent)]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", others)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _ask_for_help(argv: list[str]) -> None:
    """A program that is not written in Python reads its flags up to this one. Errors get argparse's form."""
    done = subprocess.run(argv, capture_output=True)
    if not done.returncode:
        _finish(parsed=True)
    os.write(2, done.stderr.replace(b"error: ", f"{argv[0]}: error: ".encode()))
    os._exit(done.returncode)


def _main(job: dict[str, Any]) -> None:
    _report(started=True, hooked=not job["argv"], components=_components())
    if not _host_is_sound(job):
        _finish()
    if not job["argv"]:
        if job["model"]:
            _load(job, {})
        _finish()
    folder = tempfile.mkdtemp(dir=job["scratch"])
    Path(folder, "sitecustomize.py").write_text(job["source"], encoding="utf-8")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [folder, os.environ.get("PYTHONPATH")]))
    try:
        if job["help_flag"]:
            _ask_for_help([*job["argv"], job["help_flag"]])
        os.execvp(job["argv"][0], job["argv"])
    except OSError as error:
        _report(check="command", path=job["argv"][0], error=_words(error))
        _finish()


if __name__ == "__main__":
    _main(json.loads(os.environ[JOB]))
elif __name__ == "sitecustomize" and JOB in os.environ:
    _stop_after_parsing(json.loads(os.environ[JOB]))
    _run_hidden_sitecustomize()
