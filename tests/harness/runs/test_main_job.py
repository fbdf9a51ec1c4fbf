"""From `-m <model>` to junit and a summary, on real containers."""

import json

import pytest

from support.data import shared_data
from support.project import POINT, SUMS, THEN_SERVE, Project
from support.standin import serve

COMMON = {"cell", "verdict", "gate", "image", "repro"}
LATENCIES = {f"{stat}_{name}_ms" for stat in ("mean", "median", "p99") for name in ("ttft", "tpot", "e2e")}
PERF = {"concurrency", "requests", "failed_requests", "output_tok_s", "total_tok_s", *LATENCIES}


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("job"), site='secrets = ["MY_KEY"]')
    sweep = POINT | {"concurrency": [1, 4], "at_most": {"mean_ttft_ms": 60000}}
    talker = [
        "sh",
        "-c",
        'echo "key is $MY_KEY"' + THEN_SERVE,
    ]
    project.write(
        good=project.container(accuracy={"sums": SUMS}, perf={"short": sweep}),
        broken=project.container(arg={"--x": 1}),
        worse=project.container(accuracy={"sums": SUMS}, perf={}, standin={"wrong": 0.5}),
        cut=project.container(accuracy={"sums": SUMS}, perf={}, standin={"truncate": 0.5}),
        slow=project.container(perf={"short": POINT | {"at_least": {"output_tok_s": 1e9}}}),
        large=project.container(gpus={"count": 8, "arch": ["gfx950"]}),
        talker=project.container(backend="custom", command=talker),
    )
    summary = project.root / "summary.md"
    summary.write_text("An earlier step\n")
    run = project.run(env={"GITHUB_STEP_SUMMARY": str(summary), "MY_KEY": "hunter2-hunter2"})
    return project, run


def test_each_verdict_has_its_kind_of_junit_result(job):
    _, run = job
    seen = {
        key: [(c["verdict"], c.status) for c in run.of(key)]
        for key in ("good", "worse", "cut", "slow", "large")
    }
    assert seen == {
        "good": [("passed", "passed")] * 3,
        "worse": [("regressed", "failure")],
        "cut": [("invalid", "error")],
        "slow": [("regressed", "failure")],
        "large": [("skipped", "skipped")],
    }
    assert run.status == 1


def test_a_broken_cell_is_config_and_names_file_line_and_the_nearest_key(job):
    project, run = job
    line = next(n for n, text in enumerate(project.catalog.read_text().splitlines(), 1) if '"arg"' in text)
    assert set(run.verdicts("broken")) == {"config"}
    assert f"cells.yaml:{line}" in run.of("broken")[0].text
    assert "args" in run.of("broken")[0].text


def test_a_miss_that_truncation_explains_names_the_setting(job):
    assert "accuracy.sums.max_tokens" in job[1].of("cut")[0].text


def test_junit_has_the_promised_properties(job):
    _, run = job
    accuracy, first, second = run.of("good")
    assert all(case.properties.keys() >= COMMON for case in run.cases)
    assert (float(accuracy["score"]), accuracy["questions"], accuracy["truncated"], accuracy["empty"]) == (
        1,
        "20",
        "0",
        "0",
    )
    assert first.properties.keys() >= PERF
    assert (first["concurrency"], second["concurrency"], second["gate"]) == ("1", "4", "threshold")


def test_one_server_serves_both_test_folders(job):
    project, _ = job
    assert project.log("good").count("Starting server on") == 1
    assert not (project.results / project.id("good") / "attempts").exists()


def test_the_result_holds_what_was_really_used(job):
    result = job[0].result("good")
    assert (result["schema"], result["used"]["revision"], result["used"]["runtime"]) == (
        1,
        "a" * 40,
        "docker",
    )
    assert result["used"]["image_digest"].startswith("sha256:")
    assert result["used"]["argv"][:3] == ["vllm", "serve", str(job[0].weights)]
    assert {"start", "accuracy", "perf", "stop"} <= result["phases"].keys()
    assert any("not pinned" in note for note in result["notes"])


def test_the_summary_is_appended_and_can_be_rebuilt_from_junit_alone(job):
    project, _ = job
    summary = (project.root / "summary.md").read_text()
    rebuilt = project.finish(project.start("report", project.results / "junit.xml")).output
    assert summary.startswith("An earlier step\n")
    assert rebuilt.strip() == summary.removeprefix("An earlier step\n").strip()
    assert "regressed" in rebuilt


