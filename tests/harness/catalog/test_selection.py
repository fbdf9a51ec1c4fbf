import subprocess
import sys

import pytest

from servegate.catalog.names import positive_names
from servegate.errors import InputError
from servegate.runner.selection import named, suggestions


@pytest.fixture
def catalog(load):
    return load("""
        model: {name: kimi_k3, repo: r}
        cells:
          vllm: {backend: vllm, tags: [nightly]}
          sglang: {backend: sglang, typo: 1}
          vllm_agent: {backend: vllm, tags: [offload], perf: {t: {traces: t}}}
    """)


@pytest.mark.parametrize(
    ("markexpr", "names"),
    [
        ("", set()),
        ("a and not b or c", {"a", "c"}),
        ("not not a", {"a"}),
        ("not (a or not (b and c)) and d", {"b", "c", "d"}),
        ("not(a)and notable", {"notable"}),
        ("not a(x='b) c') and d", {"d"}),
        (")) a ((", {"a"}),
    ],
)
def test_a_name_counts_under_an_even_number_of_nots(markexpr, names):
    assert positive_names(markexpr) == names


@pytest.mark.parametrize(
    ("markexpr", "cells", "keys"),
    [
        ("", [], []),
        ("accuracy or vllm", [], []),
        ("not other", [], []),
        ("not kimi_k3", [], []),
        ("agentic", [], []),
        ("kimi_k3", [], ["vllm", "sglang"]),
        ("nightly and perf", [], ["vllm"]),
        ("kimi_k3 and not agentic", [], ["vllm", "sglang"]),
        ("offload and agentic", [], ["vllm_agent"]),
        ("", ["kimi_k3-vllm*", "Kimi_K3-vLLM"], ["vllm", "vllm_agent"]),
    ],
)
def test_cells_are_opt_in(catalog, markexpr, cells, keys):
    assert [one.id for one in named(catalog, cells=cells, markexpr=markexpr)] == [
        f"kimi_k3-{key}" for key in keys
    ]


@pytest.mark.parametrize(
    ("pattern", "advice"), [("kimi_k3-vlm", "'kimi_k3-vllm'"), ("kimi_k3", r"'kimi_k3\*'")]
)
def test_a_cell_that_matches_nothing_gets_a_suggestion(catalog, pattern, advice):
    with pytest.raises(InputError, match=f"matches no cell; did you mean {advice}"):
        named(catalog, cells=["kimi_k3-vllm", pattern], markexpr="")


@pytest.mark.parametrize(
    ("markexpr", "advice"),
    [
        ("kimi_k33", "did you mean 'kimi_k3'?"),
        ("kimi_k3 and not acuracy", "did you mean 'accuracy'?"),
        ("kimi_k3-vllm", "--cell=kimi_k3-vllm"),
        ("offload", "and agentic"),
        ("vllm", "the models are kimi_k3"),
    ],
)
def test_a_marker_that_misses_gets_a_suggestion(catalog, markexpr, advice):
    [line] = suggestions(catalog, markexpr)
    assert advice in line


def test_a_good_expression_and_a_users_own_marker_get_none(catalog):
    assert suggestions(catalog, "kimi_k3 and vllm") == suggestions(catalog, "database") == []


def test_reading_an_expression_imports_nothing_slow():
    code = "import sys, servegate.catalog.names; print({'pydantic', 'ruamel'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True, timeout=120) == "set()\n"
