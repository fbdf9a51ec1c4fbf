import json

import pytest

from servegate.errors import InputError

WORKFLOW = """\
on: [pull_request]
jobs:
  lint:
    strategy: {matrix: {include: [{python: "3.12"}]}}
  accuracy:
    runs-on: ${{ matrix.runner }}
    strategy:
      matrix:
        include:
          - model_name: Big-FP8 TP4
            model_path: org/Big-FP8
            extra_args: --tensor-parallel-size 4 --mem-fraction-static 0.85
            env_vars: |
              SGLANG_USE_AITER=0
            lm_eval_use_chat_completions: "1"
            lm_eval_num_fewshot: ""
            accuracy_test_threshold: 0.90
            runner: linux-mi308-8
"""
LM_EVAL = "lm_eval --model local-completions --tasks gsm8k --output_path ${OUTPUT_PATH}"


def row(**fields):
    return {"model_name": "M", "model_path": "org/M", "accuracy_threshold": 0.9, **fields}


def test_a_workflow_saved_on_windows_gives_its_matrix_with_the_hidden_defaults(imported, tmp_path):
    file = tmp_path / "workflow.yaml"
    file.write_bytes(WORKFLOW.replace("\n", "\r\n").encode("utf-8-sig"))
    (cell,) = imported("atom", file, "sglang").cells
    assert (cell.id, cell.gpus.count, cell.gpus.arch) == ("big_fp8-ci_sglang_tp4", 4, ("gfx942",))
    assert (cell.args["--mem-fraction-static"], cell.args["--kv-cache-dtype"]) == (0.85, "fp8_e4m3")
    assert (cell.env["SGLANG_USE_AITER"], cell.env["AITER_QUICK_REDUCE_QUANTIZATION"]) == ("0", "INT4")
    task = cell.accuracy["gsm8k"]
    assert (task.api, task.shots, task.threshold) == ("chat", 3, 0.9)


@pytest.mark.parametrize("data", [row(), {"include": [row()]}, {"matrix": {"include": [row()]}}])
def test_a_matrix_or_one_row_of_it_is_enough(imported, data):
    assert [cell.model.repo for cell in imported("atom", data, "atom").cells] == ["org/M"]


def test_json_with_a_bom_and_crlf_in_its_variables_is_read(imported, tmp_path):
    file = tmp_path / "rows.json"
    file.write_bytes(json.dumps([row(env_vars="A=1\r\nB=x=y\r\n")]).encode("utf-8-sig"))
    assert imported("atom", file, "atom").cells[0].env == {"A": "1", "B": "x=y"}


def test_the_vllm_script_has_the_last_word_on_prefix_caching(imported):
    entry = row(extra_args="--enable-prefix-caching --kv_cache_dtype auto -tp 2 -dp 2")
    (cell,) = imported("atom", [entry], "vllm").cells
    assert [flag for flag in cell.args if "prefix" in flag] == ["--no-enable-prefix-caching"]
    assert [value for flag, value in cell.args.items() if "dtype" in flag] == ["auto"]
    assert (cell.gpus.count, cell.gpus.tensor_parallel) == (4, 2)


def test_quoted_json_keeps_its_types(imported):
    config = {"a": None, "b": "8", "c": False, "d": "", "e": [1.0, "on"], "f_g": {}, "<<": 1}
    (cell,) = imported("atom", [row(extraArgs=f"--hf-overrides '{json.dumps(config)}'")], "atom").cells
    value = cell.args["--hf-overrides"]
    assert json.dumps(json.loads(value) if isinstance(value, str) else value) == json.dumps(config)


def test_names_that_clash_or_are_reserved_get_ids_of_their_own(imported):
    rows = [row(), row(), row(model_path="other/M"), row(model_path="org/perf")]
    assert len({cell.id for cell in imported("atom", rows, "atom").cells}) == 4


def test_a_client_command_gives_its_settings_and_names_those_it_cannot(imported):
    command = (
        "lm_eval --model local-chat-completions --apply_chat_template --tasks gsm8k --limit 200"
        " --model_args model=${MODEL_PATH},num_concurrent=10,timeout=1800,eos_string=x"
        " --gen_kwargs max_tokens=12288,temperature=0,top_p=1 --system_instruction 'Be brief'"
    )
    result = imported("atom", [row(client_command=command)], "atom")
    task = result.cells[0].accuracy["gsm8k"]
    assert (task.api, task.limit, task.concurrency, task.timeout) == ("chat", 200, 10, 1800)
    assert (task.max_tokens, task.gen_kwargs) == (12288, {"temperature": 0, "top_p": 1})
    assert "eos_string" in result.notes
    assert "--system_instruction" in result.notes


