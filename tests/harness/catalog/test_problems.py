import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

P = "perf: {p: {input: 8, output: 8, %s}}"


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ("imgae: x", "imgae: unknown key; did you mean 'image'?"),
        ("extend: x", "extend: unknown key; did you mean 'extends'?"),
        ("runtime: dokcer", "runtime: unknown value 'dokcer'; did you mean 'docker'?"),
        ("gpus: true", "gpus.count: expected a whole number, not 'true'"),
        ("gpus: -1", "gpus.count: must be greater than or equal to 0"),
        ("memory_gb: nan", "memory_gb: must be a finite number"),
        ("env: {A: [1]}", "env.A: expected text, not a list"),
        ("env: {A B: 1}", "env.A B: is not a variable's name"),
        ("env: {A: *nowhere}", "env.A: no anchor 'nowhere'"),
        ("env: {A: !!binary aGk=}", "env.A: YAML tags are not supported"),
        ('env: {A: "\\0"}', "env.A: holds a NUL"),
        (
            "args: {--a: false}",
            "args.--a: false is ambiguous; write null to leave it out, or the engine's --no-",
        ),
        ("args: {--a}", "args.--a: has no value; write true for a bare flag"),
        ("args: {max-num-seqs: 1}", "args.max-num-seqs: is not a flag; write --max-num-seqs"),
        ("args: {--a-b: 1, --a_b: 2}", "args.--a-b: repeated key"),
        ("tags: [day-0]", "tags.0: 'day-0' may hold only a-z, 0-9 and _; write 'day_0'"),
        ("tags: [skip]", "tags.0: 'skip' already means something"),
        ("tags: [perf]", "tags.0: 'perf' already means something"),
        ("offload: lmcache", "offload: needs exactly one budget"),
        ("offload: {tier: lmcache, gb: 1, dram_share: 0.5}", "offload: needs exactly one budget"),
        ("accuracy: {../up: {task: gsm8k}}", "accuracy.../up: names a folder"),
        (
            "accuracy: {g: {threshold: 93}}",
            "accuracy.g.threshold: is a fraction from 0 to 1, not a percentage; write 0.93",
        ),
        ("accuracy: {g: {threshold: }}", "accuracy.g.threshold: has no value"),
        *(
            (
                f"accuracy: {{g: {{gen_kwargs: {{{key}: 2}}}}}}",
                f"accuracy.g.gen_kwargs.{key}: cannot be set here",
            )
            for key in ("max_tokens", "n", "stop", "until", "stream_options")
        ),
        ("perf: {p: {input: 1000000000, output: 1}}", "perf.p.input: 1,000,000,000 is more than"),
        ("perf: {p: {input: 8, output: {min: 1, max: 1000000000}}}", "perf.p.output: 1,000,000,000 is more"),
        ("perf: {p: {input: 8, output: 1, requests: 1000000000}}", "perf.p.requests: 1,000,000,000 is more"),
        ("perf: {p: {input: 8, output: 1, warmup: 1000000000}}", "perf.p.warmup: 1,000,000,000 is more"),
        ("perf: {p: {traces: t, concurrency: [1, 1000000000]}}", "perf.p.concurrency: 1,000,000,000 is more"),
        (
            "perf: {p: {input: 10000000, output: 1, concurrency: 10000}}",
            "perf.p.concurrency: puts 100,000,000,000",
        ),
        ("accuracy: {g: {gen_kwargs: {stream: true}}}", "accuracy.g.gen_kwargs.stream: cannot be set here"),
        ("perf: {p: {output: 8}}", "perf.p.input: is required"),
        ("perf: {p: {inptu: 8, output: 8}}", "perf.p.inptu: unknown key; did you mean 'input'?"),
        ("perf: {p: {input: x, output: 8}}", "perf.p.input: expected a whole number"),
        ("perf: {p: {traces: t, duration: 0}}", "perf.p.duration: must be greater than 0"),
        ("perf: {p: {input: {min: 9, max: 8}, output: 8}}", "perf.p.input: min (9) is above max (8)"),
        (P % "shared_prefix: 8", "perf.p.shared_prefix: is part of input"),
        (P % "concurrency: [2, 2]", "perf.p.concurrency: 2 is listed twice"),
        (P % "concurrency: []", "perf.p.concurrency: needs at least one"),
        (
            P % "at_most: {mean_ttft: 1}",
            "perf.p.at_most.mean_ttft: unknown metric; did you mean 'mean_ttft_ms'?",
        ),
        (P % "at_least: {total_tok_s: {8: 1}}", "perf.p.at_least.total_tok_s.8: is not in concurrency [1]"),
        (P % "at_most: {error_rate: 5}", "perf.p.at_most.error_rate: is a fraction"),
    ],
)
def test_a_mistake_is_one_line_with_file_line_and_field(problem, fields, expected):
    assert problem(fields).startswith(f"c.yaml:5: {expected}")


def test_the_custom_backend_needs_a_command(cells):
    assert [problem.path for problem in cells("a: {backend: custom}")["a"].problems] == [("command",)]


@pytest.mark.parametrize(
    "fields",
    [
        "env: {HF_TOKEN: hunter2}",
        "env: {OPENAI_API_KEY: hunter2}",
        "env: {ACME_TOKEN: hunter2}",
        "args: {--api-key: hunter2}",
        "args: --hf-token=hunter2",
        "command: [serve, --api-key, hunter2]",
        "overlay: {dockerfile: d, args: {GITHUB_TOKEN: hunter2}}",
    ],
)
def test_a_secret_is_refused_and_not_repeated(problem, fields):
    message = problem(fields, *(["backend=custom"] if fields.startswith("command") else []))
    assert "`secrets` in servegate.toml" in message
    assert "hunter2" not in message


