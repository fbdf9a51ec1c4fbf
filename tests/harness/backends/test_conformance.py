"""What every backend must do."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from servegate import registry
from servegate.backends.base import Requested
from servegate.backends.launch import Checkpoint, Placement
from servegate.backends.rules import rule_problems
from servegate.backends.sglang import Sglang
from servegate.backends.vllm import Vllm
from servegate.record.activity import Counters
from servegate.record.verdict import FaultError
from servegate.registry import backend_for

from standin.flags import parse
from support.launches import PORTS, after, broken, json_after, launch_of, make_cell

BACKENDS = list(registry.registered("backends"))
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_engine = pytest.mark.parametrize("backend", [name for name in BACKENDS if name != "custom"])
gpu_engines = pytest.mark.parametrize("backend", ["vllm", "sglang", "atom"])
WEIGHTS = {"org/model": "/weights/model", "org/draft": "/weights/draft"}
DRAFTS = {
    "vllm": {"--speculative-config": {"model": "org/draft", "num_speculative_tokens": 3}},
    "sglang": {"--speculative-draft-model-path": "org/draft", "--speculative-num-draft-tokens": 4},
    "atom": {"--draft-model": "org/draft", "--num-speculative-tokens": 3},
}


def parsed(cell, **placement):
    """The launch, as the engine's strict stand-in reads it."""
    argv = launch_of(cell, **placement).argv
    return parse(cell.backend, list(argv[3:] if argv[1] == "-m" else argv[2:]))


@every_backend
def test_a_backend_is_registered_under_its_own_name(backend):
    assert type(registry.backend(backend)).__name__.lower() == backend


@every_backend
def test_a_plain_cell_breaks_no_rule_and_requests_nothing(backend):
    cell = make_cell(backend)
    assert rule_problems(cell) == []
    assert backend_for(cell).requested(cell) == Requested()


@every_backend
def test_the_server_listens_on_loopback_at_the_first_port(backend):
    argv = launch_of(make_cell(backend)).argv
    assert after(argv, "--host") == "127.0.0.1"
    assert after(argv, "--server-port" if backend == "atom" else "--port") == "9000"


@every_backend
def test_args_are_rendered_by_their_type(backend):
    args = {"--bare": True, "--many": [1, "a b"], "--map": {"on": False, "n": [1]}, "--text": "$(x); y"}
    argv = launch_of(make_cell(backend, args=args)).argv
    assert argv[-8:] == ("--bare", "--many", "1", "a b", "--map", '{"on":false,"n":[1]}', "--text", "$(x); y")


@every_backend
def test_launching_leaves_the_cell_as_it_was(backend):
    cell = make_cell(backend, args=DRAFTS.get(backend, {}), env={"A": "1"})
    before = cell.model_dump()
    assert launch_of(cell, weights=WEIGHTS, profile_dir="/traces").env["A"] == "1"
    assert cell.model_dump() == before


@every_backend
@pytest.mark.parametrize("body", [None, "", "<html>", "[]", '{"data": 1}', "vllm:num_requests_running{ x"])
def test_a_route_that_is_missing_or_garbled_reads_as_unavailable(backend, body):
    cell = make_cell(backend, speculation={"min_rate": 0.5})
    assert backend_for(cell).counters(cell, lambda route: body) == Counters()
    assert backend_for(cell).effective(lambda route: body, "") == {}


@every_engine
def test_the_weights_path_and_the_served_name_travel_together(backend):
    cell = make_cell(backend)
    flags = parsed(cell, weights=WEIGHTS)
    path = flags.get("model") or flags["model_path"]
    assert path == "/weights/model"
    name = backend_for(cell).served_name(cell, Placement(PORTS, WEIGHTS))
    assert name == flags.get("served_model_name", path)
    assert name == ("/weights/model" if backend in ("atom", "transformers") else "org/model")


