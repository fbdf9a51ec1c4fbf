import json

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from servegate.catalog.dump import definition, from_definition, to_yaml
from servegate.catalog.load import load_catalog
from servegate.errors import InputError

TEXT = st.sampled_from(["on", "null", "", "1.10", "0123", "1", "true", "~", ".5", "a: b", "1e3"]) | st.text(
    st.characters(codec="utf-8", exclude_characters="\0"), max_size=8
)
NUMBERS = st.integers(-(10**9), 10**9) | st.floats(allow_nan=False, allow_infinity=False)
JSON = st.dictionaries(st.sampled_from("abc"), TEXT | NUMBERS | st.booleans() | st.none() | st.lists(TEXT))


def test_the_bundled_cells_survive_yaml_and_json(load):
    cells = [entry.cell for entry in load_catalog().entries.values() if entry.cell]
    stored = [definition(cell) for cell in cells]
    assert [definition(entry.cell) for entry in load(to_yaml(cells).encode()).entries.values()] == stored
    restored = [from_definition(json.loads(json.dumps(one))) for one in stored]
    assert restored == [cell.model_copy(update={"file": None, "line": None}) for cell in cells]


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(TEXT | NUMBERS | JSON | st.lists(TEXT, min_size=1), TEXT)
def test_any_flag_and_variable_survives_yaml(load, cell, flag, variable):
    original = cell().model_copy(update={"args": {"--x": flag}, "env": {"X": variable}})
    again = load(to_yaml([original]).encode()).entries["m-a"].cell
    assert json.dumps(definition(again)) == json.dumps(definition(original))


def test_a_definition_from_a_later_release_is_read_or_refused_in_one_line(cell):
    stored = definition(cell())
    assert definition(from_definition(stored | {"novelty": 1})) == stored
    with pytest.raises(InputError, match=r"cannot be read by this servegate: runtime: [^\n]*$"):
        from_definition(stored | {"runtime": "novelty"})


def test_an_architecture_with_no_gpus_survives_the_round_trip(cell, load):
    written = cell("gpus: {count: 0, arch: gfx950}")
    assert load(to_yaml([written])).entries["m-a"].cell.gpus == written.gpus
