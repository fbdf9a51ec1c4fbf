import pytest

from servegate.catalog.command_line import parse_flags
from servegate.errors import InputError

TRAPS = [
    "1",
    "0123",
    "1.10",
    "0.90",
    "1e-3",
    "on",
    "no",
    "0x1F",
    "1_000",
    "12:30",
    "2026-01-01",
    ".inf",
    "-1",
]
FILE = """\
model:
  name: m
  repo: r
cells:
  a:
    backend: vllm  # café
    gpus: {count: 8, arch: [gfx950]}
    args: |
      --a 1 \\
      --b
"""


@pytest.mark.parametrize("text", TRAPS)
def test_yamls_traps_change_no_value(cell, text):
    written = cell(f"env:\n  X: {text}\nargs:\n  --x: {text}\n  --list: [{text}]")
    given = cell("", f"env.X={text}", f"args.--x={text}", f"model.revision={text}")
    pasted = cell(f"args: --x {text}")
    assert [written.env["X"], given.env["X"], given.model.revision] == [text] * 3
    assert [str(one.args["--x"]) for one in (written, given, pasted)] == [text] * 3
    assert str(written.args["--list"][0]) == text


def test_a_boolean_in_env_is_its_text(cell):
    assert cell("env: {A: true, B: False, C: ''}").env == {"A": "true", "B": "False", "C": ""}


def test_an_all_digit_revision_keeps_its_zeros(load):
    entries = load(FILE.replace("repo: r", "repo: r\n  revision: 0012e45")).entries
    assert entries["m-a"].cell.model.revision == "0012e45"


def test_json_values_have_json_types(cell):
    args = cell("args: {--j: {a: false, b: 'false', c: 1e-3, d: 0123, e: no, f: null, g: [1, .5]}}").args
    assert args["--j"] == {
        "a": False,
        "b": "false",
        "c": 0.001,
        "d": "0123",
        "e": "no",
        "f": None,
        "g": [1, 0.5],
    }


@pytest.mark.parametrize(
    "saved",
    [
        FILE.replace("\n", "\r\n").encode(),
        FILE.encode("utf-8-sig"),
        FILE.encode("utf-16"),
        FILE.replace("cells:", "\n\ncells:  \n").encode(),
        FILE.replace("vllm", "vLLM").replace("gfx", "GFX").replace("name: m", "name: M").encode(),
    ],
    ids=["crlf", "bom", "utf-16", "blank lines", "letter case"],
)
def test_a_file_means_the_same_however_it_was_saved(load, saved):
    assert load(saved).entries["m-a"].cell.model_dump() == load(FILE).entries["m-a"].cell.model_dump()


@pytest.mark.parametrize(
    ("line", "flags"),
    [
        ("", {}),
        ("--a --b=2 -tp 8 --c=", {"--a": True, "--b": 2, "-tp": 8, "--c": ""}),
        ("--seed -1 --sizes 1 2 4 --t true", {"--seed": -1, "--sizes": [1, 2, 4], "--t": "true"}),
        ("""--j '{"a": [1], "b": false}' --l '[1, 2]'""", {"--j": {"a": [1], "b": False}, "--l": "[1, 2]"}),
        ('--j "{\\"a\\": 1}" --s "two words"', {"--j": {"a": 1}, "--s": "two words"}),
        (
            "--a 1 \\\n  --b 2 \\\r\n --c\\\n --d # why\n--e x#y",
            {"--a": 1, "--b": 2, "--c": True, "--d": True, "--e": "x#y"},
        ),
        ("--a\xa01 --a 1 --p '$x;'", {"--a": 1, "--p": "$x;"}),
        ("vllm serve $MODEL \\\n --a 1", {"--a": 1}),
        ("python3 -m sglang.launch_server --a 1", {"--a": 1}),
        ("vllm serve m  # or add --b\n --a 1", {"--a": 1}),
        ("--a\n vllm\n --b \\\n B=1 --c 'x\ncd y'", {"--a": "vllm", "--b": "B=1", "--c": "x\ncd y"}),
    ],
)
def test_a_pasted_command_line_becomes_flags(line, flags):
    assert parse_flags(line) == flags


def test_backslashes_survive_yamls_folding(cell):
    assert cell("args: --a 1 \\\n  --b 2").args == {"--a": 1, "--b": 2}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--a 'open", "never closed"),
        ("--tp $TP", "needs a shell"),
        ('--tp "${TP}"', "needs a shell"),
        ("--a > log", "needs a shell"),
        ("--a 1 \u2014b", "typographic"),
        ("--a-b 1 --a_b 2", "given twice"),
        ("vllm serve --a=1 org/m", "belongs to no flag"),
        ("X=1 vllm serve m", "variables go in env"),
    ],
)
def test_a_command_line_that_would_be_misread_is_refused(line, message):
    with pytest.raises(InputError, match=message):
        parse_flags(line)


@pytest.mark.parametrize("head", ["vllm serve org/m", "vllm serve $MODEL", "vllm serve /data/weights"])
def test_a_pasted_launcher_that_may_mean_this_cell_is_dropped(cell, head):
    assert cell(f"args: {head} --a 1").args == {"--a": 1}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("args: vllm serve org/other --a 1", "args: the command serves org/other, but model.repo is org/m"),
        ("args: python3 -m sglang.launch_server --a 1", "the command starts sglang, but backend is vllm"),
        ("command: [serve]", "command: is only for the custom backend"),
        ("gpus: {arch: gfx950}", "gpus.count: is required with arch"),
        ("gpus: {count: 8, arch: MI355X}", "write its architecture, gfx950"),
        ("accuracy: {gsm8k: {threshold: 93%}}", "write a fraction from 0 to 1"),
        ("accuracy: {gsm8k: {threshold: '0,93'}}", "write a decimal point"),
        ("timeouts: {start: 2h}", "times are in seconds"),
        ("perf: {p: {input: 8k, output: 1}}", "write it out"),
        ("perf: {p: {input: 8, output: 1, concurrency: 1 8 32}}", "write [1, 8, 32]"),
        ("env: {A: 0,1}", "a comma ends a value between braces"),
        ("tags: Café", "write 'cafe'"),
        ("env: [A=1]", "as in {NAME: value}"),
    ],
)
def test_a_common_slip_is_refused_with_its_cause(problem, fields, message):
    assert problem(fields).startswith("c.yaml:5: ")
    assert message in problem(fields)


def test_a_field_that_slipped_out_of_its_cell_breaks_that_cell(cells):
    loaded = cells("a:\n  backend: vllm\nenv: {A: 1}\nperf:\n  backend: vllm")
    assert [str(one) for one in loaded["a"].problems] == [
        "c.yaml:5: env: stands among the cells; indent it under a"
    ]
    assert [key for key, entry in loaded.items() if entry.cell] == ["perf"]


def test_a_cell_indented_with_tabs_breaks_alone(load):
    entries = load(f"{FILE}\tb:\n\t\tbackend: vllm\n  c: {{backend: vllm}}\n".encode()).entries
    assert {key: bool(entry.cell) for key, entry in entries.items()} == {
        "m-a": True,
        "m-b": False,
        "m-c": True,
    }
    assert "c.yaml:11: cells.b: not valid YAML: a tab" in str(entries["m-b"].problems[0])


def test_a_no_break_space_is_named_as_the_cause(problem):
    assert "a no-break space" in problem("note:\xa0text\nimage: a")
