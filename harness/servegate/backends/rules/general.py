"""Rules for any cell."""

import math
import re
from collections import defaultdict

from pydantic import JsonValue

from servegate.backends.flags import decoded, leaves
from servegate.backends.rules.rule import RuleContext, RuleSet
from servegate.backends.tiers import tensor_parallel
from servegate.catalog.checks import VISIBILITY
from servegate.catalog.parallel import DATA_PARALLEL, PIPELINE_PARALLEL
from servegate.catalog.spec import FieldPath, Problems

_SWITCH = re.compile(r"-*(enable|disable|no|trust|enforce|skip|use|lazy)[-_]")
_TRUTH = {"true": "true", "yes": "true", "on": "true", "false": "false", "no": "false", "off": "false"}

RULES = RuleSet()


@RULES.rule("repeated_flag", "The engine silently keeps only one of them", on_flags=True)
def _repeated_flag(context: RuleContext) -> Problems:
    spellings = defaultdict(list)
    for key in context.cell.args:
        if "." not in key.partition("=")[0]:
            spellings[context.flags.name(key).replace("--no-", "--", 1)].append(key)
    for first, *others in spellings.values():
        if others:
            yield ("args", others[-1]), f"{first} is given too; keep one (`null` removes an inherited flag)"


@RULES.rule("string_boolean", 'Engines read the string "false" as true', on_flags=True)
def _string_boolean(context: RuleContext) -> Problems:
    for key, value in context.cell.args.items():
        if isinstance(config := decoded(value), dict):
            yield from string_booleans(config, ("args", key))
        elif isinstance(value, str) and value.lower() in _TRUTH and _SWITCH.match(key):
            yield ("args", key), f'"{value}" is a string; write true for the bare flag, or null to drop it'


def string_booleans(config: dict[str, JsonValue], field: FieldPath) -> Problems:
    for path, leaf in leaves(config):
        truth = _TRUTH.get(leaf.lower()) if isinstance(leaf, str) else None
        # `off` and its kin are ordinary words, but for a switch.
        if truth and (truth == str(leaf).lower() or _SWITCH.match(path[-1])):
            yield field, f'{path[-1]} is the string "{leaf}"; write {truth} without quotes'


@RULES.rule("flag_value", "The engine would refuse it", on_flags=True)
def _flag_value(context: RuleContext) -> Problems:
    for key, value in context.cell.args.items():
        if not isinstance(value, str):
            continue
        if re.fullmatch(r"\d+( \d+)+", value):
            yield ("args", key), f"this is one word; write a list, [{', '.join(value.split())}]"
        # Two braces, or one and a percent sign, start a chat template.
        elif re.match(r"\{(?![{%#])", value) and not isinstance(decoded(value), dict):
            yield ("args", key), "starts with {, but is neither valid JSON nor a name from for_each; mend it"
    if (fraction := context.requested.memory_fraction) is not None and not 0 < fraction <= 1:
        sglang = "--mem-fraction-static"
        flag = sglang if sglang in context.flags else "--gpu-memory-utilization"
        yield context.flags.field(flag), f"{fraction:g} is out of range; write one above 0 and up to 1"


@RULES.rule("tensor_parallel", "Each rank needs a GPU")
def _tensor_parallel(context: RuleContext) -> Problems:
    cell, flags = context.cell, context.flags
    # SGLang's attention ranks are carved out of its tensor-parallel group.
    shared = cell.backend == "sglang" and "--enable-dp-attention" in flags
    others = [PIPELINE_PARALLEL] if shared else [PIPELINE_PARALLEL, DATA_PARALLEL]
    sizes = [tensor_parallel(cell), *(size for flag in others if (size := flags.integer(flag) or 1) > 1)]
    if 0 < cell.gpus.count < math.prod(sizes):
        ranks = " x ".join(map(str, sizes))
        fix = "raise gpus.count, or lower gpus.tensor_parallel, which defaults to it"
        yield ("gpus", "tensor_parallel"), f"{ranks} ranks do not fit {cell.gpus.count} GPUs; {fix}"


@RULES.rule("visible_devices", "A run takes whichever GPUs are free")
def _visible_devices(context: RuleContext) -> Problems:
    for name in VISIBILITY:
        if context.cell.gpus.count and name in context.cell.env:
            yield ("env", name), "remove it; gpus.count says how many the server gets"


@RULES.rule("context_length", "The server rejects a request that outgrows its context")
def _context_length(context: RuleContext) -> Problems:
    if (length := context.requested.context_length) is not None and length <= 0:
        fix = f"{length} cannot be a context length; give a positive one, or remove the flag"
        yield context.flags.field(context.context_flag), fix


# Gates hold their own settings to these two.
STRING_BOOLEAN, CONTEXT_LENGTH = _string_boolean, _context_length
