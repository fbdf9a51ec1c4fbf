"""Rules for any cell."""

from collections import defaultdict
from dataclasses import replace

from servegate.backends.flags import decoded, leaves
from servegate.backends.rulebook.rule import Breaches, Rule, Subject
from servegate.backends.tiers.budget import tensor_parallel
from servegate.catalog.perf import FixedLength, Range

_SWITCHES = ("--enable-", "--disable-", "--no-", "--trust-")


def _repeated_flag(subject: Subject) -> Breaches:
    spellings = defaultdict(list)
    for key in subject.cell.args:
        if "." not in key.partition("=")[0]:
            spellings[subject.flags.name(key).replace("--no-", "--", 1)].append(key)
    for first, *others in spellings.values():
        if others:
            yield ("args", others[-1]), f"{first} is given too; keep one (`null` removes an inherited flag)"


def _string_boolean(subject: Subject) -> Breaches:
    for key, value in subject.cell.args.items():
        for path, leaf in leaves(decoded(value) if str(value).startswith("{") else value):
            if not isinstance(leaf, str) or leaf.lower() not in ("true", "false"):
                continue
            if path:
                yield ("args", key), f'{path[-1]} is the string "{leaf}"; write {leaf.lower()} without quotes'
            elif key.startswith(_SWITCHES):
                yield ("args", key), f'"{leaf}" is a string; write true for the bare flag, or null to drop it'


def _tensor_parallel(subject: Subject) -> Breaches:
    size, count = tensor_parallel(subject.cell), subject.cell.gpus.count
    if 0 < count < size:
        yield ("gpus", "tensor_parallel"), f"{size} ranks do not fit {count} GPUs; raise gpus.count"


def _context_length(subject: Subject) -> Breaches:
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


def _token_ids(subject: Subject) -> Breaches:
    for name, load in subject.cell.perf.items():
        if (
            isinstance(load, FixedLength)
            and load.prompts == "token_ids"
            and not subject.backend.dialect.token_ids
        ):
            yield ("perf", name, "prompts"), f"{subject.cell.backend} takes only text; use `auto` or `text`"


def _forced_accuracy(subject: Subject) -> Breaches:
    if not subject.cell.accuracy:
        return
    fix = "a cell that forces acceptance cannot have accuracy tasks; move them to an unforced cell"
    if subject.cell.speculation and subject.cell.speculation.forced:
        yield ("speculation", "forced"), fix
    elif forced := subject.backend.forced(replace(subject.command, env=subject.env)):
        yield forced.field, fix


RULES = (
    Rule(
        "repeated_flag",
        "The engine silently keeps only one of them",
        _repeated_flag,
        ("vllm", "sglang", "atom"),
    ),
    Rule(
        "string_boolean",
        'Engines read the string "false" as true',
        _string_boolean,
        ("vllm", "sglang", "atom"),
    ),
    Rule("tensor_parallel", "Each rank needs a GPU", _tensor_parallel),
    Rule("context_length", "The server rejects a request that outgrows its context", _context_length),
    Rule("token_ids", "The server rejects a prompt of token ids", _token_ids),
    Rule("forced_accuracy", "Forced acceptance keeps wrong draft tokens", _forced_accuracy, firm=True),
)
