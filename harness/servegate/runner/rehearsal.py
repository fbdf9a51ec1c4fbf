"""Tries a cell where it will run, with no weights loaded, and tells a refusal from what it cannot decide."""

import json
import re
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path

from pydantic import BaseModel, ValidationError

from servegate.backends.disaggregation import Disaggregation
from servegate.backends.flags import Flags
from servegate.backends.launch import ProcessSpec
from servegate.catalog.roles import ROUTER
from servegate.diagnosis import log
from servegate.diagnosis.signatures import Signatures
from servegate.node.jit_cache import cache_env
from servegate.record.verdict import Fault, Verdict
from servegate.registry import backend_for
from servegate.runtimes import rehearsal_script as script
from servegate.runtimes.base import ROOT_SQUASH, Exit, Instance, LaunchConfig, Runtime, device_paths

NAME = "rehearsal"

_LIMIT = 300
"""Seconds. AITER may compile a module as it is imported."""
_HOOK_LIMIT = 20
_GRACE = 5
_POLL = 0.05
_RUN_SCRIPT = f"import json, os; exec(json.loads(os.environ['{script.JOB}'])['source'])"
_NO_GPUS = dict.fromkeys(("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"), "-1")
_GPU = re.compile(r"cuda|\bhip|gpu|device|rocm|driver|triton", re.IGNORECASE)
_LOAD_ADVICE = (
    "Check the model's revision, --trust-remote-code, and the image's transformers. A run keeps the "
    "traceback in {}, and `rehearse: false` skips this check."
)
_LIBRARY_ADVICE = (
    "Use an image that has the transport, or another `transport`. "
    "The host's RDMA libraries come from container.mounts in servegate.toml."
)


class _Line(BaseModel):
    """One line of the script's output."""

    started: bool = False
    hooked: bool = False
    parsed: bool = False
    loaded: str = ""
    done: bool = False
    components: dict[str, str] | None = None
    check: str = ""
    """The one that failed."""
    path: str = ""
    error: str = ""
    origin: str = ""
    own: bool = False
    """The engine's own loader was used, and not that of transformers."""
    trust: bool = False
    usual: bool = False
    """No flag makes the engine read the checkpoint otherwise."""


@dataclass
class Rehearsal:
    """What was found."""

    components: dict[str, str] = field(default_factory=dict)
    passed: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What could not be decided."""
    fault: Fault | None = None
    needs_gpus: bool = False
    """It ran without the cell's GPUs, and might decide more with them."""

    def add(self, other: "Rehearsal") -> None:
        """That of another role, or of another node."""
        self.components = other.components | self.components
        self.passed += [each for each in other.passed if each not in self.passed]
        self.notes += [each for each in other.notes if each not in self.notes]
        self.fault = self.fault or other.fault
        self.needs_gpus |= other.needs_gpus


def rehearse(
    runtime: Runtime,
    config: LaunchConfig,
    start: Callable[[ProcessSpec], Instance],
    signatures: Signatures,
    progress: Callable[[str], None],
    *,
    engine: bool = True,
    name: str = NAME,
) -> Rehearsal:
    """Without `engine`, only the devices and the folders are tried."""
    limit = min(_LIMIT, config.cell.timeouts.start)
    with tempfile.TemporaryDirectory(prefix="servegate-") as scratch:
        job = _job(runtime, config, None if runtime.isolated else scratch, engine)
        env = {
            **runtime.launch(config).env,
            **(_NO_GPUS if _off_gpus(config) else {}),
            script.JOB: json.dumps(job),
        }
        instance = start(ProcessSpec(name, (runtime.python(config), "-c", _RUN_SCRIPT), env))
        try:
            ended = _await_end(instance, limit, progress)
        finally:
            instance.stop(_GRACE)
    return _Judge(runtime, config, instance.log, signatures).judge(ended, job)


def maskable(secrets: Sequence[str]) -> list[str]:
    """Its findings are read from its log. A word of the script's own is no secret, and must stay."""
    source = Path(script.__file__).read_text(encoding="utf-8")
    return [secret for secret in secrets if secret not in source]


def _off_gpus(config: LaunchConfig) -> bool:
    return bool(config.cell.gpus.count and not config.gpus)


def _job(runtime: Runtime, config: LaunchConfig, scratch: str | None, engine: bool) -> dict[str, object]:
    backend, launch = backend_for(config.cell), runtime.launch(config)
    loaders, router = backend.loaders if engine else None, engine and config.cell.role == ROUTER
    pairing = backend.disaggregation
    model = config.placement.path(config.cell.model.repo) if loaders else None
    devices = [
        inside if runtime.isolated else str(node) for node, inside in device_paths(config.gpus).items()
    ]
    variables = config.env(launch.processes[-1])
    if config.cell.backend != "vllm":
        variables.pop("VLLM_CACHE_ROOT", None)
    caches = [variables[name] for name in cache_env("") if variables.get(name)]
    return {
        "source": Path(script.__file__).read_text(encoding="utf-8"),
        "scratch": scratch,
        "devices": sorted(set(devices)),
        "caches": [*caches, *([str(config.profile_dir)] if config.profile_dir else [])],
        "checkpoints": [str(each.path) for each in config.weights],
        "files": list(runtime.host_files()),
        "argv": launch.argv if (loaders or router) and backend.stops_at_parser(config.cell) else None,
        # A value by which the program's own parser is told from any other.
        "parsed": config.ports[0] if router else model,
        "library": pairing.library(config.cell) if loaders and config.cell.role and pairing else None,
        "help_flag": backend.help_flag if isinstance(backend, Disaggregation) else None,
        "ports": list(config.ports),
        "model": model,
        "loaders": asdict(loaders) if loaders else None,
        "trust": bool(Flags(config.cell.args).switch("--trust-remote-code")),
    }


