import re
from pathlib import Path

import pytest

from servegate import bundled
from servegate.catalog.load import load_catalog
from servegate.errors import InputError
from servegate.gates.perf.spec import FixedLength, Range
from servegate.gates.traces.spec import Traces

ONE = "model: {name: m, repo: r}\ncells:\n  a: {backend: vllm, image: one}\n"


def test_every_bundled_cell_loads():
    catalog = load_catalog()
    assert catalog.entries
    assert [str(problem) for entry in catalog.entries.values() for problem in entry.problems] == []
    assert catalog.problems == []


def test_the_manuals_examples_load(load):
    manual = (bundled.ROOT / "docs" / "catalog.md").read_text()
    entries = load("---\n".join(re.findall(r"```yaml\n(.*?)```", manual, re.DOTALL))).entries
    assert [str(problem) for entry in entries.values() for problem in entry.problems] == []
    assert entries["my_model-vllm_fp8kv"].cell.args["--max-num-seqs"] == 128


def test_an_entry_knows_its_markers_and_its_place(entry, tmp_path):
    loaded = entry("tags: [nightly]\nargs:\n  --a: 1\n")
    assert (loaded.id, loaded.markers) == ("m-a", ("m", "vllm", "nightly"))
    assert (loaded.cell.file, loaded.cell.line) == (tmp_path / "c.yaml", 3)
    assert str(loaded.problem(("args", "--a"), "no")) == "c.yaml:7: args.--a: no"
    assert loaded.problem(("args", "--absent"), "no").place.line == 6


def test_shorthands_mean_their_long_forms(cell):
    short = cell(
        """
        gpus: 8
        tags: t
        offload: none
        overlay: {dockerfile: d, inputs: {source: ./src}}
        command: python3 'my server.py' --port {port}
        accuracy: {gsm8k: {stop: END}}
        perf: {p: {input: 8, output: 8, concurrency: 4}}
    """,
        "backend=custom",
    )
    assert short == cell(
        """
        gpus: {count: 8}
        tags: [t]
        offload: {tier: none}
        overlay: {dockerfile: d, inputs: {source: {path: ./src}}}
        command: [python3, my server.py, --port, "{port}"]
        accuracy: {gsm8k: {task: gsm8k, stop: [END]}}
        perf: {p: {input: 8, output: 8, concurrency: [4]}}
    """,
        "backend=custom",
    )
    assert cell("overlay: lmcache").overlay.dockerfile == "lmcache"


def test_traces_tell_workloads_apart(entry):
    loaded = entry("perf: {a: {traces: t.jsonl}, b: {input: {min: 1, max: 9}, output: 2}}")
    assert loaded.cell.perf == {
        "a": Traces(traces="t.jsonl"),
        "b": FixedLength(input=Range(min=1, max=9), output=2),
    }
    assert loaded.agentic


def test_source_is_allowed_at_every_level(load):
    cell = (
        load("""
        source: top
        model: {name: m, repo: r}
        cells:
          source: all
          a:
            backend: vllm
            source: cell
            args: {source: flags, --a: 1}
            gpus: {source: gpus}
            perf:
              source: sweep
              p: {input: 1, output: 1, at_least: {source: floors, total_tok_s: {source: one, 1: 5}}}
    """)
        .entries["m-a"]
        .cell
    )
    assert (cell.model.source, cell.source, cell.gpus.source) == ("top", "cell; flags; sweep", "gpus")
    assert cell.args == {"--a": 1}
    assert (cell.perf["p"].source, cell.perf["p"].at_least) == ("floors; one", {"total_tok_s": {1: 5}})


def test_anchors_and_merge_keys_work(cells):
    loaded = cells("""
        a: &a {backend: vllm, env: &env {A: 1, B: 2}}
        b:
          <<: *a
          env: {B: 3, <<: *env}
    """)
    assert (loaded["b"].backend, loaded["b"].cell.env) == ("vllm", {"A": "1", "B": "3"})


def test_a_model_may_recur_with_another_repo(load):
    entries = load(
        f"{ONE}---\nmodel: {{name: m, repo: other}}\ncells: {{b: {{extends: m-a}}}}\n---\n"
    ).entries
    assert [(one.cell.model.repo, one.cell.image) for one in entries.values()] == [
        ("r", "one"),
        ("other", "one"),
    ]


def test_folders_are_read_recursively_and_each_file_once(tmp_path):
    folder = tmp_path / "mes modèles"
    (folder / "deep" / ".git").mkdir(parents=True)
    (folder / "deep" / "a.YML").write_text(ONE)
    for stray in ("notes.txt", "._a.yaml", "deep/.git/x.yaml"):
        (folder / stray).write_text("{")
    catalog = load_catalog([folder, Path("mes modèles/deep/a.YML"), folder], bundled=False)
    assert [(one.id, one.problems) for one in catalog.entries.values()] == [("m-a", [])]


def test_a_missing_path_is_refused_with_the_nearest(tmp_path):
    (tmp_path / "cells.yaml").write_text(ONE)
    with pytest.raises(InputError, match=r"no such file or folder; did you mean cells\.yaml"):
        load_catalog([Path("cells.yml")])


def test_an_empty_file_or_folder_is_a_problem(load, shipped):
    assert "c.yaml: is empty" in str(load("# nothing\n").problems[0])
    assert "holds no .yaml" in str(load_catalog([shipped]).problems[0])


def test_a_duplicate_id_names_both_places(tmp_path):
    for name in ("x.yaml", "y.yaml"):
        (tmp_path / name).write_text(ONE)
    entry = load_catalog([tmp_path], bundled=False).entries["m-a"]
    assert entry.cell is None
    assert str(entry.problems[0]) == "y.yaml:3: cells: cell m-a is also defined at x.yaml:3; rename one"


def test_a_users_cell_replaces_and_extends_a_bundled_one_and_no_other(shipped, tmp_path):
    (shipped / "a.yaml").write_text(ONE + "  b: {extends: m-a}\n")
    (tmp_path / "mine.yaml").write_text("model: {name: m, repo: r}\ncells: {a: {extends: m-a, image: two}}")
    entries = load_catalog([tmp_path / "mine.yaml", shipped]).entries
    assert [(one.backend, one.cell.image) for one in entries.values()] == [("vllm", "two"), ("vllm", "one")]


def test_a_missing_image_is_left_to_the_run(cell):
    assert cell().image is None
