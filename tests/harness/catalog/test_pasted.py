"""A recipe's lines, pasted into a cell as they are."""

import json
import subprocess

import pytest

from servegate.backends.rules import rule_problems
from servegate.catalog.command_line import split_variables, split_words
from servegate.cli import main

RECIPE = """\
model: {name: m, repo: org/m}
cells:
  a:
    backend: vllm
    image: vllm/vllm-openai-rocm:v1
    quick_check: true
    env: {B: own}
    args: |
      #!/bin/bash
      set -euo pipefail
      export A="x y" B=2  # why
      export HIP_VISIBLE_DEVICES=4,5; export EMPTY=
      C=0123 \\
      vllm serve org/m \\
        --host 0.0.0.0 --port=8000 --served-model-name theirs --tensor-parallel-size=2 --max-num-seqs 4
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_whole_recipe_plans_on_our_address(tmp_path, capsys, newline):
    (tmp_path / "c.yaml").write_text(RECIPE, newline=newline)
    assert main(["plan", "--cell-catalog=c.yaml", "--cell=m-a", "--format=json"]) == 0
    (plan,) = json.loads(capsys.readouterr().out)
    flags = dict(zip(plan["argv"][3::2], plan["argv"][4::2], strict=True))
    assert (flags["--host"], flags["--tensor-parallel-size"], flags["--max-num-seqs"]) == (
        "127.0.0.1",
        "2",
        "4",
    )
    assert not {"8000", "theirs"} & set(plan["argv"])
    assert plan["env"].items() >= {"A": "x y", "B": "own", "EMPTY": "", "C": "0123"}.items()
    assert plan["env"].get("HIP_VISIBLE_DEVICES") != "4,5"


@pytest.mark.parametrize(
    "fields",
    [
        "env: |\n  export A=1\n  B=2",
        "args: env A=1 B=2 vllm serve org/m",
        "args: export A=1 && B=2 vllm serve",
    ],
)
def test_variables_may_be_set_in_any_of_the_usual_ways(cell, fields):
    assert (cell(fields).env, cell(fields).args) == ({"A": "1", "B": "2"}, {})


@pytest.mark.parametrize(
    "words",
    [
        "--a $N --b=${N}x $MORE $NONE",
        """--a "$MORE" --b "it is $N" --c '$N'""",
        '--a "$JSON" --b $BOTH # $UNSET',
        '--a "$ODD" --b $ODD',
    ],
)
def test_the_recipes_own_variables_are_read_as_bash_reads_them(words):
    lines = """set -x; N=8; export MORE="--m $N" NONE=\nJSON='{"k": "$N"}' BOTH=$N,$MORE; ODD="it's;a|b"\n"""
    by_bash = subprocess.run(["bash", "-c", f"{lines}printf '%s\\n' {words}"], capture_output=True, text=True)
    read = split_words(split_variables(lines + words)[1])
    assert read == by_bash.stdout.splitlines()


def test_a_size_may_be_a_variable(cell):
    assert cell("args: |\n  TP=4\n  PORT=1\n  vllm serve $MODEL --port $PORT -tp ${TP}").gpus.count == 4


@pytest.mark.parametrize(
    ("fields", "count", "tensor"),
    [
        ("args: -tp 8", 8, None),
        ("args: -tp 2 -dp 2 -pp 2", 8, 2),
        ("args: --data-parallel-size 8\ngpus: 8", 8, 1),
        ("args: -tp 4\ngpus: {arch: gfx950}", 4, None),
        ("args: -tp 1\nimage: rocm/vllm:1", 1, None),
        ("args: -tp 1\nimage: vllm/vllm-openai-cpu:1", 0, None),
    ],
)
def test_the_sizes_give_the_gpus(cell, fields, count, tensor):
    pasted = cell(fields)
    assert (pasted.gpus.count, pasted.gpus.tensor_parallel, rule_problems(pasted)) == (count, tensor, [])


@pytest.mark.parametrize("fields", ["args: -tp 8\ngpus: 4", "args: -tp many", "args: {--port: 8000}"])
def test_what_contradicts_the_cell_or_was_not_pasted_is_still_refused(cell, fields):
    assert [problem.rule for problem in rule_problems(cell(fields))] == ["owned_flag"]


def test_a_custom_server_keeps_its_address_and_gets_no_gpus(cells):
    loaded = cells("b: {backend: custom, command: [serve]}\na: {extends: b, args: --host any --port 1 -tp 2}")
    assert loaded["a"].cell.args == {"--host": "any", "--port": 1, "-tp": 2}
    assert loaded["a"].cell.gpus.count == 0


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("args: export PATH=$PATH:/x; vllm serve", "args: PATH: '$' needs a shell"),
        ("env: export A=$(nproc)", "env: A: '$' needs a shell"),
        ("env: export A=1; pip install x", "env: expected a map"),
        ("args: A=1 vllm serve org/other", "the command serves org/other"),
        ('args: M=org/other; vllm serve "${M}"', "the command serves org/other"),
        ("args: |\n  python3 patch.py\n  export A=1\n  vllm serve -tp 2", "'export' starts a second command"),
        ("args: vllm serve org/m\n  export A=1", "'export' starts a second command"),
        ("args: |\n  vllm serve org/m\n  A=1", "'A' starts a second command"),
        ("args: |\n  vllm serve --a\n\n  # test\n  vllm bench serve --b", "'vllm' starts a second command"),
        ("args: |\n  vllm serve --a  # why\n  curl localhost", "'curl' starts a second command"),
        ("args: |\n  cd /x\n  vllm serve", "not 'cd'; keep only variables and then the server's command"),
        ("args: A=1; vllm serve --a $AB", "'$' needs a shell"),
        ("args: python3 patch.py && vllm serve org/m", "'vllm' starts a second command"),
        ("args: HF_TOKEN=hunter2 vllm serve org/m", "env.HF_TOKEN: looks like a secret"),
    ],
)
def test_a_mistake_in_the_recipe_is_named(problem, fields, message):
    assert message in problem(fields)
    assert "hunter2" not in problem(fields)


@pytest.mark.parametrize(
    ("fields", "warned"),
    [
        ("image: rocm/vllm:1", True),
        ("image: lmsysorg/sglang:v1", True),
        ("image: rocm/vllm:1, gpus: 0", False),
        ("image: rocm/vllm:1, args: -tp 2", False),
        ("image: vllm/vllm-openai-cpu:1", False),
    ],
)
def test_check_warns_of_a_gpu_image_without_gpus(tmp_path, capsys, fields, warned):
    (tmp_path / "c.yaml").write_text(
        f"model: {{name: m, repo: org/m}}\ncells: {{a: {{backend: vllm, {fields}}}}}"
    )
    assert main(["check", "c.yaml", "--cell=m-a"]) == 0
    assert ("warning: m-a: gpus: is not set" in capsys.readouterr().out) == warned