def _await_end(instance: Instance, limit: float, progress: Callable[[str], None]) -> Exit | None:
    """None where it had not exited, which a finished rehearsal need not have."""
    deadline = hook_deadline = time.monotonic() + limit
    while not (ended := instance.exit()):
        lines, now = _lines(instance.log), time.monotonic()
        if any(line.started for line in lines):
            hook_deadline = min(hook_deadline, now + _HOOK_LIMIT)
        if any(line.done for line in lines) or now > deadline:
            break
        # Nothing would stop such a command from serving.
        if now > hook_deadline and not any(line.hooked for line in lines):
            break
        progress("config and tokenizer" if any(line.parsed for line in lines) else "")
        time.sleep(_POLL)
    return ended


def _lines(path: Path) -> list[_Line]:
    found = []
    for text in re.findall(rf"{script.MARK}(.*)\n", log.ends(path)):
        with suppress(ValidationError):
            found.append(_Line.model_validate_json(text))
    return found


def _fails_anywhere(line: _Line) -> bool:
    """With the GPUs or without, going by the error's words."""
    return not _GPU.search(line.error.replace(line.path, ""))


class _Judge:
    """Red only for what would surely stop the real start too."""

    def __init__(self, runtime: Runtime, config: LaunchConfig, path: Path, signatures: Signatures) -> None:
        self._runtime = runtime
        self._argv = runtime.launch(config).argv
        self._config = config
        self._role = f"{config.cell.role}: " if config.cell.role else ""
        self._log = path
        self._signatures = signatures
        self._lines = _lines(path)
        self._rehearsal = Rehearsal()

    def judge(self, ended: Exit | None, job: Mapping[str, object]) -> Rehearsal:
        rehearsal, lines = self._rehearsal, self._lines
        if not any(line.started for line in lines):
            self._undecided(
                f"anything, as {self._runtime.python(self._config)} did not run its script", self._last_line()
            )
            return rehearsal
        rehearsal.components = [line.components for line in lines if line.components is not None][-1]
        failed = {line.check: line for line in lines if line.check}
        for check in ("devices", "caches", "checkpoints", "files"):
            if check in failed:
                self._host_failure(failed[check])
                return rehearsal
            if job[check]:
                rehearsal.passed.append(check)
        if job["argv"]:
            if not any(line.parsed for line in lines):
                self._unparsed(ended, failed.get("command"))
                return rehearsal
            rehearsal.passed.append("flags")
        if job["model"] and not any(line.done for line in lines):
            self._undecided("the config and the tokenizer, as it ended early", self._last_line())
        elif job["model"]:
            rehearsal.passed += [line.loaded for line in lines if line.loaded]
            self._load_failures(list(filter(None, map(failed.get, ("config", "tokenizer")))))
            if unloaded := failed.get("transport"):
                cause, anywhere = f"{unloaded.path} cannot be imported", not _GPU.search(unloaded.error)
                self._refuse(Verdict.CONFIG, cause, unloaded.error, _LIBRARY_ADVICE, anywhere=anywhere)
        return rehearsal

    def _host_failure(self, line: _Line) -> None:
        if line.check == "devices":
            advice = "Check the device's owner and mode, and that the image's user is in its group."
            self._refuse(Verdict.NODE, f"the server could not open {line.path}", line.error, advice)
        elif line.check == "files":
            cause, advice = self._runtime.host_files()[line.path]
            self._refuse(Verdict.CONFIG, cause, line.error, advice)
        elif line.check == "caches" and self._config.cell.command:
            self._undecided(f"whether the server needs to write to {line.path}", line.error)
        elif variables := [name for name, value in self._config.cell.env.items() if value == line.path]:
            cause = f"env.{variables[0]}: the server could not write to {line.path}"
            self._refuse(Verdict.CONFIG, cause, line.error, "Name a folder that it can write to.")
        else:
            action = "write to" if line.check == "caches" else "read"
            advice = "Check that the folder's owner and mode suit the server's user."
            advice += f" {ROOT_SQUASH}" if self._runtime.isolated else ""
            self._refuse(Verdict.NODE, f"the server could not {action} {line.path}", line.error, advice)

    def _unparsed(self, ended: Exit | None, unrun: _Line | None) -> None:
        argv, code = self._argv, ended.code if ended else None
        recent = log.last_lines(self._log, 40)
        # argparse's own way to refuse. vLLM prints hints after it.
        refusals = [line for line in recent if re.match(r"\S.{0,200}?: error: ", line)] if code == 2 else []
        package = argv[2].partition(".")[0] if argv[1:2] == ("-m",) else None
        lacking = rf"^\S+: .*No module named '?{package}\b[\w.]*'?\)?$"
        advice = "Check that the image, or the cell's packages, fit its backend."
        if self._config.cell.role == ROUTER:
            advice = (
                "Install the router beside the engine, or name an image that has it in roles.router.image."
            )
        if unrun:
            self._refuse(Verdict.CONFIG, f"cannot run {argv[0]!r}", unrun.error, advice, "bad_command")
        elif code == 1 and package and re.search(lacking, self._last_line()):
            cause = f"{argv[2]} is not installed"
            self._refuse(Verdict.CONFIG, cause, self._last_line(), advice, "missing_module")
        elif refusals:
            self._bad_flag(refusals[-1])
        elif code in (1, 127) and self._config.cell.role == ROUTER:
            self._refuse(Verdict.CONFIG, "its program does not start", self._last_line(), advice)
        else:
            how = "was not seen to parse them" if code is None else f"exited with code {code} before that"
            self._undecided(f"the flags, as the engine {how}", self._last_line(), anywhere=False)

    def _bad_flag(self, line: str) -> None:
        known = (entry for entry in self._signatures if entry.verdict == "config" and entry.found_in(line))
        signature = next(known, None)
        cause = signature.cause if signature else "the engine refused its command line"
        advice = signature.advice if signature else "Correct the cell's args."
        given = Flags(self._config.cell.args)
        named = re.findall(r"(?<![\w-])--[\w-]+", line.partition(": error: ")[2])
        sent = [flag for flag in named if flag in self._argv]
        if sent and not any(flag in given for flag in sent):
            advice = (
                f"{sent[0]} is not in the cell's args: servegate adds it for this backend, offload tier or "
                "option. Use an image that has it, or `backend: custom` with a command of your own."
            )
        name = signature.name if signature else "bad_flag"
        self._refuse(Verdict.CONFIG, cause, line, advice, name, anywhere="invalid choice" not in line)

    def _load_failures(self, lines: Sequence[_Line]) -> None:
        """One error that leaves both the config and the tokenizer open gets one note."""
        undecided: dict[str, list[_Line]] = {}
        for line in lines:
            if not self._refuse_load(line):
                undecided.setdefault(line.error, []).append(line)
        for error, alike in undecided.items():
            what = " or ".join(f"the {line.check}" for line in alike)
            anywhere = all(map(_fails_anywhere, alike))
            self._undecided(f"{what}, which the engine may load in another way", error, anywhere=anywhere)

    def _refuse_load(self, line: _Line) -> bool:
        """False where the engine might load it all the same."""
        cause = f"the {line.check} of {self._config.cell.model.repo} does not load"
        whole = all(each.whole for each in self._config.weights)
        # vLLM and SGLang tell Mistral's format by the names of its weights.
        usual = line.usual and (whole or not Path(line.path, "params.json").exists())
        # Engines bring config classes of their own, but they all leave a custom tokenizer to its code.
        sure = {
            "bad JSON": True,
            "remote code": line.own or (line.check == "tokenizer" and line.trust),
            "missing file": whole and line.own and line.check == "config",
            "transformers": line.own and line.check == "config",
        }
        if line.origin == "node":
            advice = "Check the checkpoint's permissions, and that the server's home folder can be written."
            self._refuse(Verdict.NODE, cause, line.error, advice)
        elif usual and sure.get(line.origin):
            advice = _LOAD_ADVICE.format(self._log.name)
            self._refuse(Verdict.CONFIG, cause, line.error, advice, anywhere=_fails_anywhere(line))
        else:
            return False
        return True

    def _refuse(
        self,
        verdict: Verdict,
        cause: str,
        evidence: str,
        advice: str,
        signature: str | None = None,
        *,
        anywhere: bool = True,
    ) -> None:
        """`anywhere`: it would be the same with the GPUs. Choices may follow from the platform found."""
        if _off_gpus(self._config) and not anywhere:
            self._undecided(f"whether {cause}", evidence, anywhere=False)
        elif not self._rehearsal.fault:
            self._rehearsal.fault = Fault(
                verdict=verdict,
                role=self._config.cell.role,
                cause=f"{self._role}{cause} (found in the rehearsal, before any weights were loaded)",
                evidence=log.clip(evidence),
                advice=advice,
                signature=signature,
                deterministic=verdict is Verdict.CONFIG,
            )

    def _undecided(self, what: str, evidence: str, *, anywhere: bool = True) -> None:
        lacking = _off_gpus(self._config) and not anywhere
        self._rehearsal.needs_gpus |= lacking
        said = f": {log.clip(evidence)}" if evidence else "."
        self._rehearsal.notes.append(
            f"{self._role}The rehearsal{' had no GPU and' * lacking} could not check {what}{said}"
        )

    def _last_line(self) -> str:
        return "".join([line for line in log.last_lines(self._log, 10) if script.MARK not in line][-1:])
