import argparse
import json
import re

import pytest

from servegate.cli import compare as command
from servegate.errors import InputError

from support.measured import PROTOCOL, WORKLOAD, write_run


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
    assert "+0.0%  none: too few per-request rows" in compare("a", "b")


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
