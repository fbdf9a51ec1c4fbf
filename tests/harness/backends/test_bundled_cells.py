"""The cells that ship. `SERVEGATE_UPDATE_SNAPSHOTS=1` rewrites their snapshots."""

import os
import re
import shlex
from itertools import pairwise
from pathlib import Path

import pytest

from servegate.backends.launch import Placement, port_count
from servegate.backends.rules import rule_problems
from servegate.catalog.load import load_catalog
from servegate.catalog.roles import ROUTER, members
from servegate.gates.perf.spec import Range
from servegate.registry import backend_for
from servegate.runner.selection import named

from standin.flags import parse

CATALOG = load_catalog()
SNAPSHOTS = Path(__file__).with_name("snapshots")
GPU_CELLS = [entry.id for entry in CATALOG.entries.values() if entry.model != "smollm2"]
MODELS = sorted({CATALOG.entries[cell_id].model for cell_id in GPU_CELLS})
SGLANG_DIGEST = "3c01f73fe23aebf4a8853de0899a70b75c2af6c0409d2331353847aac4d3f906"
# MAD's image, and the total tokens a second that it published for concurrencies of 1, 8 and 32.
RECIPES = {
    "vllm": ("5aa7e626ff73672f5ca7aae46754570488c23d33ca1ac90756a1d2d1a3fe099b", (287.28, 1744.78, 4675.92)),
    "sglang": (SGLANG_DIGEST, (422.75, 2263.67, 4693.86)),
    "sglang_dspark": (SGLANG_DIGEST, ()),
    "atom": ("04ce312d4124e3c7f8a62a321bbd2d3f07328855f362f8e6374bdc5f51afc233", (346.12, 2056.96, 4691.54)),
}


def cell_of(cell_id):
    entry = CATALOG.entries[cell_id]
    assert [str(problem) for problem in entry.problems] == []
    return entry.cell


def lines(argv):
    """The entry point, then a line for each flag with its values."""
    starts = [0, *(index for index, word in enumerate(argv) if word.startswith("--")), len(argv)]
    return [shlex.join(argv[start:end]) for start, end in pairwise(starts)]


def placed(cell):
    repos = [checkpoint.repo for checkpoint in backend_for(cell).checkpoints(cell)]
    ports = tuple(range(9000, 9000 + port_count(cell)))
    return backend_for(cell).launch(cell, Placement(ports, {repo: f"/weights/{repo}" for repo in repos}))


def launch_lines(cell):
    """For each process: a heading, its variables and its command."""
    processes = {}
    for member in members(cell):
        launch = placed(member.cell)
        processes |= {sidecar.name: sidecar for sidecar in launch.sidecars} | {member.name: launch}
    return [
        line
        for name, one in processes.items()
        for line in (
            f"# {name}",
            *(f"{key}={value}" for key, value in sorted(one.env.items())),
            *lines(one.argv),
        )
    ]


def snapshot(model):
    """Each family's first launch in full. Of one that differs from it in values alone, the lines that do."""
    firsts, sections = {}, []
    for cell_id in (cell_id for cell_id in GPU_CELLS if CATALOG.entries[cell_id].model == model):
        own = launch_lines(cell_of(cell_id))
        names = tuple(line if line.startswith("#") else re.split("[ =]", line)[0] for line in own)
        first_id, first = firsts.setdefault((re.sub(r"_c\d+$", "", cell_id), names), (cell_id, own))
        if first_id == cell_id:
            sections.append([f"[{cell_id}]", *own])
        else:
            changed = [new for old, new in zip(first, own, strict=True) if new != old or new.startswith("#")]
            sections.append([f"[{cell_id}] as {first_id}, but for", *changed])
    return "\n\n".join(map("\n".join, sections)) + "\n"


def test_the_catalog_has_no_problem_of_its_own():
    assert [str(problem) for problem in CATALOG.problems] == []


@pytest.mark.parametrize("cell_id", CATALOG.entries)
def test_a_cell_breaks_no_rule_and_has_a_source_for_every_threshold(cell_id):
    cell = cell_of(cell_id)
    assert rule_problems(cell) == []
    gates = [task for task in cell.accuracy.values() if task.threshold is not None]
    gates += [load for load in cell.perf.values() if load.at_least or load.at_most]
    if cell.speculation and (cell.speculation.min_rate or cell.speculation.min_length):
        gates.append(cell.speculation)
    assert [gate for gate in gates if not gate.source] == []


@pytest.mark.parametrize("model", MODELS)
def test_a_models_launches_equal_their_snapshot(model):
    path, text = SNAPSHOTS / f"{model}.txt", snapshot(model)
    if os.environ.get("SERVEGATE_UPDATE_SNAPSHOTS"):
        path.write_text(text)
    assert path.exists(), "run this test with SERVEGATE_UPDATE_SNAPSHOTS=1, and read the new file"
    assert text == path.read_text()


def test_no_snapshot_outlives_its_model():
    assert {path.stem for path in SNAPSHOTS.iterdir()} <= set(MODELS)


