import argparse
import json
import re

import pytest

from servegate.cli import compare as command
from servegate.cli import main
from servegate.errors import InputError

from support.measured import MI355X, PROTOCOL, WORKLOAD, write_run
from support.results import point, with_roles, write


@pytest.fixture
def compare(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*args):
        parser = argparse.ArgumentParser()
        command.configure(parser)
        assert command.run(parser.parse_args(args)) == 0
        return capsys.readouterr().out

    return run


def serve(root, port, *flags):
    draft = json.dumps({"model": f"{root}/models--org--draft/snapshots/abc"})
    return ["vllm", "serve", f"{root}/weights", "--port", port, "--speculative-config", draft, *flags]


def test_ports_paths_and_the_order_of_flags_are_no_difference(tmp_path, compare):
    write_run(tmp_path / "a", argv=serve("/data", "8001", "--x", "1", "--y"), env={"MASTER_PORT": "1"})
    write_run(tmp_path / "b", argv=serve("/scratch", "8002", "--y", "--x=1"), env={"MASTER_PORT": "2"})
    text = compare("a", "b")
    assert "No difference in image" in text
    assert "gsm8k: no clear change" in text
    assert not re.search("better|worse", text)


def test_the_packages_that_a_new_image_changed_are_listed_as_part_of_it(tmp_path, compare):
    runs = {"a": ("engine:1", "0.1.8"), "b": ("engine:2", "0.1.9"), "unrehearsed": ("engine:1", None)}
    for name, (image, aiter) in runs.items():
        write_run(tmp_path / name, image=image)
        (file,) = (tmp_path / name).rglob("result.json")
        result = json.loads(file.read_text())
        result["used"]["components"] = {"aiter": aiter, "torch": "2.10.0"} if aiter else {}
        file.write_text(json.dumps(result))
    text = compare("a", "b")
    assert ("component aiter: 0.1.8 -> 0.1.9" in text, "torch" in text, "Warning" in text) == (
        True,
        False,
        False,
    )
    assert "aiter" not in compare("unrehearsed", "b")


def test_one_move_is_shown_and_two_are_warned_of(tmp_path, compare):
    write_run(tmp_path / "a", argv=["engine", "--seqs", "64"])
    write_run(tmp_path / "b", argv=["engine", "--seqs", "128"])
    write_run(tmp_path / "c", argv=["engine", "--seqs", "64"], image="engine:2", env={"AITER": "1"})
    one, two = compare("a", "b"), compare("a", "c")
    assert "argv --seqs: 64 -> 128" in one
    assert "Warning" not in one
    assert "env AITER: unset -> 1" in two
    assert "more than one thing moved (image, env)" in two


def test_cells_are_found_by_id_and_compared_with_intervals(tmp_path, compare):
    write_run(tmp_path / "results/demo-a")
    slower = {"metrics": {"median_tpot_ms": 12, "output_tok_s": 840}}
    write_run(tmp_path / "results/demo-b", cell="demo-b", marks="x" * 10 + "." * 30, point=slower)
    text = compare("demo-a", "demo-b")
    assert "gsm8k: B is worse" in text
    assert "A: It is 0\n    B: It is -1" in text
    assert re.search(r"median_tpot_ms +10 +12 +\+20.0% +\+1\d.\d% to \+2\d.\d% +worse", text)
    assert re.search(r"output_tok_s .* -16.0% +-1\d.\d% to -1\d.\d% +worse", text)
    assert "It leaves out" in text
    with pytest.raises(InputError, match="did you mean demo-a"):
        compare("demo_a", "demo-b")


def test_results_folders_pair_by_cell(tmp_path, compare):
    for folder in ("old/demo-a", "old/demo-b", "new/demo-b", "new/demo-c"):
        write_run(tmp_path / folder, cell=folder[4:])
    text = compare("old", "new")
    assert re.findall(r"^[AB]: (\S+)", text, re.MULTILINE) == ["demo-b", "demo-b"]
    assert re.findall(r"only one side has it: (\S+)", text) == ["demo-a", "demo-c"]


def test_attempts_that_were_set_up_the_same_give_run_to_run_intervals(tmp_path, compare):
    for run, folder in enumerate(("a", "a/attempts/1", "b", "b/attempts/1", "b/attempts/2")):
        write_run(tmp_path / folder, run=run, point={"metrics": {"output_tok_s": 1000 + 50 * run}})
    write_run(tmp_path / "b/attempts/3", run=9, image="engine:0")
    text = compare("a", "b", "--attempts")
    assert "(2 against 3 runs)" in text
    assert re.search(r"output_tok_s .*\+12.2% +-\d.\d% to \+2\d.\d%\n", text)
    assert "It leaves out" not in text


def test_other_protocols_and_invalid_points_are_not_compared(tmp_path, compare):
    write_run(tmp_path / "a")
    write_run(
        tmp_path / "b",
        task={"protocol": PROTOCOL | {"shots": 3}},
        point={"protocol": WORKLOAD | {"input": 1}},
    )
    write_run(tmp_path / "c", verdict="invalid")
    assert re.findall(r"not compared: .*\((.*)\)", compare("a", "b")) == ["shots: 5 -> 3", "input: 128 -> 1"]
    assert "short-c4: not compared: A is passed and B is invalid" in compare("a", "c")


def test_without_its_rows_a_point_has_a_change_but_no_interval(tmp_path, compare):
    write_run(tmp_path / "a")
    (write_run(tmp_path / "b") / "perf/short-c4/requests.jsonl").unlink()
    assert "+0.0%  none: too few requests are recorded" in compare("a", "b")


