"""The precision rules that a model declares."""

from functools import partial

from servegate.backends.flags import same, words
from servegate.backends.rulebook.rule import Breaches, Rule, Subject
from servegate.catalog.cell import Model, PrecisionRule


def rules(model: Model) -> list[Rule]:
    return [
        Rule(name, rule.reason.rstrip("."), partial(_check, rule)) for name, rule in model.precision.items()
    ]


def _check(rule: PrecisionRule, subject: Subject) -> Breaches:
    cell, flags = subject.cell, subject.flags
    image_may_set_it = subject.image_env is None and cell.image and cell.runtime != "process"
    for name, wanted in rule.env.items():
        found = subject.env.get(name)
        if found is None and not image_may_set_it:
            yield ("env", name), f"{name} is not set; set it to {wanted}"
        elif found is not None and found != wanted:
            setter = "the cell" if name in subject.command.env else "the image"
            yield ("env", name), f"{setter} sets {name} to {found}; set it to {wanted} in `env`"
    for flag, value in (rule.if_given | rule.args).items():
        if (flag in flags or flag in rule.args) and not same(flags.get(flag), value):
            given = flags.text(flag) if flag in flags else "not given"
            yield flags.field(flag), f"{flag} is {given}; set it to {' '.join(words(value)) or 'true'}"
    for flag in rule.without:
        if flag in flags:
            yield flags.field(flag), f"{flag} is not allowed; remove it"