@every_engine
@pytest.mark.parametrize(
    "args", [{"--port": 8000}, {"--port=8000": True}, {"--host": "0.0.0.0"}, {"--hos": "::"}]
)
def test_an_address_in_args_is_refused(backend, args):
    cell = make_cell(backend, args=args)
    assert [(found.rule, found.field) for found in rule_problems(cell)] == [("owned_flag", ("args", *args))]
    with pytest.raises(FaultError, match="servegate sets"):
        launch_of(cell)


@gpu_engines
@pytest.mark.parametrize(
    "flag", ["-tp", "--tp", "--tp-size", "--tensor-parallel-size", "--tensor_parallel_size"]
)
def test_a_tensor_parallel_size_is_refused_unless_it_agrees(backend, flag):
    assert broken(make_cell(backend, args={flag: 4})) == ["owned_flag"]
    assert launch_of(make_cell(backend, args={flag: "8"})) == launch_of(make_cell(backend))


@gpu_engines
@pytest.mark.parametrize("flag", ["--model", "--served-model-name", "--served_model_name"])
def test_a_model_is_refused_unless_it_agrees(backend, flag):
    assert broken(make_cell(backend, args={flag: "org/other"})) == ["owned_flag"]
    agreeing = make_cell(backend, args={flag: "org/model"})
    assert launch_of(agreeing, weights=WEIGHTS) == launch_of(make_cell(backend), weights=WEIGHTS)


@gpu_engines
@pytest.mark.parametrize(
    ("gpus", "size"),
    [
        ({"count": 8}, 8),
        ({"count": 8, "tensor_parallel": 2}, 2),
        ({}, None),
        ({"count": 8, "tensor_parallel": 0}, None),
    ],
)
def test_the_tensor_parallel_size_follows_the_gpus(backend, gpus, size):
    assert parsed(make_cell(backend, gpus=gpus)).get("tensor_parallel_size") == size


@gpu_engines
def test_a_draft_is_fetched_and_then_read_from_its_folder(backend):
    cell = make_cell(backend, model={"revision": "abc"}, args=DRAFTS[backend])
    assert backend_for(cell).checkpoints(cell) == (Checkpoint("org/model", "abc"), Checkpoint("org/draft"))
    assert backend_for(cell).requested(cell).draft_length == 3
    placed = " ".join(launch_of(cell, weights=WEIGHTS).argv)
    assert "/weights/draft" in placed
    assert "org/draft" not in placed
    assert "org/draft" in " ".join(launch_of(cell).argv)


@pytest.mark.parametrize(
    ("backend", "variable"),
    [
        ("vllm", "VLLM_ENGINE_READY_TIMEOUT_S"),
        ("sglang", "SGLANG_WARMUP_TIMEOUT"),
    ],
)
def test_the_engines_own_start_limit_is_raised_but_never_lowered_or_overridden(backend, variable):
    assert launch_of(make_cell(backend, timeouts={"start": 9000})).env[variable] == "9000"
    assert variable not in launch_of(make_cell(backend, timeouts={"start": 30})).env
    assert launch_of(make_cell(backend, env={variable: "77"})).env[variable] == "77"


def test_atom_gets_no_start_limit_and_as_long_for_a_trace_as_the_harness_waits():
    cell = make_cell("atom", timeouts={"start": 9000})
    assert launch_of(cell).env == {}
    assert launch_of(cell, profile_dir="/traces").env == {"ATOM_PROFILER_TIMEOUT": "3600"}


@gpu_engines
def test_the_profiler_is_set_up_only_when_asked_for(backend):
    cell = make_cell(backend)
    assert "prof" not in repr(launch_of(cell)).lower()
    launch, flags = launch_of(cell, profile_dir="/traces"), parsed(cell, profile_dir="/traces")
    folder = {
        "vllm": flags.get("profiler_config", {}).get("torch_profiler_dir"),
        "sglang": launch.env.get("SGLANG_TORCH_PROFILER_DIR"),
        "atom": flags.get("torch_profiler_dir"),
    }
    assert folder[backend] == "/traces"