def test_a_models_text_cannot_steer_the_terminal(tmp_path, compare):
    write_run(tmp_path / "a")
    path = write_run(tmp_path / "b", marks="x" + "." * 39) / "accuracy/gsm8k/answers.jsonl"
    path.write_text(path.read_text().replace("It is -1", r"\u001b[2J\n::error::no"))
    assert r"B: \x1b[2J\n::error::no" in compare("a", "b")


def test_what_a_run_did_not_record_is_unknown_and_no_change(tmp_path, compare):
    write_run(tmp_path / "a", argv=["engine", "--seqs", "64"], env={"A": "1"}, components={"aiter": "1"})
    write_run(tmp_path / "b", url="http://127.0.0.1:8000", image=None, gpus=[])
    write_run(tmp_path / "c", argv=["engine", "--seqs", "64"], env={"A": "1"})
    attached, unrehearsed = compare("a", "b"), compare("a", "c")
    assert "already up, so these are unknown and may differ: image, revision, argv, env, hardware" in attached
    assert "B was not rehearsed" in unrehearsed
    assert "unset" not in attached + unrehearsed


def test_a_copy_of_the_weights_under_the_cache_is_no_difference(tmp_path, compare):
    write_run(tmp_path / "a", argv=["engine", "--draft", "/models/d"])
    write_run(tmp_path / "b", argv=["engine", "--draft", "/my cache/checkpoints-0/0123456789ab/models/d"])
    assert "No difference in image" in compare("a", "b")


def test_a_figure_that_fell_to_zero_is_not_left_out(tmp_path, compare):
    for run, folder in enumerate(("a", "a/attempts/1", "b", "b/attempts/1")):
        write_run(tmp_path / folder, run=run, point={"metrics": {"attainment": 0.9 * (folder[0] == "a")}})
    assert re.search(r"attainment +0.9 +0 +-100.0%  none: a run measured 0", compare("a", "b", "--attempts"))
    assert re.search(r"attainment +0 +0.9 +none", compare("b", "a"))


@pytest.fixture
def stored(tmp_path, compare):
    """A baseline file of two runs."""
    for run in range(2):
        point = {"metrics": {"output_tok_s": 1000 + run}}
        write_run(tmp_path / f"good/{run}", run=run, argv=serve("/data", "8001", "--x", "1"), point=point)
    assert main(["baseline", "add", "good", "--to", "baselines"]) == 0
    return tmp_path / "baselines/demo-a.json"


def test_a_baseline_file_stands_for_its_runs(tmp_path, compare, stored):
    now = {"argv": serve("/scratch", "8002", "--x", "2"), "image": "engine:2"}
    slower = {"metrics": {"output_tok_s": 800}}
    write_run(tmp_path / "new/demo-a", run=5, marks="x" * 10 + "." * 30, point=slower, **now)
    write_run(tmp_path / "new/demo-b", cell="demo-b")
    text = compare(str(stored), "new")
    assert "(2 runs of engine:1, the latest made 2026-01-01 01:00 on node1)\nB: demo-a" in text
    assert "A -> B:\n  image: engine:1 -> engine:2\n  argv --x: 1 -> 2\nWarning" in text
    assert "gsm8k: B is worse" in text
    assert re.search(r"output_tok_s +1000 +800 +-20.0% +-\d\d.\d% to -\d\d.\d% +worse", text)


def test_one_result_is_compared_with_the_baseline_that_it_ran_against(tmp_path, compare, stored):
    folder = write_run(tmp_path / "new/demo-a", argv=serve("/data", "1", "--x", "1"), gpus=[MI355X] * 2)
    with pytest.raises(InputError, match="no cell there ran against a baseline"):
        compare("new")
    (folder / "baseline").mkdir()
    stored.rename(folder / "baseline/demo-a.json")
    text = compare("new")
    assert "hardware GPUs: 1 x MI355X (gfx950) -> 2 x MI355X (gfx950)" in text
    assert "gsm8k: no clear change" in text
    assert "short-c4: not compared: they were measured with other settings (gpu_count: 1 -> 2)" in text


def test_what_a_baseline_or_a_result_did_not_record_is_no_change(tmp_path, compare, stored):
    write_run(tmp_path / "attached", url="http://127.0.0.1:8000", image=None, gpus=[])
    assert main(["baseline", "add", "attached", "--to", "other"]) == 0
    for side, words in (("B", (str(stored), "attached")), ("A", ("other/demo-a.json", "good/0"))):
        assert f"{side} started no server, so its set-up is unknown" in (text := compare(*words))
        assert "No difference in what is known" in text


def test_a_change_since_the_baseline_names_its_role_once(tmp_path, compare):
    for size, nodes in ((1, (1, 2, 3)), (16, (4, 5, 6))):
        ran = with_roles(point(), nodes=nodes, port=20000 + size, decode={"args": {"--page-size": size}})
        write(tmp_path / f"p{size}", ran)
    assert main(["baseline", "add", "p1", "--to", "baselines"]) == 0
    text = compare(str(next(tmp_path.glob("baselines/*"))), "p16")
    assert "A -> B:\n  decode argv --page-size: 1 -> 16\n\n" in text


@pytest.mark.parametrize(
    ("words", "says"),
    [
        (["baselines/demo-a.json"], "give the results to compare with"),
        (["good/0", "baselines/demo-a.json"], "a baseline file comes first"),
        (["baselines/demo-a.json", "others"], "holds no demo-a"),
        (["list.json", "good/0"], "this is not a baseline"),
    ],
)
def test_a_baseline_in_the_wrong_place_is_explained(tmp_path, compare, stored, words, says):
    (tmp_path / "list.json").write_text("[]")
    for cell in ("demo-b", "demo-c"):
        write_run(tmp_path / "others" / cell, cell=cell)
    with pytest.raises(InputError, match=says):
        compare(*words)
