"""The server that ATOM's CI scripts start for an entry of any of its catalogs."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from servegate.catalog.cell import Timeouts
from servegate.catalog.checks import arch_of
from servegate.catalog.names import tidy
from servegate.catalog.parallel import EngineName
from servegate.errors import InputError
from servegate.importers.cells import Archs, ImportedCells, Note, ServerFlags, Target

_REFERENCE = re.compile(r"\$(?:(\w+)|\{(\w+)(?::-([^{}$]*))?\})")
_PLUGIN = {"SGLANG_EXTERNAL_MODEL_PACKAGE": "atom.plugin.sglang.models"}
_DEFAULTS_SWITCH = "SGLANG_DEFAULT_SERVER_ARGS"


class _CiScript(NamedTuple):
    """What the script that runs an engine adds to each entry."""

    env: dict[str, str]
    before: str = ""
    after: str = ""
    timeouts: Timeouts = Timeouts()


_CI_SCRIPTS: dict[EngineName, _CiScript] = {
    # .github/scripts/atom_test.sh
    "atom": _CiScript(env={}, timeouts=Timeouts(start=2700)),
    # .github/scripts/atom_sglang_test.sh
    "sglang": _CiScript(
        before="--trust-remote-code --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.8 --page-size 1"
        " --disable-radix-cache",
        env={
            "AITER_QUICK_REDUCE_QUANTIZATION": "INT4",
            "SGLANG_AITER_FP8_PREFILL_ATTN": "0",
            "SGLANG_USE_AITER": "1",
            "ATOM_ENABLE_DS_QKNORM_QUANT_FUSION": "1",
            **_PLUGIN,
            "TORCHINDUCTOR_COMPILE_THREADS": "128",
        },
        timeouts=Timeouts(start=3600),
    ),
    # .github/scripts/atom_oot_test.sh
    "vllm": _CiScript(
        before="--async-scheduling --load-format fastsafetensors --trust-remote-code --kv-cache-dtype fp8"
        """ --compilation-config '{"cudagraph_mode": "FULL_AND_PIECEWISE"}'""",
        after="--no-enable-prefix-caching",
        env={
            "SAFETENSORS_FAST_GPU": "1",
            "VLLM_RPC_TIMEOUT": "1800000",
            "VLLM_CACHE_ROOT": "/root/.cache/vllm",
            "TORCHINDUCTOR_CACHE_DIR": "/root/.cache/inductor",
        },
    ),
}


class CiJob(NamedTuple):
    """What each catalog says of a server, under its own keys."""

    name: str
    repo: str
    args: str
    env_vars: str
    runner: str | list[str]

    def server(self, target: Target, note: Note) -> ServerFlags:
        script, server = _CI_SCRIPTS[target.engine], ServerFlags(target, note)
        # The scripts also take a backslash and an n as the end of a line.
        lines = (line.strip() for line in re.split(r"\n|\\n", self.env_vars))
        pairs = [line.partition("=") for line in lines if line and not line.startswith("#")]
        if not all(equals for _, equals, _ in pairs):
            raise InputError("env_vars: each line must be NAME=value")
        env = {name: value for name, _, value in pairs}
        if _DEFAULTS_SWITCH in env and target.engine != "sglang":
            raise InputError(f"{_DEFAULTS_SWITCH} is for SGLang; try --backend sglang")
        before = env.pop(_DEFAULTS_SWITCH, script.before)
        server.add_env(script.env | env)
        for text in (before, resolved(self.args, server.env), script.after):
            server.add_command_line(text)
        return server

    def add_to(self, imported: ImportedCells, kind: str, server: ServerFlags, **fields: Any) -> None:
        imported.add(
            self.repo,
            [kind, server.engine, *_distinctive(self.name, self.repo)],
            server,
            self._arch(imported.note_for(self.name)),
            timeouts=_CI_SCRIPTS[server.engine].timeouts,
            expect_log=("ATOM model class for",) if _PLUGIN.items() <= server.env.items() else (),
            **fields,
        )

    def _arch(self, note: Note) -> Archs:
        if arch := arch_of(f"{self.runner} {self.name}"):
            return (arch,)
        if self.runner:
            note(f"runner {self.runner} names no GPU, so any architecture is allowed; set gpus.arch")
        return ()


def resolved(text: str, variables: Mapping[str, str]) -> str:
    """With `$NAME`, `${NAME}` and `${NAME:-default}` filled in. Other names stay as they are."""

    def value(found: re.Match[str]) -> str:
        name, default = found[1] or found[2], found[3]
        return variables.get(name, found[0]) if default is None else variables.get(name) or default

    return _REFERENCE.sub(value, text)


def _distinctive(name: str, repo: str) -> list[str]:
    """The words of an entry's name, less those that only repeat its model's."""
    known = tidy(repo).split("_")
    words = [re.findall("[a-z0-9]+", word) for word in name.lower().split()]
    return [part for parts in words for part in parts if len(parts) == 1 or part not in known]
