"""The tutorial, followed as it is written, on real `transformers serve`. Its checks share three starts."""

import re
import sys
from pathlib import Path

import pytest

from support.data import CHECKOUT
from support.manual import DOCS, blocks, saved_files

pytestmark = pytest.mark.engines

PAGE = DOCS / "tutorial.md"
ENDINGS = {
    "servegate check": (0, []),
    "servegate run --cell-catalog=cells.yaml -m tiny\n": (0, [("passed", "none")]),
    "servegate baseline add": (0, [("passed", "none")]),
    "sed -i": (0, [("passed", "none")]),
    "model.repo=./converted": (1, [("regressed", "baseline")]),
    "servegate compare": (0, [("regressed", "baseline")]),
    "diff original": (1, [("regressed", "baseline")]),
    "servegate repro": (0, [("passed", "baseline")]),
    "servegate report": (0, [("passed", "baseline")]),
}
"""For each step, by a part of it: its exit status, and the verdict and gate that junit then holds."""


@pytest.fixture(scope="module")
def folder(real):
    """The one that the first block enters, in what stands for the reader's clone."""
    (real.root / ".venv").symlink_to(sys.prefix)
    entered = real.finish(real.start(f"{blocks(PAGE, 'sh')[0]}pwd", program=["bash", "-ec"]))
    assert entered.status == 0
    return Path(entered.output.strip())


@pytest.fixture(scope="module")
def steps(real, folder):
    """The script and the run of each later block. Each has a new shell, which the first block sets up."""
    for name, text in saved_files(PAGE):
        (folder / name).write_text(text)
    setup, *scripts = blocks(PAGE, "sh")

    def follow(script):
        print(f"$ {script}")
        shell = real.start(setup + script, program=["bash", "-ec"], env={"COLUMNS": "80"})
        return real.finish(shell, results=folder / "results", timeout=1200)

    return {script: follow(script) for script in scripts}


def invented(excerpt, output):
    """The passages of an excerpt that the output lacks, however it wraps its lines. `...` is a cut."""
    passages = [" ".join(each.split()) for each in re.split(r"^\.\.\.$", excerpt, flags=re.MULTILINE)]
    return [passage for passage in passages if passage not in " ".join(output.split())]


def test_each_step_ends_as_the_page_says(real, folder, steps):
    for (part, ending), (script, run) in zip(ENDINGS.items(), steps.items(), strict=True):
        assert part in script
        assert (run.status, [(case["verdict"], case["gate"]) for case in run.cases]) == ending, script
    named = [
        "report.html",
        "baselines/tiny-cpu.json",
        "good/tiny-cpu/server.log",
        "good/tiny-cpu/result.json",
    ]
    assert [name for name in named if not (folder / name).exists()] == []
    real.assert_clean(containers=False)


def test_compare_blames_neither_the_engine_nor_its_settings(steps):
    output = steps["servegate compare good results\n"].output
    differences = re.findall(r"^  (\w+)", output.partition("\nsums:")[0], re.MULTILINE)
    assert set(differences) - {"revision"} == {"model"}


def test_each_excerpt_is_from_the_output_of_the_step_before_it(steps):
    scripts, quoted = blocks(PAGE, "sh"), []
    for block in blocks(PAGE, "sh", "text"):
        if block in scripts:
            script = block
        else:
            quoted.append(invented(block, steps[script].output))
    assert quoted
    assert [passage for passages in quoted for passage in passages] == []


def test_the_readme_shows_the_same_cell_and_its_runs(steps):
    readme, output = CHECKOUT / "README.md", "".join(run.output for run in steps.values())
    assert blocks(readme, "yaml") == blocks(PAGE, "yaml")
    green, red = blocks(readme, "text")
    assert invented(green, output) + invented(red, output) == []
