"""Every entry of ATOM's and MAD's own files launches as its project's script would launch it.

The expected commands are put together here as shell text, and both sides are read by the
stand-in's strict parser, which shares no code with the importers.
"""

import json
import re
import shlex

import pytest
from ruamel.yaml import YAML

from servegate.backends.launch import Placement
from servegate.backends.rules import rule_problems
from servegate.catalog.load import load_catalog
from servegate.registry import backend_for

from standin.flags import parse
from support.data import shared_data

ADDED_FLAGS = ("served_model_name", "host", "port", "server_port", "enable_metrics")
MODEL_FLAG = {"vllm": "", "sglang": "--model-path", "atom": "--model"}
SGLANG_ARGS = (
    "--trust-remote-code --kv-cache-dtype fp8_e4m3 --mem-fraction-static 0.8 --page-size 1 "
    "--disable-radix-cache"
)
SGLANG_ENV = """AITER_QUICK_REDUCE_QUANTIZATION=INT4 SGLANG_AITER_FP8_PREFILL_ATTN=0 SGLANG_USE_AITER=1
    ATOM_ENABLE_DS_QKNORM_QUANT_FUSION=1 SGLANG_EXTERNAL_MODEL_PACKAGE=atom.plugin.sglang.models
    TORCHINDUCTOR_COMPILE_THREADS=128"""
MAD_RUNNERS = {
    "vllm": "--dtype {dtype} -tp {tp} --no-enable-prefix-caching --trust-remote-code "
    "--disable-uvicorn-access-log",
    "sglang": "--dtype {dtype} --tp-size {tp} --trust-remote-code",
    "atom": "-tp {tp} --kv_cache_dtype {kv_cache_dtype}",
}
ATOM_FILES = {"atom_models_accuracy.json": "atom", "atom_sglang_models_accuracy.json": "sglang"}
MAD_FILES = {
    "mad_vllm_default.yaml": "vllm",
    "mad_sglang_kimi_k3.yaml": "sglang",
    "mad_atom_default.yaml": "atom",
    "mad_atom_accuracy.yaml": "atom",
}


def meaning(backend, words):
    flags = {"tensor_parallel_size": 1} | parse(backend, words, august=True)
    return {name: value for name, value in flags.items() if name not in ADDED_FLAGS}


def assert_launches(cell, repo, command, env):
    assert rule_problems(cell) == []
    launch = backend_for(cell).launch(cell, Placement(ports=(1, 2, 3, 4)))
    words = list(launch.argv[2 if cell.backend == "vllm" else 3 :])
    expected = meaning(cell.backend, shlex.split(f"{MODEL_FLAG[cell.backend]} {repo} {command}"))
    assert meaning(cell.backend, words) == expected
    assert cell.gpus.count == expected["tensor_parallel_size"]
    assert cell.env == env
    assert {name: value for name, value in launch.env.items() if name in env} == env


@pytest.mark.parametrize(("name", "backend"), ATOM_FILES.items())
def test_each_atom_entry_keeps_its_command_and_its_gate(imported, name, backend):
    file = shared_data("configs", name)
    rows = json.loads(file.read_text())
    cells = {cell.source.rpartition(": ")[2]: cell for cell in imported("atom", file, backend).cells}
    assert len(cells) == len(rows)
    for row in rows:
        cell = cells[row["model_name"]]
        lines = (SGLANG_ENV.split() if backend == "sglang" else []) + row["env_vars"].splitlines()
        env = dict(line.split("=", 1) for line in lines)
        defaults = env.pop("SGLANG_DEFAULT_SERVER_ARGS", SGLANG_ARGS if backend == "sglang" else "")
        assert_launches(cell, row["model_path"], f"{defaults} {row['extraArgs']}", env)

        client = row.get("client_command", "") + " " + row.get("lm_eval_extra_model_args", "")
        given = dict(re.findall(r"(num_fewshot|num_concurrent|max_gen_toks)[ =](\d+)", client))
        task = cell.accuracy["gsm8k"]
        assert task.shots == int(given.get("num_fewshot", row.get("lm_eval_num_fewshot", 3)))
        assert task.concurrency == int(given.get("num_concurrent", row.get("lm_eval_num_concurrent", 65)))
        assert task.max_tokens == int(given.get("max_gen_toks", 256))
        assert (task.api == "chat") == ("local-chat" in client or "lm_eval_use_chat_completions" in row)
        assert (task.threshold, task.source) == (row["accuracy_threshold"], cell.source)
        assert (cell.speculation and cell.speculation.min_rate) == row.get("mtp_accept_threshold")
        assert not cell.speculation or cell.speculation.source


@pytest.mark.parametrize(("name", "backend"), MAD_FILES.items())
def test_each_mad_entry_keeps_its_command_and_its_sweep(imported, name, backend):
    file = shared_data("configs", name)
    cells = imported("mad", file, backend).cells
    seen = set()
    for number, base in enumerate(YAML(typ="safe").load(file), 1):
        for arch in ("gfx950", "gfx942"):
            entry = base | base.get("arch_overrides", {}).get(arch, {})
            extra = [
                flag if value is True else f"{flag} {value}" for flag, value in entry["extra_args"].items()
            ]
            command = " ".join([MAD_RUNNERS[backend].format(**entry), *extra])
            env = {name: str(value) for name, value in entry.get("env", {}).items()}
            for repo in entry["model"].split():
                ours = [c for c in cells if c.model.repo == repo and c.source.endswith(f"entry {number}")]
                (cell,) = [cell for cell in ours if arch in cell.gpus.arch or not cell.gpus.arch]
                seen.add(cell.id)
                assert_launches(cell, repo, command, env)
                inputs, points = (str(entry.get(key, "")).split() for key in ("inp", "max_concurrency"))
                assert [
                    (getattr(load.input, "max", load.input), load.concurrency) for load in cell.perf.values()
                ] == [(int(length), tuple(map(int, points))) for length in inputs]
    assert len(seen) == len(cells)


def test_mad_accuracy_keeps_its_shots_and_invents_no_threshold(imported):
    result = imported("mad", shared_data("configs", "mad_atom_accuracy.yaml"), "atom")
    task = result.cells[0].accuracy["gsm8k"]
    assert (task.api, task.shots, task.concurrency, task.max_tokens) == ("completions", 5, 64, 2048)
    assert task.threshold is None
    assert "not gated" in result.notes


def test_models_json_imports_what_its_configs_hold_and_names_the_rest(imported):
    result = imported("mad", shared_data("configs", "mad_atom_models.json"), "atom")
    (cell,) = result.cells
    assert (cell.model.repo, cell.gpus.arch) == ("moonshotai/Kimi-K3", ("gfx950",))
    for name in ("atom-perf", "atom-accuracy", "pyt_atom_llama-3.3-70b_fp4", "pyt_atom_llama-3.3-70b_fp8"):
        assert name in result.notes


def test_all_the_imports_load_together_and_replace_no_shipped_cell(imported):
    files = [("atom", *item) for item in ATOM_FILES.items()] + [("mad", *item) for item in MAD_FILES.items()]
    results = [imported(project, shared_data("configs", name), backend) for project, name, backend in files]
    ids = [cell.id for result in results for cell in result.cells]
    assert len(set(ids)) == len(ids)
    assert set(ids).isdisjoint(load_catalog().entries)
