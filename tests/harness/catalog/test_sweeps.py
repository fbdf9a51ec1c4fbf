"""Switches and pairs in `for_each`, as `servegate plan` and `check` show them."""

import json

import pytest

from servegate.cli import main

EAGER = 'args: {--enforce-eager: "{e}"}'
PAIR = 'args: {--max-num-seqs: "{c}"}, gpus: "{tp}"'


@pytest.fixture
def servegate(tmp_path, capsys):
    def run(fields, *words):
        cell = f"backend: vllm, image: 'x/y:z', perf: {{s: {{input: 8, output: 8}}}}, {fields}"
        (file := tmp_path / "cells.yaml").write_text(
            f"model: {{name: m, repo: o/m}}\ncells:\n  a: {{{cell}}}"
        )
        return main([*words, f"--cell-catalog={file}", "-m", "m"]), *capsys.readouterr()

    return run


@pytest.fixture
def plan(servegate):
    def commands(fields):
        status, output, errors = servegate(fields, "plan", "--format=json")
        assert status == 0, errors
        return {cell["id"].removeprefix("m-a_"): " ".join(cell["argv"]) for cell in json.loads(output)}

    return commands


@pytest.mark.parametrize(
    ("fields", "off"),
    [
        (f"for_each: {{e: [true, false]}}, {EAGER}", "efalse"),
        (f"for_each: {{e: [true, ~]}}, {EAGER}", "enull"),
        (f"for_each: [{{e: true}}, {{e: null}}], {EAGER}", "enull"),
        ('for_each: {e: [True, False]}, args: "--seed 1 --enforce-eager {e}"', "efalse"),
    ],
)
def test_a_switch_gives_a_cell_with_the_flag_and_one_without(plan, fields, off):
    commands = plan(fields)
    assert list(commands) == ["etrue", off]
    assert commands["etrue"] == f"{commands[off]} --enforce-eager"


def test_a_value_may_name_a_flag_and_false_stays_a_value_in_json(plan):
    commands = plan('for_each: {e: [enforce-eager, no-enforce-eager]}, args: "vllm serve o/m --{e}"')
    assert [each.split()[-1] for each in commands.values()] == ["--enforce-eager", "--no-enforce-eager"]
    assert '{"x":false}' in plan('for_each: {e: [false]}, args: {--hf-overrides: {x: "{e}"}}')["efalse"]


@pytest.mark.parametrize(
    "pairs",
    [
        "[{tp: 4, c: 8}, {c: 16, tp: 8}]",
        "{size: [{tp: 4, c: 8}, {tp: 8, c: 16}]}",
        '{"tp, c": [[4, 8], [8, 16]]}',
    ],
)
def test_pairs_leave_out_their_product(plan, pairs):
    commands = plan(f"for_each: {pairs}, {PAIR}")
    assert list(commands) == ["tp4_c8", "tp8_c16"]
    assert "--tensor-parallel-size 8" in commands["tp8_c16"]
    assert "--max-num-seqs 16" in commands["tp8_c16"]


def test_a_quoted_null_is_a_word_and_only_the_cells_args_hold_switches(plan):
    assert plan('for_each: {e: [a, "null"]}, args: {--x: "{e}"}')["enull"].endswith("--x null")
    assert '{"k":false}' in plan('for_each: {e: [false]}, args: {--x: {args: {k: "{e}"}}}')["efalse"]


def test_a_role_sweeps_a_switch(servegate):
    roles = f"roles: {{prefill: {{gpus: 1}}, decode: {{gpus: 1, {EAGER}}}}}"
    status, output, errors = servegate(f"for_each: {{e: [true, false]}}, {roles}", "plan")
    assert (status, output.count("--enforce-eager")) == (0, 1), output + errors


def test_pairs_combine_with_lists(plan):
    commands = plan(f"for_each: {{size: [{{tp: 4, c: [8, 9]}}, {{tp: 8, c: 16}}], k: [a, b]}}, {PAIR}")
    assert list(commands) == [f"{size}_k{k}" for size in ("tp4_c8", "tp4_c9", "tp8_c16") for k in "ab"]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ("for_each: [{tp: 4, c: 8}, {tp: 8}]", "for_each: only one of entries 1 and 2 has 'c'; give each"),
        ("for_each: [{tp: 4}, {tp: 4}]", "for_each: entry 2 makes the cell _tp4 again; remove one"),
        ("for_each: [{tp: 4}, 8]", "for_each: entry 2: expected a map, as in [{tp: 4, c: 8},"),
        ("for_each: {p: [{c: 4}], c: [1]}", "for_each: c is given twice"),
        ("for_each: {p: [[4, 8]]}", "pairs are written [{tp: 4, c: 8},"),
        ('for_each: {"tp, c": [[4, 8], [8]]}', "one value for each name"),
        ('for_each: {p: [{c: 4}]}, args: {--seed: "{p.c}"}', "args.--seed: a paired value goes by its own"),
        ('for_each: {e: [true, false]}, args: {--a.b: "{e}"}', 'write ["true", "false"] in for_each'),
        ('for_each: [{e: --x}, {e: null}], args: "--y {e}"', "e holds a flag and null"),
        ('for_each: {e: [--x, null]}, args: "--y {e}"', 'write e: [true, false], and in args --x: "{e}"'),
        ('for_each: {e: [null]}, env: {A: "x{e}"}', "env.A: {e} is null, which can only be a whole value"),
    ],
)
def test_a_mistake_is_told_with_its_file_field_and_fix(servegate, fields, message):
    status, *streams = servegate(fields, "check")
    assert status != 0
    assert "cells.yaml:3: " in "".join(streams)
    assert message in "".join(streams)
