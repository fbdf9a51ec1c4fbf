"""`servegate submit`, on a scripted cluster."""

import json
import signal

import pytest

from servegate.slurm import submission

from support.project import POINT, SUMS, until

SELDOM = {"poll": 0.5}
"""Where jobs really run, so that polling leaves them the processor."""


def abandon(project, *arguments):
    """Kills a submitter once its first job is queued."""
    process = project.begin(*arguments)
    until(project.jobs)
    process.kill()
    process.communicate()


def test_a_job_asks_for_what_its_cell_and_the_site_say(cluster):
    site = 'account = "a b"\npartition = "p"\nqos = "q"\nnodelist = "n2,n3"\nexclude = "n2"\n'
    site += 'gres = "gpu:mi355x"\nsbatch = ["--comment=$(x)"]\nmax_minutes = 500'
    project = cluster(site, timed=["CANCELLED"], scored=["CANCELLED"])
    project.write(
        timed=project.process(gpus={"count": 8}, timeouts={"start": 90000}),
        scored=project.process(perf={}, accuracy={"sums": SUMS}),
    )
    project.submit()
    timed, scored = (job["options"] for job in project.jobs())
    wanted = {"--account": "a b", "--partition": "p", "--qos": "q", "--exclude": "n2,n1", "--comment": "$(x)"}
    assert wanted.items() <= timed.items() & scored.items()
    assert (timed["--gres"], timed["--time"]) == ("gpu:mi355x:8", "500")
    assert project.jobs()[0]["variables"] == {"SBATCH_SIGNAL": "B:USR1@200", "SBATCH_NO_REQUEUE": "1"}
    assert "--exclusive" in timed
    assert not {"--gres", "--exclusive"} & scored.keys()
    assert 60 < int(scored["--time"]) < 500


def test_the_limit_allows_for_two_drains_and_the_warning_for_a_short_one(cluster):
    project = cluster(default=["CANCELLED"], stored=["CANCELLED"], short=["CANCELLED"])
    project.write(
        default=project.process(),
        stored=project.process(timeouts={"release": 120}),
        short=project.process(timeouts={"release": 30}),
    )
    project.submit()
    jobs = [job["options"] for job in project.jobs()]
    warnings = [job["variables"]["SBATCH_SIGNAL"] for job in project.jobs()]
    assert warnings == ["B:USR1@200", "B:USR1@200", "B:USR1@110"]
    assert [int(jobs[0]["--time"]) - int(job["--time"]) for job in jobs] == [0, 26, 29]


def test_jobs_get_the_filters_and_flags_and_leave_the_summary_to_the_submitter(cluster):
    project = cluster(**SELDOM)
    cell = project.process(perf={"short": POINT | {"concurrency": [1, 2]}})
    # Only its first start fails, which is all that there is to say of the job's status.
    cell["command"][:0] = ["sh", "-c", 'mkdir "$0" && exit 1; exec "$@"', str(project.root / "started")]
    project.write(one=cell)
    (project.bin / "forgetful").touch()
    summary = project.root / "summary.md"
    env = {"GITHUB_STEP_SUMMARY": str(summary), "HF_TOKEN": "hf_very_secret"}
    run = project.submit("-k", "c2", "--cell-set=perf.short.requests=6", "--cell-repeat=2", env=env)
    assert run.status == 1
    assert [(case["test"], case.status) for case in run.cases] == [
        ("short-c2", "error"),
        ("short-c2", "passed"),
    ]
    assert run.cases[1]["requests"] == "6"
    assert summary.read_text().count("servegate: ") == 1
    assert not any(b"hf_very_secret" in f.read_bytes() for f in project.results.rglob("*") if f.is_file())


def test_a_lost_node_is_avoided_by_that_cell_alone_and_the_attempt_shows(cluster):
    project = cluster("max_parallel = 1", unlucky=["NODE_FAIL"], later=["CANCELLED"], **SELDOM)
    project.write(unlucky=project.process(), later=project.process())
    run = project.submit()
    assert [job["node"] for job in project.jobs()] == ["n1", "n2", "n1"]
    assert [job["beside"] for job in project.jobs()] == [0, 0, 0]
    (case,) = run.of("unlucky")
    assert (case["verdict"], case["node"], case["slurm_job"]) == ("passed", "n2", "101")
    assert case["attempts"] == "node on n1: Slurm job 100 lost its node (NODE_FAIL)"
    first = project.results / project.id("unlucky") / project.result("unlucky")["attempts"][0]["folder"]
    assert json.loads((first / "result.json").read_text())["outcomes"][0]["verdict"] == "node"


