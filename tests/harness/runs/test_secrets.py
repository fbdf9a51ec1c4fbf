"""A secret that the server echoes, and weak passwords, in one run."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from servegate.catalog.load import load_catalog
from servegate.cli import main
from servegate.config.options import Options
from servegate.config.site import Site
from servegate.gates.baseline import differences
from servegate.record.result import Result
from servegate.runner.recorder import Recorder
from servegate.runner.repro import departures, require_secrets

from support.project import POINT, Project

SECRET = "Zq81\"x\\y'é-Wm42pLk9"
ENV = {"DB_PASSWD": SECRET, "A_PASSWORD": "servegate", "B_PASSWORD": "000000", "C_PASSWORD": "passed"}
URL = "redis://me:Jd7%2Fkq93Xw@store/0"
TASK = """include: base.yaml
task: mine
doc_to_target: !function helpers.target
dataset_kwargs: {data_files: {test: tasks/*.jsonl}}
"""
BASE = """dataset_path: json
test_split: test
output_type: generate_until
doc_to_text: "Question: {{q}}\\nAnswer:"
generation_kwargs: {until: ["\\n"]}
filter_list: [{name: all, filter: [{function: regex, regex_pattern: '^(\\w+)'}, {function: take_first}]}]
metric_list: [{metric: exact_match, aggregation: mean, higher_is_better: true}]
"""


@pytest.fixture(scope="module")
def ran(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("secrets"))
    (tasks := project.root / "tasks").mkdir()
    (tasks / "mine.yaml").write_text(TASK)
    (tasks / "base.yaml").write_text(BASE)
    # The right answer is one of the passwords, and a file that held it would not be kept.
    (tasks / "helpers.py").write_text("def target(doc): return doc['a'] + 'ed'")
    (tasks / "qa.jsonl").write_text('{"q": "Did it?", "a": "pass"}\n')
    server = [sys.executable, str(Path(__file__).parents[1] / "support/echo_server.py"), "{port}"]
    cell = {"backend": "custom", "runtime": "process", "env": {"N": "1000000", "P": "/a:${P}"}}
    point = POINT | {"prompts": "token_ids", "at_most": {"mean_ttft_ms": 1000000}}
    project.write(
        answers=cell | {"command": server, "accuracy": {"mine": {"task": "tasks/mine.yaml", "threshold": 1}}},
        errors=cell | {"command": [*server, "refuse"], "perf": {"short": point}},
    )
    return project, project.run(env=ENV | {"D_PASSWORD": project.model})


def test_no_file_holds_any_part_of_it(ran, tmp_path):
    project, run = ran
    assert main(["baseline", "add", str(project.results), "--to", str(tmp_path)]) == 0
    files = {
        path: path.read_bytes()
        for root in (project.results, tmp_path)
        for path in root.rglob("*.*")
        if path.is_file()
    }
    assert [path for path, content in files.items() if b"Zq81" in content or b"Wm42" in content] == []
    assert "Zq81" not in run.output
    masked = {path.name.partition("_")[0] for path, content in files.items() if b"key ***" in content}
    assert masked >= {"server.log", "answers.jsonl", "samples", "requests.jsonl", "result.json", "junit.xml"}
    assert b"key ***" in files[tmp_path / f"{project.id('answers')}.json"]


def test_weak_passwords_change_no_grade_and_no_name(ran):
    project, run = ran
    (passed,), (failed,) = run.of("answers"), run.of("errors")
    assert (passed["verdict"], passed["score"]) == ("passed", "1.0")
    assert failed["repro"] == f"servegate repro results/{project.id('errors')} --test=short-c2"
    assert failed["repro"] in failed.text
    stored = project.result("errors")
    assert stored["definition"]["perf"]["short"]["at_most"] == {"mean_ttft_ms": 1000000}
    assert stored["used"]["env"]["N"] == "1000000"
    assert "env.P: `$` is not expanded" in failed["cell_notes"]
    assert main(["compare", *[str(project.results)] * 2]) == 0


@pytest.mark.engines
def test_the_folder_alone_runs_an_own_task_again_past_unknown_fields(ran, tmp_path):
    project, elsewhere = ran[0], Project(tmp_path)
    folder = shutil.copytree(project.results / project.id("answers"), tmp_path / "copy")
    shutil.rmtree(project.root / "tasks")
    stored = json.loads((folder / "result.json").read_text())
    stored["definition"]["timeouts"]["drain"] = 5
    stored["definition"]["perf"]["soak"] = {"hours": 8}
    (folder / "result.json").write_text(json.dumps(stored))
    run = elsewhere.servegate("repro", "copy")
    assert (run.status, run.verdicts("answers")) == (0, ["passed"])
    assert "timeouts.drain is unknown" in run.output
    assert "perf.soak is unknown" in run.output
    again = json.loads((elsewhere.results / stored["cell"] / "result.json").read_text())
    assert again["outcomes"][0]["accuracy"]["protocol"] == stored["outcomes"][0]["accuracy"]["protocol"]


def test_repro_names_the_test_file_that_it_lacks(ran, tmp_path, capsys):
    stored = ran[0].result("errors") | {"planned": ["tests/test_gone.py::test_it[a]"]}
    (tmp_path / "result.json").write_text(json.dumps(stored))
    assert main(["repro", str(tmp_path)]) == 4
    assert "tests/test_gone.py: no such file; your own tests are not kept" in capsys.readouterr().err


@pytest.fixture(scope="module")
def with_url(tmp_path_factory):
    """A cell that spells out passwords in URLs. Its server logs one, and starts only if it is given it."""
    project = Project(tmp_path_factory.mktemp("url"))
    script = project.root / "serve.sh"
    script.write_text(f'echo "using $STORE, with Jd7/kq93Xw"; [ "$STORE" = {URL} ] && shift && exec "$@"')
    command = ["sh", str(script), "--to=http://me:Zz9@h", *project.process()["command"]]
    project.write(a=project.process(command=command, env={"STORE": URL}, expect_log=[f"using {URL}"]))
    return project, project.run(), command


def test_a_password_in_a_cells_url_reaches_the_server_and_no_file(with_url):
    project, run, _ = with_url
    assert run.verdicts("a") == ["passed"]
    texts = [run.output, *(path.read_text() for path in project.results.rglob("*") if path.is_file())]
    assert [text for text in texts if "kq93Xw" in text or "Zz9" in text] == []
    assert project.result("a")["used"]["env"]["STORE"] == "redis://me:***@store/0"
    assert "using redis://me:***@store/0, with ***" in project.log("a")


def test_neither_kind_of_repro_starts_a_server_without_the_password(with_url, capsys):
    project, _, command = with_url
    folder = project.results / project.id("a")
    script = subprocess.run([folder / "repro.sh"], capture_output=True, text=True, timeout=30)
    assert (script.returncode, script.stdout) == (1, "")
    assert "masked as ***" in script.stderr
    assert main(["repro", str(folder)]) == 4
    assert "--cell-set=command=VALUE --cell-set=env.STORE=VALUE" in capsys.readouterr().err
    assert main(["repro", str(folder), "--cell-set", f"env.STORE={URL}"]) == 4
    assert "has *** in command. " in capsys.readouterr().err
    given = [f"--cell-set=env.STORE={URL}", f"--cell-set=command={json.dumps(command)}"]
    assert project.servegate("repro", folder, *given).verdicts("a") == ["passed"]


@pytest.mark.parametrize("recorded", [True, False], ids=["this release", "an earlier one"])
def test_stars_that_the_cells_author_wrote_do_not_stop_a_repro(with_url, recorded):
    project = with_url[0]
    project.write(stars=project.process(env={"RULE": "*** end ***"}))
    entry = load_catalog([project.catalog], bundled=False).entries[project.id("stars")]
    stored = Recorder(entry, Options(Site(), project.results), []).result
    result = Result.model_validate(stored.model_dump(exclude={} if recorded else {"used": {"masked"}}))
    require_secrets(result, project.catalog, [])
    assert [line.partition(";")[0] for line in departures(result)] == ["env.RULE holds ***"] * (not recorded)


@pytest.mark.parametrize("shown_as", ["table", "commands", "json"])
def test_a_plan_masks_a_password_and_says_so(tmp_path, capsys, shown_as):
    cell = {"backend": "custom", "runtime": "process", "command": ["serve", URL], "env": {"STORE": URL}}
    catalog = tmp_path / "cells.yaml"
    catalog.write_text(json.dumps({"model": {"name": "m", "repo": "a/b"}, "cells": {"a": cell}}))
    assert main(["plan", f"--cell-catalog={catalog}", "--cell=m-a", "--format", shown_as]) == 0
    out, err = capsys.readouterr()
    assert (out.count("redis://me:***@store/0"), "kq93Xw" in out + err) == (2, False)
    assert "shown as ***" in err


def test_a_matrix_keeps_the_password_that_its_jobs_need_and_warns(capsys):
    flags = ["--cell=smollm2-transformers", f"--cell-set=env.STORE={URL}", "--format=github"]
    assert main(["plan", *flags]) == 0
    out, err = capsys.readouterr()
    assert (URL in out, "the matrix holds a password" in err, URL in err) == (True, True, False)


def test_a_protocol_equals_the_masked_copy_that_a_baseline_has_of_it():
    def protocol(url):
        return {"gen_kwargs": {"tools": [url]}}

    masked = protocol("redis://me:***@store/0")
    assert differences(masked, protocol(URL)) == differences(protocol(URL), masked) == []
    assert differences(masked, protocol(URL.replace("store", "other"))) == [
        'gen_kwargs.tools: ["redis://me:***@store/0"] -> ["redis://me:***@other/0"]'
    ]
