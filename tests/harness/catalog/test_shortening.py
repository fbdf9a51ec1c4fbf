import pytest

from servegate.catalog.dump import to_yaml

CELLS = """
full: {backend: vllm, accuracy: {g: {threshold: 0.9}}}
short: {extends: full, accuracy: {g: {limit: 50}}}
heir: {extends: short, accuracy: {g: {shots: 1}}}
longer: {extends: heir, accuracy: {g: {limit: 60}}}
whole: {extends: short, accuracy: {g: {limit: null}}}
retuned: {extends: short, accuracy: {g: {threshold: 0.8}}}
own: {extends: full, accuracy: {g: {limit: 100, threshold: 0.8}}}
sweep: {extends: own, for_each: {n: [50, 100, 200]}, accuracy: {g: {limit: "{n}"}}}
back: {extends: sweep_n50, accuracy: {g: {limit: 100}}}
pattern: {abstract: true, backend: vllm, accuracy: {g: {limit: "{n}", threshold: 0.9}}}
filled: {extends: pattern, for_each: {n: [5, 20]}, accuracy: {g: {limit: 10}}}
unfilled: {extends: pattern, accuracy: {g: {limit: 10}}}
"""
SHORTENED = {"short", "heir", "longer", "sweep_n50", "filled_n20"}


def shortened(entries):
    return {key.removeprefix("m-") for key, entry in entries.items() if entry.cell.accuracy["g"].shortened}


def test_a_threshold_keeps_its_limit_through_extends_and_when_written_out(cells, load):
    entries = cells(CELLS)
    assert shortened(entries) == SHORTENED
    assert shortened(load(to_yaml([entry.cell for entry in entries.values()])).entries) == SHORTENED


@pytest.mark.parametrize(
    ("key", "sets", "expected"),
    [
        ("full", ["accuracy.g.limit=100"], True),
        ("full", ["accuracy.g={limit: 100}"], True),
        ("short", ["accuracy.g.limit=100"], True),
        ("own", ["accuracy.g.limit=99"], True),
        ("own", ["accuracy.g.limit=100"], False),
        ("full", ["accuracy.g.threshold=0.5", "accuracy.g.limit=9"], False),
    ],
)
def test_and_on_the_command_line(cells, key, sets, expected):
    assert (key in shortened(cells(CELLS, *sets))) is expected