@pytest.mark.parametrize("cell_id", GPU_CELLS)
def test_a_gpu_cell_has_a_source_a_quick_check_and_flags_that_its_engine_takes(cell_id):
    cell = cell_of(cell_id)
    assert cell.source
    for server in (member.cell for member in members(cell) if member.role != ROUTER):
        launch = placed(server)
        assert cell.quick_check == (launch.forced_acceptance is None)  # forced answers are noise
        argv = launch.argv
        flags = parse(
            cell.backend, list(argv[3:] if argv[1] == "-m" else argv[2:]), august=cell_id != "kimi_k3-atom"
        )
        assert flags.get("served_model_name") == (None if cell.backend == "atom" else cell.model.repo)
        for sidecar in launch.sidecars:
            assert parse(sidecar.argv[0], list(sidecar.argv[2:]))["host"] == "127.0.0.1"


def test_the_pairs_fit_one_node_say_that_they_are_unproven_and_share_no_marker_with_another_cell():
    pairs = [entry.cell for entry in named(CATALOG, cells=(), markexpr="prefill_decode")]
    assert [(cell.backend, cell.gpus.count) for cell in pairs] == [("sglang", 8), ("atom", 8)]
    assert all("never run on MI355X" in cell.note for cell in pairs)
    others = {
        marker for entry in CATALOG.entries.values() if not entry.cell.roles for marker in entry.markers
    }
    assert others.isdisjoint(marker for cell in pairs for marker in (cell.model.name, *cell.tags))


def test_kimi_k3_names_the_four_serving_cells():
    assert [entry.id for entry in named(CATALOG, cells=(), markexpr="kimi_k3")] == [
        f"kimi_k3-{key}" for key in RECIPES
    ]


@pytest.mark.parametrize("key", RECIPES)
def test_a_kimi_k3_cell_is_mads_recipe(key):
    cell, (digest, totals) = cell_of(f"kimi_k3-{key}"), RECIPES[key]
    assert cell.image.endswith(f"@sha256:{digest}")
    assert cell.model.revision == "9f62e4e9fffbd0a83ddd60e1c209d828994b3569"
    assert (cell.gpus.count, cell.gpus.arch, cell.timeouts.start) == (8, ("gfx950",), 9000)
    assert [
        (task.task, task.api, task.shots, task.seed, task.max_tokens, task.stop, task.limit, task.threshold)
        for task in cell.accuracy.values()
    ] == [
        ("gsm8k", "completions", 5, 42, 256, None, None, 0.93),
        ("gsm8k_inferencex", "chat", 5, 1234, 12288, None, None, 0.90),
    ]
    lengths = cell.perf["8k1k"].input, cell.perf["8k1k"].output
    drawn = Range(min=6553, max=8192), Range(min=819, max=1024)
    assert lengths == (drawn if key == "atom" else (8192, 1024))
    floors = {concurrency: int(0.7 * total) for concurrency, total in zip((1, 8, 32), totals, strict=False)}
    assert cell.perf["8k1k"].at_least == ({"total_tok_s": floors} if floors else {})


def test_atoms_sglang_cells_keep_their_protocols_and_hidden_defaults():
    cells = [entry.cell for entry in named(CATALOG, cells=(), markexpr="atom_sglang")]
    protocols = {
        cell.model.name: (cell.gpus.count, task.api, task.shots, task.concurrency, task.threshold)
        for cell in cells
        for task in cell.accuracy.values()
    }
    assert protocols == {
        "glm5_1_fp8": (8, "completions", 5, 65, 0.93),
        "deepseek_r1_fp4": (8, "completions", 3, 65, 0.93),
        "minimax_m3_fp4": (4, "chat", 5, 32, 0.93),
        "qwen3_5_35b_fp8": (2, "completions", 3, 65, 0.76),
        "deepseek_v4_flash": (8, "completions", 5, 8, 0.94),
        "deepseek_v4_pro": (8, "completions", 5, 8, 0.94),
    }
    floors = {cell.model.name: cell.speculation.min_rate for cell in cells if cell.speculation}
    assert floors == {"deepseek_r1_fp4": 0.50, "deepseek_v4_pro": 0.55}
    assert {cell.env["AITER_QUICK_REDUCE_QUANTIZATION"] for cell in cells} == {"INT4"}
    assert {cell.expect_log for cell in cells} == {("ATOM model class for",)}


def test_kimi_k3_on_atom_outwaits_an_answer_that_is_held_back_to_its_end():
    cell = cell_of("kimi_k3-atom")
    each_of_32 = cell.perf["8k1k"].at_least["total_tok_s"][32] / 9 / 32
    assert cell.timeouts.stall > cell.accuracy["gsm8k_chat"].max_tokens / each_of_32


@pytest.mark.parametrize("cell_id", GPU_CELLS)
def test_an_image_is_named_by_digest_release_or_date_and_has_the_cells_graph_flags(cell_id):
    cell = cell_of(cell_id)
    assert re.search(r"@sha256:|:v\d+\.\d+\.\d+|_\d{4,}$", cell.image)
    release = re.search(r"v0\.5\.(\d+)", cell.image)
    if cell.args.keys() & {"--cuda-graph-bs", "--cuda-graph-max-bs"}:
        assert release
        assert int(release[1]) < 20
    if release and cell.args.keys() & {"--cuda-graph-bs-decode", "--cuda-graph-max-bs-decode"}:
        assert int(release[1]) >= 15
