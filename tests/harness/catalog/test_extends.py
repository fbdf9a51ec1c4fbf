import pytest

from servegate.catalog.load import load_catalog


def test_maps_merge_lists_replace_and_null_removes_along_a_chain(cells):
    cell = cells("""
        c: {extends: b, gpus: 4, accuracy: {gsm8k: {limit: 5}}}
        b: {extends: a, tags: [y], args: {--gone: null, --json: {k: 2}}, perf: null}
        a:
          backend: vllm
          tags: [x]
          gpus: {count: 8, arch: gfx950}
          args: --gone --json '{"j":1,"k":1}'
          accuracy: {gsm8k: {shots: 5}}
          perf: {p: {input: 1, output: 1}}
    """)["c"].cell
    assert (cell.tags, cell.args, cell.perf) == (("y",), {"--json": {"j": 1, "k": 2}}, {})
    assert (cell.gpus.count, cell.gpus.arch) == (4, ("gfx950",))
    assert (cell.accuracy["gsm8k"].shots, cell.accuracy["gsm8k"].limit) == (5, 5)


def test_dashes_and_underscores_spell_one_flag(cells):
    loaded = cells("""
        a: {backend: atom, args: {--kv_cache_dtype: fp8, --a-b: 1}}
        b: {extends: a, args: {--kv-cache-dtype: bf16, --a_b: null}}
    """)
    assert loaded["b"].cell.args == {"--kv_cache_dtype": "bf16"}


def test_an_abstract_base_is_no_cell_and_its_children_are(cells):
    loaded = cells("base: {abstract: true, gpus: 2}\na: {extends: base, backend: vllm}")
    assert list(loaded) == ["a"]
    assert loaded["a"].cell.gpus.count == 2


def test_a_cycle_is_one_line_on_each_cell_in_it(cells):
    loaded = cells("a: {extends: b}\nb: {extends: a}\nc: {extends: c}\nok: {backend: vllm}")
    for key in "ab":
        assert list(map(str, loaded[key].problems)) == [
            "c.yaml:4: extends: goes in a circle: m-a -> m-b -> m-a"
        ]
    assert "m-c -> m-c" in str(loaded["c"].problems[0])
    assert loaded["ok"].cell


def test_an_unknown_base_gets_a_suggestion(cells):
    [problem] = cells("vllm: {backend: vllm}\nb: {extends: vlm}")["b"].problems
    assert str(problem) == "c.yaml:4: extends: no cell 'vlm'; did you mean 'vllm'?"


@pytest.mark.parametrize("fields", ["args: [--a]", "args: {--a: 1}, args: {--b: 1}", "args: oops"])
def test_a_mistake_in_a_base_is_not_hidden_by_merging_over_it(cells, fields):
    loaded = cells(f"a: {{abstract: true, backend: vllm, {fields}}}\nb: {{extends: a, args: {{--c: 1}}}}")
    assert [(problem.place.line, problem.path) for problem in loaded["b"].problems] == [(3, ("args",))]


def test_for_each_makes_a_cell_for_each_value(cells):
    loaded = cells("""
        a:
          backend: custom
          for_each: {c: [8, 100]}
          command: [serve, "{port}"]
          args:
            --running: "{c}"
            --graph: "{min(2*c, 128)}"
            --json: {size: "{c // 4}"}
            --text: '{"c": {c}} ${c}'
          env: {N: "n{c+1}"}
          perf: {p: {input: 1, output: 1, concurrency: ["{c}"], at_least: {total_tok_s: {"{c}": "{1.5*c}"}}}}
    """)
    assert list(loaded) == ["a_c8", "a_c100"]
    cell = loaded["a_c8"].cell
    assert cell.args == {"--running": 8, "--graph": 16, "--json": {"size": 2}, "--text": '{"c": 8} ${c}'}
    assert (cell.env, cell.command) == ({"N": "n9"}, ("serve", "{port}"))
    assert (cell.perf["p"].concurrency, cell.perf["p"].at_least) == ((8,), {"total_tok_s": {8: 12}})
    assert loaded["a_c100"].cell.args["--graph"] == 128


