"""The limit on the distance from a baseline, which follows the cell's own noise."""

import pytest

from support.project import Project


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("logprobs"))

    def cell(noise, shift=0, backend="vllm"):
        standin = {"logprob_noise": noise, "logprob_shift": shift}
        return project.engine(backend, perf={}, probes={"logprobs": {}}, standin=standin)

    quiet = cell(0.02)
    project.write(rerun=quiet, shifted=quiet, noisy=cell(0.2), turned_noisy=quiet, vanished=quiet)
    assert project.run().status == 0
    project.servegate("baseline", "add", "results", "--to", "baselines")
    project.write(
        rerun=quiet,
        shifted=cell(0.02, 0.15),
        noisy=cell(0.2, 0.15),
        turned_noisy=cell(0.2),
        vanished=cell(0, backend="atom"),
        new_and_wild=cell(1.5),
    )
    return {case["cell"].partition("-")[2]: case for case in project.run("--cell-baselines=baselines").cases}


@pytest.mark.parametrize("cell", ["rerun", "noisy"])
def test_a_change_within_the_cells_noise_passes(cases, cell):
    assert (cases[cell]["verdict"], cases[cell]["gate"]) == ("passed", "baseline")


@pytest.mark.parametrize(("cell", "trigger"), [("shifted", "baseline"), ("turned_noisy", "batch")])
def test_a_change_beyond_the_baselines_noise_regresses(cases, cell, trigger):
    assert (cases[cell]["verdict"], cases[cell]["trigger"]) == ("regressed", trigger)
    assert "from the baseline's (limit 0.06)" in cases[cell]["cause"]


@pytest.mark.parametrize(
    ("cell", "why"),
    [("new_and_wild", "which hides the rest"), ("vanished", "the baseline has logprobs, but now")],
)
def test_logprobs_that_are_too_noisy_or_have_gone_are_inconclusive(cases, cell, why):
    assert (cases[cell]["verdict"], cases[cell]["gate"]) == ("passed", "inconclusive")
    assert why in cases[cell]["notes"]