@pytest.mark.parametrize(
    "fields", ["env: {HF_TOKEN=hunter2}", "args: HF_TOKEN=hunter2 vllm", "env: {HF_TOKEN: 'hunter2}"]
)
def test_a_malformed_secret_is_not_repeated(problem, fields):
    assert "hunter2" not in problem(fields)


def test_settings_that_mention_tokens_are_no_secrets(cell):
    loaded = cell("""
        args: {--max-tokens: 5, --tokenizer: t, --eos-token: x, --hf-token: true}
        env: {TOKENIZERS_PARALLELISM: false, SGLANG_SIMULATE_ACC_TOKEN_MODE: real, USE_FP8_PER_TOKEN: 1}
    """)
    assert (len(loaded.args), len(loaded.env)) == (4, 3)


@pytest.mark.parametrize(
    "line",
    [
        "imgae: x",
        "gpus: many",
        "backend: vllm",
        "extends: nothing",
        "args: {--a: 1",
        'note: "open',
        "\timage: x",
        " image: x: y",
    ],
)
def test_a_broken_cell_keeps_its_markers_and_stops_no_other(load, line):
    text = f"""\
model:
  name: m
  repo: r
cells:
  before: {{backend: vllm, env: &env {{A: 1}}}}
  broken:
    backend: vllm
    tags: [nightly]
    {line}
  after:
    backend: sglang
    env: *env
---
model: {{name: other, repo: r}}
cells: {{a: {{extends: m-after}}}}
"""
    entries = load(text.encode()).entries
    assert [one.id for one in entries.values() if one.cell] == ["m-before", "m-after", "other-a"]
    assert entries["m-broken"].markers == ("m", "vllm", "nightly")
    assert [problem.place.line for problem in entries["m-broken"].problems] == [9]
    assert entries["m-after"].line == 10


def test_a_repeated_cell_key_breaks_only_that_cell(cells):
    loaded = cells("a: {backend: vllm}\nb: {backend: vllm}\na: {backend: atom}")
    assert str(loaded["a"].problems[0]) == "c.yaml:5: cells.a: repeated key (first at c.yaml:3); keep one"
    assert loaded["b"].cell


def test_a_tab_is_named(load):
    entries = load(b"model: {name: m, repo: r}\ncells:\n  a:\n\tbackend: vllm\n").entries
    assert str(entries["m-a"].problems[0]).startswith("c.yaml:4: cells.a: not valid YAML: a tab")


@pytest.mark.parametrize(
    ("text", "cell_id", "message"),
    [
        (b"model: {name: m, repo: r\ncells:\n  a: {backend: vllm}", "m-a", "not valid YAML"),
        (b"model:\n  name: m\n repo: r\n", "m-unreadable", "not valid YAML"),
        (b"model: {name: m, repo: r}\ncell: {a: {}}", "m-unreadable", "did you mean 'cells'?"),
        (b"model: {name: m}\ncells: {a: {backend: vllm}}", "m-a", "model.repo: is required"),
        (b"schema: 2\nmodel: {name: m}\ncells: {a: {}}", "m-a", "upgrade servegate"),
        (b"model: {name: m}\ncells: {a: {}}\nmodel: {name: n}", "m-a", "put --- between"),
        (b"model: {name: ../../x, repo: r}\ncells: {a: {backend: vllm}}", "x-a", "may hold only"),
        (b"model: {name: m, repo: r}\ncells: {../a: {backend: vllm}}", "m-a", "may hold only"),
        (b"model: {name: vllm, repo: r}\ncells: {a: {backend: vllm}}", "vllm-a", "already means"),
        (b"cells: {a: {backend: vllm}}", "c-a", "model: is required"),
        (b"- a list", "c-unreadable", "expected a map"),
        (b"#\n# caf\xe9\n", "c-unreadable", "c.yaml:2: is not UTF-8"),
    ],
)
def test_a_broken_document_leaves_something_to_select(load, text, cell_id, message):
    [entry] = load(text).entries.values()
    assert (entry.id, entry.cell) == (cell_id, None)
    assert message in str(entry.problems[0])


SAMPLE = """\
model: {name: m, repo: r}
cells:
  a: &a
    backend: vllm
    args: --x '{"k": 1}' -n 2
    for_each: {c: [1, 2]}
    perf:
      p: {input: {min: 1, max: 2}, output: 1, concurrency: "{2*c}", at_least: {total_tok_s: 1}}
  b: {<<: *a, extends: a_c1, accuracy: {gsm8k: {threshold: 0.5}}}
"""
PIECES = [*"{}[]:,-#&*!|>'\"%?\t\n \\", "", "\n---\n", "null", "\n...\n"]


@settings(max_examples=200, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.integers(0, len(SAMPLE)), st.integers(0, 12), st.sampled_from(PIECES))
def test_a_slip_of_the_hand_gives_cells_or_problems_and_never_an_exception(load, at, cut, piece):
    catalog = load((SAMPLE[:at] + piece + SAMPLE[at + cut :]).encode(), "perf.p.concurrency=3")
    assert catalog.entries
    assert all(bool(entry.cell) != bool(entry.problems) for entry in catalog.entries.values())