def test_variables_that_the_entry_or_its_script_defines_are_filled_in(imported):
    command = f"{LM_EVAL} --num_fewshot ${{LM_EVAL_NUM_FEWSHOT}} --limit ${{N:-50}}${{ZEROS:-}}"
    rows = [
        row(client_command=command, env_vars="N="),
        row(client_command=command, lm_eval_num_fewshot=20, env_vars="N=7", extraArgs="--max-num-seqs $N"),
    ]
    cells = imported("atom", rows, "vllm").cells
    assert [(cell.accuracy["gsm8k"].shots, cell.accuracy["gsm8k"].limit) for cell in cells] == [
        (3, 50),
        (20, 7),
    ]
    assert cells[1].args["--max-num-seqs"] == 7


def test_an_odd_entry_is_named_and_the_rest_are_imported(imported):
    result = imported(
        "atom",
        "- {model_path: org/A, accuracy_threshold: 94}\n"
        "- {model_path: org/B, env_vars: A=1, env_vars: A=2}\n"
        "- 3\n"
        "- {model_path: org/C}\n",
        "atom",
    )
    assert [cell.model.repo for cell in result.cells] == ["org/C"]
    for reason in ("entry 1: accuracy_threshold: ", "source.yaml:2: repeated", "entry 3: expected a map"):
        assert reason in result.notes.partition("Left out:")[2]
    assert result.notes.endswith("Imported 1 cell; 3 left out.\n")


def test_a_threshold_for_another_client_is_not_applied_to_ours(imported):
    result = imported("atom", [row(client_command="python3 my_eval.py")], "atom")
    assert result.cells[0].accuracy["gsm8k"].threshold is None
    assert "client_command is not lm_eval" in result.notes


def test_what_is_left_out_is_named_and_a_secret_is_never_printed(imported):
    env = "HF_TOKEN=hunter2\nHIP_VISIBLE_DEVICES=0,1\nCACHE=${HOME}/x"
    result = imported(
        "atom", [row(env_vars=env, extraArgs="--server-port 9 --api-key hunter2", new=1)], "atom"
    )
    assert (result.cells[0].env, result.cells[0].args) == ({}, {})
    for name in ("HF_TOKEN", "HIP_VISIBLE_DEVICES", "CACHE", "--server-port", "--api-key", "new"):
        assert f"  {name} " in result.notes
    assert "hunter2" not in result.notes + result.file.read_text()


def test_a_cell_that_breaks_a_rule_is_printed_and_said_to(imported):
    result = imported("atom", [row(extraArgs="--method mtp --spec-decode-acceptance-length 2")], "atom")
    assert "To mend before these cells can run:\n  m-ci_atom_m: " in result.notes


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("", "is empty"),
        ("a: [1", "source.yaml:1: not valid YAML"),
        ({"jobs": {"lint": None}}, "holds no ATOM entries"),
        ([3], "entry 1: expected a map"),
        ([{"model_name": "a\nb"}], r"entry 1 (a\nb): model_path: is required"),
        ([row(accuracy_threshold=94)], "entry 1 (M): accuracy_threshold: "),
        ([row(extraArgs="--x '{")], "quote that is never closed"),
        ([row(extraArgs="-tp many")], "-tp needs a whole number"),
        ([row(extraArgs="--mem-fraction-static 0.8")], "try --backend sglang"),
        ([row(env_vars="A")], "NAME=value"),
        ([row(env_vars="A=\0")], "holds a NUL"),
        ([row(model_name="\ud800")], "half a Unicode character"),
        ([row(client_command="lm_eval --tasks")], "client_command: argument --tasks"),
        ([row(client_command=f"{LM_EVAL} --limit 9 --num_fewshot $SHOTS")], "does not define $SHOTS"),
        ([row(lm_eval_extra_model_args="max_gen_toks=lots")], "max_tokens: "),
    ],
)
def test_bad_input_gives_one_line_and_no_catalog(imported, capsys, source, message):
    with pytest.raises(InputError) as raised:
        imported("atom", source, "atom")
    assert message in str(raised.value)
    assert "\n" not in str(raised.value)
    assert capsys.readouterr().out == ""


def test_broken_json_and_a_missing_file_are_named(imported, tmp_path):
    file = tmp_path / "rows.json"
    with pytest.raises(InputError, match=r"rows\.json: cannot be read"):
        imported("atom", file, "atom")
    file.write_text('[\n{"a": 1,}]')
    with pytest.raises(InputError, match=r"rows\.json:2: not valid JSON"):
        imported("atom", file, "atom")
