"""An `lm_eval` command line, as accuracy tasks."""

import argparse
import json
import re
import shlex
from typing import Any

from servegate.errors import InputError
from servegate.importers.cells import Note
from servegate.importers.document import literal

Task = dict[str, Any]
"""Fields of an `AccuracyTask`."""

_APIS = {"local-completions": "completions", "local-chat-completions": "chat"}
_MODEL_ARGS = {"num_concurrent": "concurrency", "max_gen_toks": "max_tokens", "timeout": "timeout"}
# These say where the server is and how lm-eval reaches it, which is the harness's business.
_CONNECTION_ARGS = (
    *("model", "base_url", "max_retries", "max_length", "trust_remote_code"),
    *("tokenized_requests", "tokenizer", "tokenizer_backend"),
)
_VALUED = "model model_args gen_kwargs tasks num_fewshot limit output_path batch_size"
_SWITCHES = "apply_chat_template fewshot_as_multiturn log_samples trust_remote_code"
_LITERALS = {"true": True, "false": False, "none": None}
TEMPLATE_NOTE = "the chat template is applied by the server (api: chat), not by lm-eval on completions"


def read_command(command: str, note: Note) -> dict[str, Task] | None:
    """Its tasks by name, or None for a command that is not lm-eval against a server."""
    try:
        words = shlex.split(command.replace("\\\n", " "))
    except ValueError:
        raise InputError("a quote is never closed") from None
    start = next((n for n, word in enumerate(words) if re.fullmatch(r"(.*/)?lm[_-]eval", word)), None)
    if start is None:
        return None
    options, unknown = _options(words[start + 1 :])
    if options.model not in _APIS or not options.tasks:
        return None
    for word in unknown:
        if word.startswith("--"):
            note(f"client_command: {word.partition('=')[0]} is left out")
    task: Task = {"api": _APIS[options.model], "shots": options.num_fewshot, "concurrency": 1}
    if options.apply_chat_template and task["api"] != "chat":
        note(TEMPLATE_NOTE)
        task["api"] = "chat"
    if str(options.fewshot_as_multiturn).lower() == "false":
        note("--fewshot_as_multiturn false is left out; chat examples are sent as turns")
    if options.limit and options.limit.isdecimal():
        task["limit"] = options.limit
    elif options.limit:
        note(f"--limit {options.limit} is left out; set `limit` to a number of questions")
    task |= model_args(options.model_args or "", note) | _gen_kwargs(options.gen_kwargs or "")
    if undefined := re.search(r"\$\{?(\w+)", f"{task} {options.tasks}"):
        raise InputError(f"the entry does not define ${undefined[1]}; write its value")
    return {name: task | {"task": name} for name in options.tasks.split(",")}


def model_args(text: str, note: Note) -> Task:
    task = {}
    for key, value in _pairs(text).items():
        if key in _MODEL_ARGS:
            task[_MODEL_ARGS[key]] = value
        elif key not in _CONNECTION_ARGS:
            note(f"lm-eval's model argument {key} is left out")
    return task


def _options(words: list[str]) -> tuple[argparse.Namespace, list[str]]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    for name in _VALUED.split():
        parser.add_argument(f"--{name}")
    for name in _SWITCHES.split():
        parser.add_argument(f"--{name}", nargs="?", const=True)
    try:
        return parser.parse_known_args(words)
    except argparse.ArgumentError as error:
        raise InputError(str(error)) from None


def _gen_kwargs(text: str) -> Task:
    given = _pairs(text)
    given.pop("do_sample", None)
    # In this order, because lm-eval prefers max_tokens to max_gen_toks.
    fields = {"max_gen_toks": "max_tokens", "max_tokens": "max_tokens", "until": "stop"}
    task = {field: given.pop(key) for key, field in fields.items() if key in given}
    if isinstance(task.get("stop"), str):
        task["stop"] = [task["stop"]]
    return task | {"gen_kwargs": given}


def _pairs(text: str) -> dict[str, Any]:
    """`a=1,b=x` or one JSON object, as lm-eval takes either."""
    if text.lstrip().startswith("{"):
        try:
            return dict(json.loads(text))
        except (ValueError, RecursionError):
            raise InputError("lm-eval's arguments start with { but are not valid JSON") from None
    pairs = (pair.strip().partition("=") for pair in text.split(",") if pair.strip())
    return {key: literal(value, _LITERALS) for key, _, value in pairs}
