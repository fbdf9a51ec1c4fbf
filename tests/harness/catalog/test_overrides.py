import pytest

from servegate.catalog.load import require_applied
from servegate.errors import InputError

FIELDS = """
    args: {--max_num_seqs: 8, --json: {a: 1}, --gone: true}
    accuracy: {gsm8k: {shots: 5}}
    perf:
      8k1k: {input: 8, output: 8, concurrency: [1, 8, 32], at_least: {total_tok_s: {1: 2, 32: 3}}}
"""
TWO = "a: {backend: vllm, accuracy: {gsm8k: {}}}\nb: {backend: vllm, perf: {p: {input: 1, output: 1}}}"


def test_any_field_can_be_set(entry):
    sets = ["accuracy.gsm8k.limit=50", "image=r/i:1@sha256:0", "perf=null", "gpus=2", "timeouts.start=5"]
    loaded = entry(FIELDS, *sets, 'env.J={"a": 1} #x', "env.E=")
    cell = loaded.cell
    assert (cell.accuracy["gsm8k"].limit, cell.accuracy["gsm8k"].shots) == (50, 5)
    assert (cell.image, cell.perf, cell.gpus.count, cell.timeouts.start) == ("r/i:1@sha256:0", {}, 2, 5)
    assert cell.env == {"J": '{"a": 1} #x', "E": ""}
    assert loaded.overridden[:2] == ("accuracy.gsm8k.limit", "image")


def test_flags_can_be_set_removed_and_reached_into(cell):
    sets = [
        "args.--max-num-seqs=64",
        "args.--gone=null",
        "args.--json.b=true",
        "args.--other.mode=3",
        "args=--x=a=b",
    ]
    args = cell(FIELDS, *sets).args
    assert args == {"--max_num_seqs": 64, "--json": {"a": 1, "b": True}, "--other.mode": 3, "--x": "a=b"}


@pytest.mark.parametrize(("points", "limits"), [("[1,8]", {"total_tok_s": {1: 2}}), ("8", {})])
def test_narrowing_the_concurrency_drops_the_leftover_limits(cell, points, limits):
    assert cell(FIELDS, f"perf.8k1k.concurrency={points}").perf["8k1k"].at_least == limits


def test_it_comes_after_extends_and_for_each(cells):
    loaded = cells(
        'a: {backend: vllm, for_each: {c: [1]}, gpus: "{c}"}\nb: {extends: a, gpus: 3}', "gpus.count=7"
    )
    assert [one.cell.gpus.count for one in loaded.values()] == [7, 7]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("limit", "takes KEY=VALUE"),
        ("=1", "takes KEY=VALUE"),
        ("image=", "has no value"),
        ("acuracy.gsm8k.limit=5", "did you mean 'accuracy'"),
        ("accuracy.gsm8k.limt=5", "did you mean 'limit'"),
        ("perf.p.osl=5", "did you mean 'output'"),
        ("perf.p.duraton=5", "did you mean 'duration'"),
        ("image.tag=5", "image has no keys"),
        ("perf.p.concurrency=[1,", "not valid YAML"),
        ("model.name=x", "only a catalog file"),
        ("env.HF_TOKEN=hunter2", "looks like a secret"),
        ("args=--api-key hunter2", "looks like a secret"),
    ],
)
def test_a_malformed_set_is_an_input_error(entry, text, message):
    with pytest.raises(InputError, match=message) as caught:
        entry("", text)
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize(
    "text",
    ["accuracy.gsm8k.limit=many", "perf.8k1k.at_least.total_tok_s.4=1", "backend=custom", "args.--a=false"],
)
def test_a_wrong_value_breaks_the_cell_and_names_the_option(problem, text):
    assert "--cell-set" in problem(FIELDS, text)


def test_no_half_entry_is_made_in_a_cell_that_lacks_the_thing(cells):
    loaded = cells(TWO, "accuracy.gsm8k.limit=5", "perf.p.duration=9", "offload.gb=1")
    assert [(one.overridden, one.problems) for one in loaded.values()] == [
        (("accuracy.gsm8k.limit",), []),
        ((), []),
    ]
    assert loaded["b"].cell.accuracy == {}


def test_a_whole_map_adds_an_entry(cells):
    added = cells(TWO, "accuracy.gsm8k={limit: 5}")["b"]
    assert added.cell.accuracy["gsm8k"].limit == 5
    assert "accuracy.gsm8k.limit" in added.overridden


@pytest.mark.parametrize("text", ["accuracy.gsm8.limit=5", "accuracy.gsm8=null"])
def test_a_set_that_reaches_no_selected_cell_is_refused(cells, text):
    with pytest.raises(InputError, match=r"no selected cell has accuracy\.gsm8; did you mean 'gsm8k'"):
        require_applied([text], list(cells(TWO, text).values()))


def test_one_selected_cell_is_enough_for_a_set(cells):
    sets = ["accuracy.gsm8k.limit=5", "perf=null"]
    loaded = cells(TWO, *sets)
    require_applied(sets, list(loaded.values()))
    with pytest.raises(InputError):
        require_applied(sets, [loaded["b"]])
