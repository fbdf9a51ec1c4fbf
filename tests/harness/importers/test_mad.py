import json

import pytest

from servegate.errors import InputError


def entry(**fields):
    shape = {"tp": 1, "inp": 128, "out": 64, "max_concurrency": "1 8"}
    return {"benchmark": "serving", "model": "org/M", **shape, **fields}


def test_sweeps_of_the_server_become_cells_and_the_others_workloads(imported):
    cells = imported(
        "mad", [entry(model="a/X b/Y", tp="2 4", out="64 256", num_prompts="10 20")], "vllm"
    ).cells
    assert [cell.id for cell in cells] == [f"{m}-mad_vllm_tp{tp}" for m in "xy" for tp in (2, 4)]
    assert [(name, load.requests) for name, load in cells[0].perf.items()] == [
        (f"128_{out}_n{count}", count) for out in (64, 256) for count in (10, 20)
    ]


@pytest.mark.parametrize(("backend", "kept"), [("vllm", False), ("atom", False), ("sglang", True)])
def test_false_means_what_the_runner_makes_of_it(imported, backend, kept):
    result = imported("mad", [entry(extra_args={"--enable-x": False})], backend)
    assert ("--enable-x" in result.cells[0].args) == kept
    assert ("turns the flag on" in result.notes) == kept


def test_values_are_split_or_kept_whole_as_the_runner_does(imported):
    extra = {"--sizes": "1 2", "--a-config": '{"k": true}', "--b-config": "'{\"k\": 1}'"}
    vllm, sglang = (
        imported("mad", [entry(extra_args=extra)], name).cells[0].args for name in ("vllm", "sglang")
    )
    assert (vllm["--sizes"], sglang["--sizes"]) == ("1 2", [1, 2])
    assert vllm["--a-config"] == sglang["--a-config"] == {"k": True}
    assert vllm["--b-config"] == sglang["--b-config"] == {"k": 1}


def test_an_entry_overrides_what_the_vllm_runner_adds(imported):
    extra = {"--enable-prefix-caching": True, "-cc.pass_config.fuse": False}
    (cell,) = imported("mad", [entry(extra_args=extra)], "vllm").cells
    assert "--no-enable-prefix-caching" not in cell.args
    assert cell.args["-cc.pass_config.fuse"] == "False"


def test_an_arch_override_replaces_whole_keys_in_a_cell_of_its_own(imported):
    source = [entry(env={"A": 1, "B": 2}, arch_overrides={"gfx942": {"env": {"A": 0}, "tp": 8}})]
    assert [(c.gpus.arch, c.gpus.count, c.env) for c in imported("mad", source, "vllm").cells] == [
        (("gfx950",), 1, {"A": "1", "B": "2"}),
        (("gfx942",), 8, {"A": "0"}),
    ]


def test_perf_yaml_fills_gaps_except_for_sglang(imported, tmp_path):
    tuning = {
        "model": "org/Other org/M",
        "env": {"A": 9, "B": 2},
        "extra_args": {"--x": 1},
        "bench_serving": {"num_prompts_multiplier": 3},
    }
    (tmp_path / "perf.yaml").write_text(json.dumps([tuning]))
    atom, sglang = (imported("mad", [entry(env={"A": 1})], name).cells[0] for name in ("atom", "sglang"))
    assert (atom.env, atom.args) == ({"A": "1", "B": "2"}, {"--x": 1})
    assert [load.requests for load in atom.perf.values()] == [3, 24]
    assert sglang.env == {"A": "1"}


def test_offline_benchmarks_and_client_options_are_named(imported):
    result = imported("mad", [entry(benchmark="latency"), entry(bench_args={"--seed": 1})], "vllm")
    assert len(result.cells) == 1
    assert "the latency benchmark is not imported" in result.notes
    assert "bench_args --seed" in result.notes


def test_models_json_picks_a_variant_from_a_config_in_mads_tree(imported, tmp_path):
    config = tmp_path / "scripts/sglang/configs/k.yaml"
    config.parent.mkdir(parents=True)
    config.write_text(json.dumps([entry(variant="plain"), entry(variant="draft")]))
    script = {"scripts": "scripts/sglang/run.sh"}
    listings = [
        {"name": "one", **script, "args": "--model_repo org/M --config configs/k.yaml --variant draft"},
        {"name": "two", **script, "args": "--config configs/lost.yaml"},
        {"name": "three", "scripts": "scripts/vllm/run.sh"},
    ]
    (tmp_path / "models.json").write_text(json.dumps(listings))
    result = imported("mad", tmp_path / "models.json", "sglang")
    assert [cell.id for cell in result.cells] == ["m-mad_sglang_draft_tp1"]
    assert "configs/lost.yaml is not beside models.json; import that file itself [two]" in result.notes
    assert "needs --backend vllm [three]" in result.notes


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ({"model": "org/M"}, "holds no MAD entries"),
        ([{"tp": 1}], "entry 1: model: is required"),
        ([entry(tp="8 x")], "entry 1: tp.1: "),
        ([entry(inp=None)], "inp: is required for a serving benchmark"),
        ([entry(extra_args="--x 1")], "extra_args: "),
        ([entry(extra_args={"x": 1})], "extra_args.x: expected a flag"),
        ([entry(arch_overrides={"gfx942": {"tp": 0}})], "arch_overrides.gfx942: tp.0: "),
        ([{"name": "a", "args": "--config configs/lost.yaml"}], "none of its entries could be imported"),
    ],
)
def test_bad_input_gives_one_line(imported, source, message):
    with pytest.raises(InputError) as raised:
        imported("mad", source, "vllm")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)


def test_an_odd_entry_is_named_and_the_rest_are_imported(imported):
    result = imported("mad", [entry(tp="many"), entry()], "vllm")
    assert [cell.source for cell in result.cells] == ["ROCm/MAD, source.yaml entry 2"]
    assert "source.yaml: entry 1: tp.0: " in result.notes.partition("Left out:")[2]


def test_a_benchmarks_name_may_be_in_any_letter_case(imported):
    assert list(imported("mad", [entry(benchmark="Serving")], "vllm").cells[0].perf) == ["128_64"]