FLAGS = [
    *(flag for args in DRAFTS.values() for flag in args),
    "--kv-transfer-config",
    "--max-model-len",
    "-tp",
]
VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=4),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["model", "num_speculative_tokens", "kv_connector_extra_config"]), inner
        )
    ),
    max_leaves=4,
)


@given(
    backend=st.sampled_from(list(BACKENDS)),
    args=st.dictionaries(st.sampled_from(FLAGS), VALUES, max_size=3),
    tier=st.sampled_from(["vllm-simple", "lmcache", "hicache"]),
)
def test_any_value_gives_a_violation_or_a_launch(backend, args, tier):
    cell = make_cell(backend, args=args, offload={"tier": tier, "gb": 64})
    assert rule_problems(cell) or all(isinstance(word, str) for word in launch_of(cell).argv)


def test_atom_gets_a_port_of_its_own_beside_the_http_one():
    assert after(launch_of(make_cell("atom")).argv, "--port") == "9001"
    assert broken(make_cell("atom", args={"--server_port": 8000})) == ["owned_flag"]


def test_sglang_always_exports_metrics_once():
    for args in ({}, {"--enable-metrics": True}):
        assert launch_of(make_cell("sglang", args=args)).argv.count("--enable-metrics") == 1


def test_sglang_fetches_a_draft_at_its_revision():
    cell = make_cell("sglang", args=DRAFTS["sglang"] | {"--speculative-draft-model-revision": "d0d8"})
    assert backend_for(cell).checkpoints(cell)[1] == Checkpoint("org/draft", "d0d8")


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
def test_the_revision_is_passed_only_with_a_hub_id(backend):
    cell = make_cell(backend, model={"revision": "abc"})
    assert after(launch_of(cell).argv, "--revision") == "abc"
    assert "--revision" not in launch_of(cell, weights=WEIGHTS).argv
    assert broken(make_cell(backend, args={"--revision": "other"})) == ["owned_flag"]


@pytest.mark.parametrize(
    "args",
    [
        {"--speculative_config": '{"model": "org/draft", "method": "eagle"}'},
        {"--speculative-config.model": "org/draft", "--speculative-config.method": "eagle"},
    ],
)
def test_vllm_finds_a_draft_in_a_json_string_or_in_dotted_keys(args):
    argv = launch_of(make_cell(args=args), weights=WEIGHTS).argv
    assert json_after(argv, argv[-2]) == {"model": "/weights/draft", "method": "eagle"}


def test_vllm_downloads_nothing_for_an_ngram_draft():
    cell = make_cell(args={"--speculative-config": {"model": "ngram"}})
    assert backend_for(cell).checkpoints(cell) == (Checkpoint("org/model"),)


def test_a_custom_command_has_only_its_three_names_filled_in():
    command = ["run", "{host}:{port}", '{"a": {port}}', "{other}", "{model}"]
    cell = make_cell("custom", model={"repo": "a{port}"}, command=command, args={"--port": 1})
    assert launch_of(cell).argv == (
        "run",
        "127.0.0.1:9000",
        '{"a": 9000}',
        "{other}",
        "a{port}",
        "--port",
        "1",
    )
    assert backend_for(cell).checkpoints(cell) == ()


def test_transformers_gets_an_exact_length_through_its_generation_config():
    dialect = registry.backend("transformers").dialect
    assert dialect.exact_length(7) == {"generation_config": '{"min_new_tokens": 7}'}
    assert "ignore_eos" in dialect.unsupported


def test_a_custom_cells_args_and_env_are_filled_in_like_its_command():
    cell = make_cell("custom", command=["serve"], args={"--port": "{port}"}, env={"URL": "{host}:{port}"})
    launch = launch_of(cell)
    assert (launch.argv, launch.env) == (("serve", "--port", "9000"), {"URL": "127.0.0.1:9000"})


@pytest.mark.parametrize("backend", [Vllm(), Sglang()])
def test_a_fixed_length_reply_of_special_tokens_still_has_text(backend):
    assert backend.dialect.exact_length(8) == {"ignore_eos": True, "skip_special_tokens": False}
