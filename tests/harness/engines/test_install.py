"""servegate as a stranger gets it: a bare clone, a wheel, a git URL. The engine is `transformers serve`."""

import subprocess
import sys

import pytest
from uv import find_uv_bin

from support.data import CHECKOUT
from support.images import base_image
from support.project import SUMS, Project, read_junit

pytestmark = pytest.mark.engines

QUICK = [
    "--cell-set=accuracy.gsm8k=null",
    "--cell-set=accuracy.arithmetic.limit=20",
    "--cell-set=accuracy.arithmetic.threshold=0.5",
]
OWN_TESTS = """
def test_it_can_add(server):
    assert "42" in server.complete("Question: What is 17 + 25?\\nAnswer:", max_tokens=16)
"""


def uv(*arguments):
    subprocess.run([find_uv_bin(), "-q", *map(str, arguments)], check=True, timeout=900)


@pytest.fixture(scope="module", params=["wheel", "git, oldest dependencies"])
def programs(request, tmp_path_factory):
    """The bin folder of a clean environment outside the checkout."""
    folder = tmp_path_factory.mktemp("install")
    if request.param == "wheel":
        # Builds the sdist, and the wheel from that.
        uv("build", CHECKOUT, "--out-dir", folder)
        wanted = [*folder.glob("*.whl")]
    else:
        uv(
            "pip",
            "compile",
            CHECKOUT / "pyproject.toml",
            "--resolution=lowest-direct",
            "-o",
            folder / "oldest.txt",
        )
        wanted = [f"git+{CHECKOUT.as_uri()}", "-c", folder / "oldest.txt"]
    uv("venv", "--python", sys.executable, folder / "env")
    uv("pip", "install", "--python", folder / "env", *wanted)
    return folder / "env" / "bin"


def test_an_installed_servegate_plans_and_does_the_main_job(real, programs):
    def servegate(*arguments):
        return real.finish(real.start(*arguments, program=[programs / "servegate"]), timeout=1200)

    assert "4 server starts" in servegate("plan", "-m", "kimi_k3").output
    run = servegate("run", "-m", "smoke", "--cell-runtime=process", *QUICK)
    assert (run.status, [case["verdict"] for case in run.cases]) == (0, ["passed"] * 3)
    assert "_bundled/fixtures/cells" in run.output
    assert servegate("report", "results", "--format=html", "-o", "page.html").status == 0
    real.assert_clean()


def test_a_users_own_catalog_baselines_and_test_work_with_plain_pytest(tmp_path, programs):
    project = Project(tmp_path)
    project.write(a=project.container(accuracy={"sums": SUMS | {"limit": 100, "threshold": None}}, perf={}))
    (tmp_path / "test_mine.py").write_text(OWN_TESTS)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --cell-catalog=cells.yaml\n")

    def plain(*arguments):
        both = ["-m", project.model, "test_mine.py", "--pyargs", "servegate._bundled"]
        return project.finish(project.start(*both, *arguments, program=[programs / "pytest"]))

    assert plain().verdicts("a") == ["passed", "passed"]
    add = project.start(
        "baseline", "add", "results", "--to", "fixtures/baselines", program=[programs / "servegate"]
    )
    assert project.finish(add).status == 0
    run = plain("--cell-set=env.STANDIN_WRONG=0.3")
    assert [(case["verdict"], case["gate"]) for case in run.cases] == [
        ("passed", "none"),
        ("regressed", "baseline"),
    ]


def test_make_demo_is_green_in_a_bare_clone_with_no_daemon(real, tmp_path):
    subprocess.run(["git", "clone", "-q", CHECKOUT, tmp_path / "clone"], check=True)
    env = {"DOCKER_HOST": f"unix://{tmp_path}/absent.sock", "MAKEFLAGS": ""}
    run = real.finish(real.start("-C", tmp_path / "clone", "demo", program=["make"], env=env), timeout=1200)
    arithmetic = read_junit(tmp_path / "clone/results/junit.xml")[0]
    assert (run.status, arithmetic["verdict"], arithmetic["gate"]) == (0, "passed", "threshold")
    assert "Running as a process" in run.output
    assert (tmp_path / "clone/results/report.html").exists()


def test_the_smoke_cell_runs_in_a_container_where_an_image_can_be_had(real):
    run = real.servegate("run", "-m", "smoke", f"--cell-image={base_image()}", *QUICK, timeout=1800)
    assert (run.status, "Running in a container" in run.output) == (0, True)
    real.assert_clean()
