"""Rules for any cell."""

import math
import re
from collections import defaultdict
from dataclasses import replace

from pydantic import JsonValue

from servegate.backends.engine import DATA_PARALLEL, PIPELINE_PARALLEL
from servegate.backends.flags import decoded, leaves
from servegate.backends.rules.rule import Problems, Rule, RuleContext
from servegate.backends.tiers.budget import tensor_parallel
from servegate.catalog.cell import BackendName
from servegate.catalog.checks import VISIBILITY
from servegate.catalog.problem import FieldPath
from servegate.gates.perf.spec import FixedLength, Range
from servegate.gates.traces.spec import Traces

_FLAGGED: tuple[BackendName, ...] = ("vllm", "sglang", "atom")
_SWITCH = re.compile(r"-*(enable|disable|no|trust|enforce|skip|use|lazy)[-_]")
_TRUTH = {"true": "true", "yes": "true", "on": "true", "false": "false", "no": "false", "off": "false"}
_CORPUS_TOKENS = {"_256k": 256_000, "": 1_000_000}
"""About the longest request of an AgentX corpus, by the end of its name."""


def _repeated_flag(subject: RuleContext) -> Problems:
    spellings = defaultdict(list)
    for key in subject.cell.args:
        if "." not in key.partition("=")[0]:
            spellings[subject.flags.name(key).replace("--no-", "--", 1)].append(key)
    for first, *others in spellings.values():
        if others:
            yield ("args", others[-1]), f"{first} is given too; keep one (`null` removes an inherited flag)"


def _string_boolean(subject: RuleContext) -> Problems:
    for key, value in subject.cell.args.items():
        if isinstance(config := decoded(value), dict):
            yield from _strings_in(config, ("args", key))
        elif isinstance(value, str) and value.lower() in _TRUTH and _SWITCH.match(key):
            yield ("args", key), f'"{value}" is a string; write true for the bare flag, or null to drop it'
    for name, task in subject.cell.accuracy.items():
        yield from _strings_in(task.gen_kwargs, ("accuracy", name, "gen_kwargs"))


def _strings_in(config: dict[str, JsonValue], field: FieldPath) -> Problems:
    for path, leaf in leaves(config):
        truth = _TRUTH.get(leaf.lower()) if isinstance(leaf, str) else None
        # `off` and its kin are ordinary words, but for a switch.
        if truth and (truth == str(leaf).lower() or _SWITCH.match(path[-1])):
            yield field, f'{path[-1]} is the string "{leaf}"; write {truth} without quotes'


def _flag_value(subject: RuleContext) -> Problems:
    for key, value in subject.cell.args.items():
        if not isinstance(value, str):
            continue
        if re.fullmatch(r"\d+( \d+)+", value):
            yield ("args", key), f"this is one word; write a list, [{', '.join(value.split())}]"
        # Two braces, or one and a percent sign, start a chat template.
        elif re.match(r"\{(?![{%#])", value) and not isinstance(decoded(value), dict):
            yield ("args", key), "these braces hold neither JSON nor a name of for_each; mend them"
    if (fraction := subject.requested.memory_fraction) is not None and not 0 < fraction <= 1:
        flag = "--mem-fraction-static" if subject.cell.backend == "sglang" else "--gpu-memory-utilization"
        yield subject.flags.field(flag), f"{fraction:g} is no fraction; write one above 0 and up to 1"


def _tensor_parallel(subject: RuleContext) -> Problems:
    cell, flags = subject.cell, subject.flags
    # SGLang's attention ranks are carved out of its tensor-parallel group.
    shared = cell.backend == "sglang" and "--enable-dp-attention" in flags
    others = [PIPELINE_PARALLEL] if shared else [PIPELINE_PARALLEL, DATA_PARALLEL]
    sizes = [tensor_parallel(cell), *(size for flag in others if (size := flags.integer(flag) or 1) > 1)]
    if 0 < cell.gpus.count < math.prod(sizes):
        ranks = " x ".join(map(str, sizes))
        fix = "raise gpus.count, or lower gpus.tensor_parallel, which defaults to it"
        yield ("gpus", "tensor_parallel"), f"{ranks} ranks do not fit {cell.gpus.count} GPUs; {fix}"


def _visible_devices(subject: RuleContext) -> Problems:
    for name in VISIBILITY:
        if subject.cell.gpus.count and name in subject.cell.env:
            yield ("env", name), "remove it; gpus.count says how many the server gets"


def _corpus_context(subject: RuleContext) -> Problems:
    context = subject.requested.context_length
    for name, load in subject.cell.perf.items():
        if context and isinstance(load, Traces) and load.traces.startswith("semianalysis_"):
            longest = next(size for end, size in _CORPUS_TOKENS.items() if load.traces.endswith(end))
            if 0 < context < longest:
                fix = "raise the context, or take a corpus that is capped below it"
                yield (
                    ("perf", name, "traces"),
                    f"its requests reach {longest:,} tokens, not {context:,}; {fix}",
                )


def _context_length(subject: RuleContext) -> Problems:
    context, flags = subject.requested.context_length, subject.flags
    if context is None:
        return
    flag = "--context-length" if "--context-length" in flags else "--max-model-len"
    if context <= 0:
        yield flags.field(flag), f"{context} is no context length; give a positive one, or remove the flag"
        return
    for name, task in subject.cell.accuracy.items():
        if task.max_tokens >= context:
            yield (
                ("accuracy", name, "max_tokens"),
                f"{task.max_tokens} leaves no room for a prompt in {flag} {context}; lower it or raise that",
            )
    for name, load in subject.cell.perf.items():
        if isinstance(load, FixedLength):
            longest = sum(n.max if isinstance(n, Range) else n for n in (load.input, load.output))
            if longest > context:
                yield (
                    ("perf", name),
                    f"{longest} tokens do not fit {flag} {context}; shorten it or raise that",
                )


def _token_ids(subject: RuleContext) -> Problems:
    for name, load in subject.cell.perf.items():
        if (
            isinstance(load, FixedLength)
            and load.prompts == "token_ids"
            and not subject.backend.dialect.token_ids
        ):
            yield ("perf", name, "prompts"), f"{subject.cell.backend} takes only text; use `auto` or `text`"


def _forced_accuracy(subject: RuleContext) -> Problems:
    if not subject.cell.accuracy:
        return
    fix = "a cell that forces acceptance cannot have accuracy tasks; move them to an unforced cell"
    if subject.cell.speculation and subject.cell.speculation.forced:
        yield ("speculation", "forced"), fix
    elif forced := subject.backend.forced(replace(subject.command, env=subject.env)):
        yield forced.field, fix


RULES = (
    Rule("repeated_flag", "The engine silently keeps only one of them", _repeated_flag, _FLAGGED),
    Rule("string_boolean", 'Engines read the string "false" as true', _string_boolean, _FLAGGED),
    Rule("flag_value", "The engine would refuse it, once the weights are downloaded", _flag_value, _FLAGGED),
    Rule("tensor_parallel", "Each rank needs a GPU", _tensor_parallel),
    Rule("visible_devices", "A run leases whichever GPUs are free", _visible_devices),
    Rule("corpus_context", "Dropping the longest traces changes the workload", _corpus_context),
    Rule("context_length", "The server rejects a request that outgrows its context", _context_length),
    Rule("token_ids", "The server rejects a prompt of token ids", _token_ids),
    Rule("forced_accuracy", "Forced acceptance keeps wrong draft tokens", _forced_accuracy, firm=True),
)
