import json

import pytest
from ruamel.yaml import YAML

from servegate.errors import InputError

from support.argv import flags_of
from support.data import shared_data

OURS = ("--model", "--model-path", "--served-model-name", "--host", "--port", "--server-port")
SIZE = "--tensor-parallel-size"


def entry(*rows, **fields):
    space = [{"tp": 2, "conc-list": [4], "srt-recipe": "r.yaml"} | row for row in rows or [{}]]
    return {
        "image": "engine:1",
        "model": "org/M",
        "runner": "cluster:mi355x-amds",
        "framework": "sglang",
        "srt-recipe-dir": "m/sglang",
        "scenarios": {"fixed-seq-len": [{"isl": 1024, "osl": 1024, "search-space": space}]},
    } | fields


def part(args=None, env=None, **client):
    return {"roles": {"agg": {"args": args or {}, "env": env or {}}}, "benchmark": {"env": client}}


@pytest.fixture
def run(imported, tmp_path):
    """Imports a master file and one recipe, laid out as in InferenceX's checkout."""

    def run(master, recipe, *options):
        files = {
            "configs/master.yaml": master,
            "benchmarks/single_node/srt-slurm-recipes/m/sglang/r.yaml": recipe,
        }
        for name, data in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(json.dumps(data))
        return imported("inferencex", tmp_path / "configs/master.yaml", options=options)

    return run


def servers_of(recipe):
    """The concurrency, flags and variables of each variant in a sample."""
    base = recipe.pop("base")["roles"]["agg"]
    for name, override in recipe.items():
        own, points = override.get("roles", {}).get("agg", {}), override["benchmark"]["env"]["CONC"]
        for index, point in enumerate(points if name.startswith("zip_") else [points]):
            args = {k: v[index] if isinstance(v, list) else v for k, v in own.get("args", {}).items()}
            args = {"tensor-parallel-size": base.get("gpus")} | base["args"] | args
            words = [f"--{k}" if v is True else f"--{k}={v}" for k, v in args.items() if v is not False]
            yield int(point), dict(flags_of(words)), base["env"] | own.get("env", {})


def test_every_single_node_sample_plans_with_all_of_its_flags_and_variables(imported, planned):
    file = shared_data("recipes", "inferencex", "amd-master.excerpt.yaml")
    result, yaml = imported("inferencex", file), YAML(typ="safe")
    result.cells = [cell for cell in result.cells if not cell.roles]
    plans, count = planned(result), 0
    for name, given in yaml.load(file).items():
        cells = [cell for cell in result.cells if f" {name}: " in cell.source]
        if given["multinode"]:
            continue
        (path,) = {cell.source.rpartition(": benchmarks/")[2].replace("/", "-") for cell in cells}
        ours = []
        for cell in cells:
            plan, (load,) = plans[cell.id], cell.perf.values()
            flags = dict(flags_of(plan["argv"][3:]))
            flags[SIZE] = flags.pop("--tp-size", None) or flags[SIZE]
            flags |= {"--revision": [cell.model.revision]} if cell.model.revision else {}
            assert (plan["image"], cell.model.repo) == (given["image"], given["model"])
            assert plan["env"].items() >= cell.env.items()
            ours += [(point, without_ours(flags), cell.env) for point in load.concurrency]
        recipe = yaml.load(file.with_name(path))
        assert ours == [(point, without_ours(flags), env) for point, flags, env in servers_of(recipe)]
        count += len(ours)
    assert (count, "To mend" in result.notes) == (42, False)


def without_ours(flags):
    return {name: values for name, values in flags.items() if name not in (*OURS, "--enable-metrics")}


def test_an_odd_variant_is_named_and_costs_only_its_own_points(run):
    recipe = {"base": part(), "override_a": part(CONC=4), "override_b": part(CONC=8) | {"frontend": 1}}
    result = run({"e": entry({"conc-list": [4, 8]})}, recipe)
    assert [cell.perf["1k1k"].concurrency for cell in result.cells] == [(4,)]
    assert "r.yaml: override_b: frontend: expected a map" in result.notes


def test_points_that_need_the_same_server_share_a_cell(run):
    zipped = part({"a": [1, 1, 2], "b": [[7, 8]], "gone": None}, CONC=["4", "8", "12"])
    row = {"conc-list": [], "conc-start": 4, "conc-end": 12}
    cells = run({"e": entry(row)}, {"base": part({"gone": 1, "off": False}), "zip_override_c": zipped}).cells
    assert [(cell.id, cell.args, cell.perf["1k1k"].concurrency) for cell in cells] == [
        ("m-ix_sglang_mi355x_1k1k_tp2_c4", {"--a": 1, "--b": [7, 8]}, (4, 8)),
        ("m-ix_sglang_mi355x_1k1k_tp2_c12", {"--a": 2, "--b": [7, 8]}, (12,)),
    ]
    assert (cells[0].gpus.count, cells[0].perf["1k1k"].input.min) == (2, 819)


def test_a_row_gets_the_variant_that_has_its_sizes_or_that_it_names(run):
    attention = {"enable-dp-attention": True, "data-parallel-size": 2}
    recipe = {
        "base": part({"tensor-parallel-size": 2}),
        "override_plain": part({"n": 1}),
        "override_other": part({"n": 2}),
        "override_dp": part({"n": 3, **attention}),
        "override_ep": part({"n": 4, "expert-parallel-size": 2, **attention}),
        "override_draft": part({"n": 5, "speculative-algorithm": "EAGLE"}),
    }
    rows = [
        {"srt-recipe": "r.yaml:override_other"},
        {"dp-attn": True},
        {"dp-attn": True, "ep": 2},
        {"spec-decoding": "mtp"},
        {},
        {"tp": 8},
    ]
    result = run({"e": entry(*rows)}, recipe)
    assert [(cell.args["--n"], cell.gpus.count, cell.perf["1k1k"].api) for cell in result.cells] == [
        *((n, 2, "completions") for n in (2, 3, 4)),
        (5, 2, "chat"),
    ]
    assert "row 5, concurrency 4: override_plain and override_other all fit" in result.notes
    assert "row 6, concurrency 4: no variant of r.yaml fits" in result.notes


