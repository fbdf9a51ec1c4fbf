import pytest

from servegate.errors import InputError

MODEL = {"display": "Big", "path": "org/Big", "runner": "atom-mi355-8gpu"}


def points(cell):
    return {name: load.concurrency for name, load in cell.perf.items()}


def test_a_variant_adds_to_its_model_and_narrows_the_scenarios(imported):
    draft = {
        "label": "MTP3",
        "extra_args": "--method mtp",
        "env_vars": "B=2",
        "conc_min": 64,
        "conc_max": 512,
    }
    model = MODEL | {
        "env_vars": "A=1",
        "config": {"tp": 4, "trust_remote_code": True, "extra_args": "--level 3"},
        "variants": [{}, draft | {"bench_args": "--use-chat-template --seed 1"}, {"conc_min": "x"}],
    }
    scenarios = [{"isl": 8192, "osl": 1024, "concurrency": [4, 64, 512]}]
    result = imported("atom", {"default_scenarios": scenarios, "models": [None, model]}, "atom")
    plain, mtp = result.cells
    assert plain.args == {"--kv_cache_dtype": "fp8", "--trust-remote-code": True, "--level": 3}
    assert (mtp.id, mtp.gpus.count, mtp.gpus.arch) == ("big-perf_atom_big_mtp3", 4, ("gfx950",))
    assert (mtp.args, mtp.env) == (plain.args | {"--method": "mtp"}, {"A": "1", "B": "2"})
    assert (points(plain), points(mtp)) == ({"8k1k": (4, 64)}, {"8k1k": (64, 512)})
    assert (plain.perf["8k1k"].api, mtp.perf["8k1k"].api, mtp.perf["8k1k"].input.min) == (
        "completions",
        "chat",
        6553,
    )
    for said in ("bench_args --seed", "entry 1: expected a map", "entry 2, variant 3 (Big): conc_min"):
        assert said in result.notes


def test_sglangs_entries_are_made_of_templates(imported):
    templates = {
        "extra_args": {"small": "--page-size 16"},
        "env_vars": {"bare": "SGLANG_DEFAULT_SERVER_ARGS=\nA=1"},
    }
    model = MODEL | {"extra_args": ["small", "--tp-size 2"], "env_vars": "bare"}
    narrow = {
        "supported_input_output_pairs": ["1024x1024"],
        "bench_args": "--num-prompts 192 --num-warmups 0",
    }
    models = [
        model,
        *(
            model | narrow | {"supported_concurrency_values_by_pair": {"1024x1024": own}}
            for own in ([8, 128], [128])
        ),
    ]
    usual, narrowed, by_hand = imported("atom", {"templates": templates, "models": models}, "sglang").cells
    assert (usual.args, usual.env["A"], usual.gpus.count) == ({"--page-size": 16}, "1", 2)
    assert (list(usual.perf), usual.perf["61440_600"].input) == (["1k1k", "8k1k", "61440_600"], 61440)
    assert (points(narrowed), points(by_hand)) == ({"1k1k": (8,)}, {"1k1k": (128,)})
    assert (by_hand.perf["1k1k"].requests, by_hand.perf["1k1k"].warmup) == (192, 0)


def test_vllms_families_get_the_scripts_flags_and_the_workflows_lengths(imported):
    variants = [
        {"extra_args": "-tp 8", "excluded_input_output_pairs": ["1024x8192"]},
        {"prefix": "big-aw-tp1"},
    ]
    usual, aw = imported("atom", {"families": [MODEL | {"variants": variants}]}, "vllm").cells
    assert (usual.gpus.count, usual.args["--no-enable-prefix-caching"]) == (8, True)
    assert (list(usual.perf), list(aw.perf)) == (["1k1k", "8k1k"], ["1000_100", "5000_500", "10000_1000"])


def test_a_catalog_for_another_engine_names_its_own(imported):
    with pytest.raises(InputError, match="try --backend vllm"):
        imported("atom", {"families": [MODEL]}, "atom")