def test_every_way_to_end_without_a_result_has_a_verdict(cluster):
    ends = {
        "lost": (["NODE_FAIL", "BOOT_FAIL"], "node", "lost its node"),
        "preempted": (["PREEMPTED", "PREEMPTED"], "node", "was preempted"),
        "late": (["TIMEOUT"], "cancelled", "reached its time limit"),
        "greedy": (["OUT_OF_MEMORY"], "config", "ran out of memory"),
        "unstarted": (["FAILED", "FAILED"], "node", "never ran its script"),
        "refused": (["refuse"], "config", "Invalid account"),
        "waiting": (["PENDING"], "node", "slurm.queue_wait"),
        "broken": ([], "config", "no_such_key"),
    }
    project = cluster("queue_wait = 0.2", **{key: fates for key, (fates, _, _) in ends.items()})
    project.write(**{key: project.process() for key in ends} | {"broken": project.process(no_such_key=1)})
    stale = project.results / project.id("late") / "result.json"
    stale.parent.mkdir(parents=True)
    stale.write_text("from an earlier run")
    run = project.submit()
    assert run.status == 1
    for key, (fates, verdict, says) in ends.items():
        assert set(run.verdicts(key)) == {verdict}, key
        assert says in run.of(key)[0].text, key
        assert len(project.jobs(key)) == len(fates) - fates.count("refuse"), key
    assert (stale.parent / "attempts/1/result.json").read_text() == "from an earlier run"


def test_no_retry_is_queued_when_no_other_node_is_allowed(cluster):
    project = cluster('nodelist = "n3"', one=["NODE_FAIL"])
    project.write(one=project.process())
    assert project.submit().verdicts("one") == ["node"]
    assert [job["node"] for job in project.jobs()] == ["n3"]


def test_a_job_that_was_killed_is_followed_by_one_that_cleans_its_node(cluster, monkeypatch):
    monkeypatch.setattr(submission, "_KILL_SECONDS", 0.1)
    project = cluster()
    (project.bin / "fates.json").write_text(json.dumps({"-clean": ["FAILED"], "-one-": ["PENDING"]}))
    project.write(one=project.process())
    abandon(project)
    (project.results / f"slurm/{project.jobs()[0]['name']}.notes").write_text("job=100\nnode=n2\n")
    project.alter("one", fate="CANCELLED")
    assert "job 101 removes what was left on n2" in project.submit().output
    assert project.jobs()[1]["options"]["--nodelist"] == "n2"


def test_a_job_that_sbatch_queued_without_saying_so_is_followed(cluster):
    project = cluster(one=["mute"])
    project.write(one=project.process())
    assert project.submit().of("one")[0]["cause"] == "Slurm job 100 reached its time limit"
    assert len(project.jobs()) == 1


def test_a_job_that_a_dead_submitters_sbatch_was_still_queueing_is_not_queued_again(cluster):
    project = cluster(one=["PENDING"])
    project.write(one=project.process())
    abandon(project)
    file = project.results / "slurm/state.json"
    state = json.loads(file.read_text())
    state["tasks"][0]["job"]["id"] = ""
    file.write_text(json.dumps(state))
    project.alter("one", fate="TIMEOUT", unseen=3)
    assert project.submit().verdicts("one") == ["cancelled"]
    assert len(project.jobs()) == 1


@pytest.mark.parametrize(
    ("partition", "reason", "verdict"),
    [
        ("a", "PartitionTimeLimit", "config"),
        ("a", "QOSMaxGRESPerJob", "config"),
        ("a,b", "PartitionTimeLimit", "node"),
    ],
)
def test_a_job_beyond_the_sites_limits_does_not_wait_for_a_node(cluster, partition, reason, verdict):
    project = cluster(f'partition = "{partition}"\nqueue_wait = 0.001', one=[f"PENDING {reason}"])
    project.write(one=project.process())
    run = project.submit()
    assert run.verdicts("one") == [verdict]
    assert reason in run.of("one")[0].text
    assert project.jobs()[0]["fate"] == "CANCELLED"


