"""The limits on logprobs, which follow the cell's own noise."""

import re

import pytest

from servegate.gates.probes.gate import ProbesGate
from servegate.gates.probes.judgement import judge_probe, trigger_of
from servegate.gates.probes.measurement import LogprobBaseline

from support.probing import engine_for_probes, probed
from support.project import Project


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    """Two runs on each kind of server."""

    def twice(noise, shift=0):
        with engine_for_probes(logprob_noise=noise, logprob_shift=shift) as server:
            return [probed(server.url, tmp_path_factory.mktemp("run"), "logprobs").probe for _ in range(2)]

    return {"quiet": twice(0.02), "noisy": twice(0.2), "noisy_shifted": twice(0.2, 0.15), "wild": twice(1.5)}


def judged(measured, before, now):
    stored, probe = measured[before][0], measured[now][1]
    baseline = LogprobBaseline(protocol=stored.protocol, runs={"first": stored.logprobs})
    judgement = judge_probe(probe, ProbesGate.checks, baseline)
    return judgement, trigger_of(probe, judgement)


@pytest.mark.parametrize(("before", "now"), [("quiet", "quiet"), ("noisy", "noisy_shifted")])
def test_a_change_within_the_baselines_noise_passes(measured, before, now):
    judgement, _ = judged(measured, before, now)
    assert (judgement.verdict, judgement.gate) == ("passed", "baseline")


def test_a_server_that_has_turned_noisy_regresses_and_widens_no_limit(measured):
    judgement, trigger = judged(measured, "quiet", "noisy")
    assert (judgement.verdict, trigger) == ("regressed", "batch")
    limits = [
        [check.limit for check in it.checks] for it in (judgement, judged(measured, "quiet", "quiet")[0])
    ]
    assert limits[0] == limits[1]


@pytest.mark.parametrize(("server", "gate"), [("noisy", "threshold"), ("wild", "inconclusive")])
def test_with_no_baseline_only_noise_that_hides_the_rest_is_inconclusive(measured, server, gate):
    judgement = judge_probe(measured[server][0], ProbesGate.checks, None)
    assert (judgement.verdict, judgement.gate) == ("passed", gate)


def test_a_stored_baseline_shows_logprobs_that_have_shifted_or_gone(tmp_path):
    project = Project(tmp_path)

    def cell(backend="vllm", **standin):
        return project.engine(backend, perf={}, probes={"logprobs": {}}, standin=standin, rehearse=False)

    project.write(shifted=cell(), gone=cell())
    assert project.run().status == 0
    project.servegate("baseline", "add", "results", "--to", "baselines")
    project.write(shifted=cell(logprob_shift=0.15), gone=cell("atom"))
    run = project.run("--cell-baselines=baselines")
    (shifted,), (gone,) = run.of("shifted"), run.of("gone")
    assert (shifted["verdict"], shifted["trigger"]) == ("regressed", "baseline")
    assert re.search(r"differ from the baseline's by [\d.]+ \(limit 0.06\)", shifted["cause"])
    assert "the baseline has 1 run, made " in shifted["evidence"]
    assert (gone["verdict"], gone["gate"]) == ("passed", "inconclusive")
    assert "the baseline has logprobs, but now" in gone["notes"]
