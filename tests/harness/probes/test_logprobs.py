"""The limit on the distance from a baseline, which follows the cell's own noise."""

import pytest

from support.project import Project


@pytest.fixture(scope="module")
def cases(tmp_path_factory):
    project = Project(tmp_path_factory.mktemp("logprobs"))

    def write(**cells):
        project.write(
            **{
                key: project.engine(
                    perf={}, probes={"logprobs": {}}, standin={"logprob_noise": noise, "logprob_shift": shift}
                )
                for key, (noise, shift) in cells.items()
            }
        )

    write(rerun=(0.02, 0), shifted=(0.02, 0), noisy=(0.2, 0), turned_noisy=(0.02, 0))
    assert project.run().status == 0
    project.servegate("baseline", "add", "results", "--to", "baselines")
    write(rerun=(0.02, 0), shifted=(0.02, 0.15), noisy=(0.2, 0.15), turned_noisy=(0.2, 0))
    return {case["cell"].partition("-")[2]: case for case in project.run("--cell-baselines=baselines").cases}


@pytest.mark.parametrize("cell", ["rerun", "noisy"])
def test_a_change_within_the_cells_noise_passes(cases, cell):
    assert (cases[cell]["verdict"], cases[cell]["gate"]) == ("passed", "baseline")


@pytest.mark.parametrize("cell", ["shifted", "turned_noisy"])
def test_a_change_beyond_the_baselines_noise_regresses(cases, cell):
    assert (cases[cell]["verdict"], cases[cell]["trigger"]) == ("regressed", "baseline")
    assert "from the baseline's (limit 0.06)" in cases[cell]["cause"]