def test_a_red_repeat_outlives_its_jobs_node_and_is_not_washed_out_by_a_retry(cluster):
    project = cluster(one=["PENDING"])
    project.write(one=project.process())
    abandon(project, "--cell-repeat=2")
    first = json.loads((project.results / "slurm/state.json").read_text())["tasks"][0]["blank"]
    first |= {"started": "2026-01-01T00:00:00Z", "finished": "2026-01-01T00:01:00Z"}
    first["used"]["slurm_job"] = "100"
    first["outcomes"][0] |= {"verdict": "crashed", "fault": {"verdict": "crashed", "cause": "it died"}}
    folder = project.results / project.id("one") / "attempts/1"
    folder.mkdir(parents=True)
    (folder / "result.json").write_text(json.dumps(first))
    project.alter("one", fate="NODE_FAIL", node="n1")
    run = project.submit("--cell-repeat=2")
    assert (run.status, run.verdicts("one")) == (1, ["crashed", "node"])
    assert len(project.jobs()) == 1


def test_a_red_canary_keeps_the_other_cells_out_of_the_queue(cluster):
    project = cluster(cheap=["TIMEOUT"])
    project.write(dear=project.process(gpus={"count": 8}), cheap=project.process())
    run = project.submit("--cell-canary")
    assert run.status == 1
    assert len(project.jobs()) == 1
    assert run.of("dear")[0]["cause"] == f"the canary {project.id('cheap')} was red"


def test_a_green_canary_lets_the_others_go_together(cluster):
    project = cluster("queue_wait = 0.001", c=["PENDING"], d=["PENDING"], **SELDOM)
    dear = project.process(gpus={"count": 8})
    project.write(c=dear, d=dear, green=project.process())
    project.submit("--cell-canary")
    assert [(job["word"], job["beside"]) for job in project.jobs()] == [(None, 0), ("-c-", 0), ("-d-", 1)]


def test_a_skipped_canary_hands_over_to_the_next_cheapest(cluster):
    project = cluster(two=["TIMEOUT"], **SELDOM)
    counts = {"eight": 8, "two": 2, "one": 1}
    project.write(**{key: project.process(gpus={"count": count}) for key, count in counts.items()})
    run = project.submit("--cell-canary")
    assert run.verdicts("one") == ["skipped"]
    assert run.of("eight")[0]["cause"] == f"the canary {project.id('two')} was red"


def test_exitfirst_cancels_the_queued_and_the_waiting(cluster):
    project = cluster("max_parallel = 2", red=["TIMEOUT"], queued=["PENDING"])
    project.write(red=project.process(), queued=project.process(), waiting=project.process())
    run = project.submit("-x")
    assert run.status == 1
    assert [job["fate"] for job in project.jobs()] == ["TIMEOUT", "CANCELLED"]
    assert all("-x is set" in run.of(key)[0]["cause"] for key in ("queued", "waiting"))


def test_a_signal_stops_every_job_and_its_server(cluster):
    project = cluster(queued=["PENDING"], **SELDOM)
    project.write(running=project.process(standin={"fault": "never_ready"}), queued=project.process())
    process = project.begin()
    until(lambda: project.starts() and project.jobs("queued"))
    process.send_signal(signal.SIGTERM)
    run = project.finish(process)
    assert run.status == 2
    assert [case["cause"] for case in run.cases] == ["the submission was interrupted"] * 2
    assert project.jobs("queued")[0]["fate"] == "CANCELLED"
    project.assert_clean(containers=False)


def test_the_same_command_reattaches_and_queues_nothing_twice(cluster):
    project = cluster("max_parallel = 1", first=["PENDING"], second=["CANCELLED"])
    project.write(first=project.process(), second=project.process())
    abandon(project)
    project.alter("first", fate="OUT_OF_MEMORY")
    run = project.submit()
    assert "reattaching to 1 job" in run.output
    assert (run.verdicts("first"), run.verdicts("second")) == (["config"], ["cancelled"])
    assert len(project.jobs()) == 2


def test_a_folder_with_live_jobs_is_refused_to_others_until_they_are_cancelled(cluster):
    project = cluster(one=["PENDING"])
    project.write(one=project.process())
    process = project.begin()
    until(project.jobs)
    second = project.submit()
    process.kill()
    process.communicate()
    other = project.submit("--cell-strict")
    assert (second.status, other.status) == (4, 4)
    assert "another submit is using" in second.output
    assert "whose jobs still run (100)" in other.output
    cancel = project.servegate("submit", "--cancel")
    assert (cancel.status, cancel.verdicts("one")) == (0, ["cancelled"])
    assert [job["fate"] for job in project.jobs()] == ["CANCELLED"]