def test_a_point_without_a_variant_is_told_how_the_nearest_differs(run):
    recipe = {"base": part(), "override_a": part(CONC=4), "override_b": part(CONC=8, KV_OFFLOADING="dram")}
    notes = run({"e": entry({"conc-list": [4, 8, 16]}, {"ep": 2, "dp-attn": True})}, recipe).notes
    for point, nearest, keys in (
        (8, "b", "kv-offloading"),
        (16, "a", "concurrency"),
        (4, "a", "ep, dp-attn"),
    ):
        assert (
            f"{point}: no variant of r.yaml fits; the nearest, override_{nearest}, differs in {keys}\n"
            in notes
        )


def test_mori_sglang_on_one_node_is_sglang(run):
    result = run(
        {"a": entry(framework="mori-sglang"), "b": entry(framework="mori-sglang", multinode=True)}, part()
    )
    assert [cell.backend for cell in result.cells] == ["sglang"]
    assert "b: it runs on several nodes without prefill and decode roles" in result.notes


@pytest.mark.parametrize(("prefix", "ending"), [("dsv41flash", "062126"), ("qwen3.5", "062126_256k")])
def test_agent_traces_replay_the_corpus_of_the_models_family(run, prefix, ending):
    scenarios = {"agentic-coding": entry()["scenarios"]["fixed-seq-len"]}
    (cell,) = run({"e": entry(scenarios=scenarios, **{"model-prefix": prefix})}, part()).cells
    assert cell.perf["agentx"].traces.endswith(ending)


def test_what_a_cell_cannot_hold_is_named_and_a_secret_is_never_printed(run):
    recipe = part({"api-key": "hunter2"}, {"J": '{{"a": 1}}', "HF_TOKEN": "hunter2"}) | {
        "environment": {"N": 1},
        "health_check": {"interval_seconds": 5, "max_attempts": 100},
        "frontend": {"type": "sglang-router"},
        "setup_script": "deps.sh",
        "container_mounts": {"/host": "/inside"},
    }
    result = run({"e": entry({"cpu-power": True})}, recipe)
    assert (result.cells[0].env, result.cells[0].timeouts.start) == ({"J": '{"a": 1}', "N": "1"}, 500)
    for name in ("--api-key", "HF_TOKEN", "sglang-router", "deps.sh", "/host at /inside", "cpu-power"):
        assert name in result.notes
    assert "hunter2" not in result.notes + result.file.read_text()


def test_odd_entries_rows_and_points_are_named_and_the_rest_are_imported(run):
    recipe = {
        "base": part(),
        "override_a": part(CONC=4),
        "override_b": part({"hicache-size": "@dram.per-gpu-gb"}, CONC=8),
        "override_c": part(CONC=16) | {"services": [{"name": "lmcache"}]},
    }
    rows = [{"conc-list": [4, 8, 16]}, {"tp": "x"}, {"srt-recipe": "lost.yaml"}, {"srt-recipe": ""}]
    master = {"a": entry(runner="b200"), "b": entry(framework="trt"), "c": 3, "d": entry(*rows)}
    result = run(master, recipe)
    assert [cell.perf["1k1k"].concurrency for cell in result.cells] == [(4,)]
    lines = result.notes.partition("Left out:\n")[2].splitlines()[:-1]
    reasons = [
        "a: runner b200 names no AMD GPU",
        "b: framework trt",
        "c: expected a map",
        "d, row 1, concurrency 8: only InferenceX's cluster can fill in @dram.per-gpu-gb",
        "d, row 1, concurrency 16: it needs `services`",
        "d, row 2: tp: ",
        "d, row 3: benchmarks/single_node/srt-slurm-recipes/m/sglang/lost.yaml is not under",
        "d, row 4: it names no srt-recipe",
    ]
    for line, reason in zip(lines, reasons, strict=True):
        assert f"master.yaml: {reason}" in line


def test_recipes_may_be_any_folder_on_their_path(run, tmp_path):
    assert run({"e": entry()}, part({"a": 1}), f"--recipes={tmp_path}/benchmarks/single_node").cells[0].args
    with pytest.raises(InputError, match="give --recipes the folder"):
        run({"e": entry()}, part(), f"--recipes={tmp_path}/configs")


@pytest.mark.parametrize(
    ("master", "recipe", "message"),
    [
        (part(), part(), "holds no InferenceX entries"),
        ({"e": entry()}, [], "r.yaml: expected a map"),
        ({"e": entry()}, {"base": {}}, "r.yaml: base: roles: is required"),
        (
            {"e": entry()},
            {"base": part(), "zip_override_a": part({"a": [1, 2], "b": [1, 2, 3]})},
            "differ in length",
        ),
        ({"e": entry({"srt-recipe": "r.yaml:override_x"})}, part(), "has no override_x"),
        ({"e": entry({"conc-list": []})}, part(), "needs conc-list"),
    ],
)
def test_bad_input_is_named(run, master, recipe, message):
    with pytest.raises(InputError, match=message):
        run(master, recipe)
