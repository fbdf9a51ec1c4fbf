import json
import re

import pytest

from servegate.cli import main
from servegate.errors import InputError

from support.argv import flags_of
from support.data import shared_data

OURS = ("--served-model-name", "--host", "--port", "--tensor-parallel-size")


def recipe(**fields):
    variants = {"default": {"vram_minimum_gb": 200}}
    return {
        "model": {"model_id": "org/M"},
        "compatible_strategies": ["single_node_tp"],
        "variants": variants,
    } | fields


@pytest.fixture
def run(imported):
    return lambda source, *options: imported("vllm-recipes", source, options=["--image=vllm:1", *options])


def test_each_sample_plans_to_what_vllms_own_builder_gives(run, planned):
    commands = json.loads(shared_data("recipes", "vllm", "expected.json").read_text())
    assert len(commands) == 8
    for path, expected in commands.items():
        result = run(shared_data("recipes", "vllm", path))
        (cell,), (plan,) = result.cells, planned(result).values()
        # A draft model is given by its folder in the hub's cache.
        words = [re.sub(r'/[^"]*/models--([^/]+?)--([^/]+)/[^"]*', r"\1/\2", word) for word in plan["argv"]]
        ours, theirs = flags_of(words[3:]), flags_of(expected["argv"][3:])
        assert [flag for flag in ours if flag[0] not in OURS] == [
            flag for flag in theirs if flag[0] not in OURS
        ]
        assert dict(ours)["--tensor-parallel-size"] == [expected["tp"]] == [cell.gpus.count]
        assert (cell.model.repo, cell.env, cell.gpus.arch) == (
            expected["model"],
            expected["env"],
            ("gfx950",),
        )
        assert plan["env"].items() >= expected["env"].items()


@pytest.mark.parametrize(("gpu", "count", "arch"), [("mi355x", 1, "gfx950"), ("MI300X", 8, "gfx942")])
def test_a_model_gets_one_gpu_where_it_fits(run, gpu, count, arch):
    (cell,) = run(recipe(), f"--gpu={gpu}").cells
    assert (cell.gpus.count, cell.gpus.arch) == (count, (arch,))


def test_a_strategy_that_is_ruled_out_gives_way_to_the_next(run):
    source = recipe(
        compatible_strategies=["single_node_tp", "multi_node_tp", "single_node_tep", "single_node_dep"],
        strategy_hardware={"single_node_tp": {"amd": "unsupported"}},
        strategy_min_gpus={"mi355x": {"single_node_tep": 16}},
    )
    (cell,) = run(source).cells
    assert cell.args == {"--enable-expert-parallel": True, "--data-parallel-size": 8}
    assert (cell.gpus.count, cell.gpus.tensor_parallel) == (8, 1)


def test_a_variant_brings_its_checkpoint_and_its_mode_of_an_opt_in_feature(run):
    modes = {
        "a": {"args": ["--a"]},
        "b": {"args": ["--b"], "hardware_overrides": {"mi355x": {"args": ["--c"]}}},
    }
    source = recipe(
        variants={"default": {}, "small": {"model_id": "org/Small", "default_modes": {"draft": "b"}}},
        features={"draft": {"modes": modes}},
        opt_in_features=["draft"],
    )
    plain, (small,) = run(source), run(source, "--variant=small").cells
    assert (plain.cells[0].args, small.args, small.id) == (
        {},
        {"--c": True},
        "small-recipe_vllm_mi355x_small",
    )
    assert "other variants need --variant: small" in plain.notes
    assert "the feature draft is opt-in" in plain.notes


def test_words_that_only_an_older_yaml_takes_for_booleans_stay_text(run):
    (cell,) = run("model: {model_id: org/M, base_args: [--mode, off], base_env: {A: on, B: true}}").cells
    assert (cell.args, cell.env) == ({"--mode": "off"}, {"A": "on", "B": "true"})


def test_a_variable_in_a_flag_is_named(run):
    result = run("model: {model_id: org/M, base_args: [--download-dir, $HOME/models]}")
    assert "--download-dir holds a `$`" in result.notes


def test_what_the_container_needs_is_named(run):
    model = {
        "model_id": "org/M",
        "base_args": ["--max-model-len auto", "--chat-template", "examples/t.jinja"],
    }
    needs = [{"command": "pip install a"}, {"command": "pip install b", "brand": "NVIDIA"}]
    result = run(recipe(model=model, dependencies=needs))
    assert result.cells[0].args == {"--max-model-len": "auto", "--chat-template": "examples/t.jinja"}
    assert "--chat-template names the file examples/t.jinja" in result.notes
    assert ("pip install a" in result.notes, "pip install b" in result.notes) == (True, False)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ([1], "expected a map"),
        ({"name": "single_node_tp"}, "model: is required"),
        (recipe(meta={"tasks": ["omni"]}), "vLLM-Omni"),
        (recipe(meta={"hardware": {"mi355x": "unsupported"}}), "marks mi355x as unsupported"),
        (recipe(variants={"fp8": {}}), "there is no variant default"),
        (recipe(variants={"default": {"precision": "nvfp4"}, "fp8": {}}), "--variant with one of: fp8"),
        (recipe(variants={"default": {"vram_minimum_gb": 3000}}), "more than one node"),
        (recipe(compatible_strategies=["multi_node_tp"]), "none of them runs on one node"),
        (recipe(features={"tools": {"args": "--a"}}), "features.tools: args: "),
    ],
)
def test_a_recipe_that_gives_no_command_says_why(run, source, message):
    with pytest.raises(InputError, match=r"source\.yaml: ") as raised:
        run(source)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("vllm-recipes f", "--image is required for vllm-recipes"),
        ("atom f --image i", "--backend is required for atom"),
        ("inferencex f --image i", "--image does not apply to inferencex"),
    ],
)
def test_each_project_takes_its_own_options(capsys, arguments, message):
    assert main(["import", *arguments.split()]) == 4
    assert message in capsys.readouterr().err