def test_for_each_is_inherited_and_one_of_its_cells_can_be_extended(cells):
    loaded = cells("""
        a: {backend: vllm, for_each: {c: [1, 2]}, args: "--n {c}"}
        b: {extends: a, for_each: {c: [3], kv: [fp8]}}
        one: {extends: m-a_c2}
    """)
    assert {key: one.cell.args["--n"] for key, one in loaded.items()} == {
        "a_c1": 1,
        "a_c2": 2,
        "b_c3_kvfp8": 3,
        "one": 2,
    }


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("for_each: [1, 2]", "expected a map"),
        ("for_each: {c: [1, 1]}", "distinct"),
        ("for_each: {c: []}", "needs a list"),
        ("for_each: {port: [1]}", "cannot name a value"),
        ("for_each: {c: [1]}, args: {--a: {c}}", 'write "{c}"'),
        ('for_each: {c: [1]}, args: {--a: "{c/0}"}', "division by zero"),
        ('for_each: {c: [1]}, args: {--a: "{c**99}"}', "takes only"),
        ('for_each: {c: [1]}, args: {--a: "{exit(c)}"}', "takes only"),
        ('for_each: {c: [1]}, args: {--a: "{c*d}"}', "'d' is not in for_each"),
    ],
)
def test_a_bad_for_each_breaks_its_cell(cells, fields, message):
    [entry] = cells(f"a: {{backend: vllm, {fields}}}").values()
    [problem] = entry.problems
    assert message in problem.message


def test_a_misspelt_removal_is_refused(cells):
    loaded = cells("""
        a: {backend: vllm, args: {--kv-cache-dtype: fp8}}
        b: {extends: a, args: {--kv-cach-dtype: null}}
        c: {extends: a, args: {--kv_cache_dtype: null, --never-there: null}}
    """)
    [problem] = loaded["b"].problems
    assert str(problem).endswith("null removes nothing here; did you mean '--kv-cache-dtype'?")
    assert loaded["c"].cell.args == {}


def test_a_checkpoints_facts_are_inherited_with_its_repo_alone(load):
    entries = load("""
        model: {name: a, repo: org/m, revision: abc, hybrid: true, precision: {p: {reason: why}}}
        cells: {x: {backend: vllm}}
        ---
        model: {name: same, repo: org/m, hybrid: false}
        cells: {x: {extends: a-x}}
        ---
        model: {name: other, repo: org/other}
        cells: {x: {extends: a-x}}
    """).entries
    same, other = entries["same-x"].cell.model, entries["other-x"].cell.model
    assert (same.name, same.revision, same.hybrid, list(same.precision)) == ("same", "abc", False, ["p"])
    assert (other.revision, other.hybrid, other.precision) == (None, False, {})


def test_an_inherited_path_stays_beside_the_file_that_holds_it(tmp_path):
    base, child = tmp_path / "base", tmp_path / "child"
    for path in (base / "traces", base / "gsm8k", child / "traces"):
        path.mkdir(parents=True)
    (base / "Dockerfile").touch()
    (base / "aiter.whl").touch()
    (base / "b.yaml").write_text(
        "model: {name: b, repo: r}\ncells:\n  x:\n    backend: vllm\n"
        "    overlay: {dockerfile: Dockerfile, inputs: {wheel: '*.whl'}}\n"
        "    accuracy: {a: {task: gsm8k}}\n    perf: {p: {traces: traces}}\n"
    )
    (child / "c.yaml").write_text(
        "model: {name: c, repo: r}\ncells:\n  x: {extends: b-x, perf: {own: {traces: traces}}}\n"
    )
    cell = load_catalog([base, child], bundled=False).entries["c-x"].cell
    assert cell.locate(cell.perf["p"].traces) == base / "traces"
    assert cell.locate(cell.perf["own"].traces) == child / "traces"
    assert cell.locate(cell.overlay.dockerfile) == base / "Dockerfile"
    assert cell.overlay.inputs["wheel"].path == "../base/*.whl"
    assert cell.accuracy["a"].task == "gsm8k"