def test_a_silent_controller_is_given_up_on_with_the_way_back(cluster, monkeypatch):
    monkeypatch.setattr(submission, "_SILENT_POLLS", 3)
    project = cluster(one=["TIMEOUT"])
    project.write(one=project.process())
    (project.bin / "silent").touch()
    run = project.submit()
    assert run.status == 1
    assert "The same command reattaches" in run.output


@pytest.mark.parametrize(
    ("slurm", "probe", "says"),
    [
        ('python = "/no/such/python"', "run", "does not see this release of servegate"),
        ("", "FAILED", "or the results folder"),
        ("", "refuse", "Invalid account"),
        ('nodelist = "n9"', "run", "slurm.nodelist: sinfo does not list n9"),
    ],
)
def test_the_probe_stops_a_submission_that_no_node_could_run(cluster, slurm, probe, says):
    project = cluster(slurm, probe=[probe])
    project.write(one=project.process())
    run = project.servegate("submit", *project.selection())
    assert run.status == 4
    assert says in run.output
    assert project.jobs("one") == []


def test_a_flag_of_the_site_that_the_cluster_lacks_is_named(cluster):
    project = cluster('sbatch = ["--cpus-per-gpu=14"]')
    project.write(one=project.process())
    run = project.servegate("submit", *project.selection())
    assert run.status == 4
    assert "unexpected argument '--cpus-per-gpu' found; see [slurm] in servegate.toml" in run.output


def test_nobody_turns_slurms_own_retry_back_on(cluster):
    project = cluster('sbatch = ["--requeue"]', one=["CANCELLED"])
    project.write(one=project.process())
    project.submit(env={"SBATCH_REQUEUE": "1"})
    (job,) = project.jobs()
    assert not {"--requeue", "SBATCH_REQUEUE"} & {*job["options"], *job["variables"]}


def test_a_job_that_spur_lists_as_cancelled_is_given_time_to_stop_its_server(cluster):
    project = cluster(**SELDOM)
    (project.bin / "spur").touch()
    project.write(running=project.process(standin={"fault": "never_ready"}))
    process = project.begin()
    until(project.starts)
    process.send_signal(signal.SIGTERM)
    run = project.finish(process)
    assert (run.status, run.cases[0]["cause"]) == (2, "the submission was interrupted")
    assert [job["fate"] for job in project.jobs()] == ["CANCELLED"]
    project.assert_clean(containers=False)


def test_a_secret_in_an_option_never_reaches_a_script(cluster):
    project = cluster()
    project.write(one=project.process())
    run = project.submit("--cell-set=note=hf_very_secret", env={"HF_TOKEN": "hf_very_secret"})
    assert run.status == 4
    assert project.jobs() == []


def test_naming_no_cell_queues_nothing(cluster):
    project = cluster()
    assert project.servegate("submit").status == 5
    assert project.jobs() == []


def test_jobs_run_own_tests_under_the_users_settings(cluster):
    project = cluster(lost=["TIMEOUT"], **SELDOM)
    project.write(both=project.process(), lost=project.process(perf={}))
    files = {
        "pytest.ini": "[pytest]\npythonpath = lib\npython_functions = check_*\naddopts = -m 'not perf'",
        "lib/sums.py": "ASK = 'What is 2 + 3?'",
        "conftest.py": "import pytest, sums\n@pytest.fixture\ndef said(server): return server.chat(sums.ASK)",
        "tests/perf/test_perf.py": "def check_it(said): assert said == '6'\ndef check_unit(): assert False",
    }
    for name, text in files.items():
        (project.root / name).parent.mkdir(parents=True, exist_ok=True)
        (project.root / name).write_text(text)
    run = project.submit("--own-tests=tests", "--cell-repeat=2")
    assert (run.status, run.verdicts("both")) == (1, ["regressed", "passed"] * 2)
    assert "assert '5' == '6'" in run.of("both")[0].text
    assert "failed 2 of 2 runs" in run.output
    (lost,) = run.of("lost")
    assert (lost.name, lost["verdict"]) == (f"check_it[{project.id('lost')}]", "cancelled")
    assert "check_unit" not in "".join(log.read_text() for log in project.results.glob("slurm/*.log"))