def test_a_secret_reaches_the_server_and_no_file(job):
    project, run = job
    assert "key is ***" in project.log("talker")
    files = [path for path in project.root.rglob("*") if path.is_file()]
    assert [path for path in files if b"hunter2" in path.read_bytes()] == []
    assert "hunter2" not in run.output


def test_nothing_is_left_behind(job):
    job[0].assert_clean()


def test_all_of_gsm8k_passes_just_under_its_score_and_regresses_just_over(project):
    answers = shared_data("gsm8k", "answers_175b_verification.jsonl")
    task = {"task": "gsm8k", "shots": 5, "concurrency": 32}
    tasks = {"under": task | {"threshold": 0.5625}, "over": task | {"threshold": 0.5626}}
    project.write(replay=project.process(accuracy=tasks, perf={}, standin={"answers": answers, "itl_ms": 0}))
    under, over = project.run(f"--cell-data={shared_data()}").cases
    assert (under["verdict"], over["verdict"]) == ("passed", "regressed")
    assert (under["questions"], over["questions"]) == ("1319", "1319")
    assert float(under["score"]) == float(over["score"]) == pytest.approx(742 / 1319, abs=1e-6)


def test_missing_data_is_found_before_the_server_starts(project):
    project.write(a=project.process(accuracy={"gsm8k": {"limit": 5}}))
    run = project.run(f"--cell-data={project.root}")
    assert run.verdicts("a") == ["config", "config"]
    assert "gsm8k/test.jsonl" in run.output
    assert project.starts() == []


def test_a_workload_that_outgrows_the_context_is_found_before_the_server_starts(project):
    project.write(a=project.container(args={"--max-model-len": 16}))
    assert "40 tokens do not fit --max-model-len 16" in project.run().cases[0].text
    assert project.log("a") == ""


def test_a_server_that_is_already_up_is_measured_and_left_running(project):
    project.write(a=project.container(gpus={"count": 8}))
    with serve(model="acme/tiny", api_key="a-long-key") as up:
        run = project.run(f"--cell-url={up.url}/v1/", env={"SERVEGATE_API_KEY": "a-long-key"})
        assert (run.status, up.process.poll()) == (0, None)
        assert project.run(f"--cell-url={up.url}").verdicts("a") == ["config"]


def test_a_setting_that_cannot_reach_a_running_server_is_noted(project):
    project.write(a=project.engine(args={"--kv-cache-dtype": "fp8"}))
    with serve(model="acme/tiny") as up:
        run = project.run(
            f"--cell-url={up.url}", "--cell-set=args.--dtype=half", "--cell-set=timeouts.stop=9"
        )
    assert run.status == 0
    assert "was already running: args.--dtype." in run.cases[0]["cell_notes"]
    assert 'has kv_dtype "auto", where the cell has "fp8"' in run.cases[0]["cell_notes"]
    assert "the engine changed" not in run.output
    assert "servegate: cells from cells.yaml;" in run.output


@pytest.mark.engines
def test_an_earlier_run_moves_to_attempts(project):
    project.write(a=project.process())
    for _ in range(3):
        project.run()
    folder = project.results / project.id("a")
    started = [
        json.loads((each / "result.json").read_text())["started"]
        for each in (folder / "attempts/1", folder / "attempts/2", folder)
    ]
    assert started == sorted(set(started))


@pytest.mark.engines
def test_a_baseline_gates_a_later_run(project):
    tasks = {"sums": {"task": "servegate_arithmetic", "max_tokens": 16}}
    project.write(a=project.process(accuracy=tasks, perf={}))
    assert project.run().cases[0]["gate"] == "none"
    assert project.servegate("baseline", "add", "results", "--to", "baselines").status == 0
    (case,) = project.run("--cell-baselines=baselines", "--cell-set", "env.STANDIN_WRONG=0.2").cases
    assert (case["verdict"], case["gate"]) == ("regressed", "baseline")
    # The baseline travels with the artifacts.
    (again,) = project.servegate("repro", project.results / project.id("a")).cases
    assert (again["verdict"], again["gate"], again["score"]) == ("regressed", "baseline", case["score"])


def test_a_long_start_shows_that_it_is_alive(project):
    project.write(a=project.process(standin={"start_s": 3}))
    assert f"[{project.id('a')}] start 0:0" in project.run().output


def test_a_profile_is_taken_outside_the_measurement(project):
    project.write(a=project.container())
    (case,) = project.run("--cell-profile").cases
    profile = project.results / project.id("a") / project.result("a")["outcomes"][0]["profile"]
    assert (case["verdict"], case["requests"]) == ("passed", "4")
    assert list(profile.iterdir())
