"""Reads the names out of a `-m` expression. It imports nothing slow: every pytest run loads it."""

import re

_ARGUMENTS = re.compile(r"""\(\s*\w+\s*=(?:'[^']*'|"[^"]*"|[^)'"])*\)""")


def signed_names(markexpr: str) -> list[tuple[str, bool]]:
    """Each name, and whether it stands under an even number of `not`s. pytest judges the syntax."""
    names = []
    groups = [True]
    positive = True
    for token in re.findall(r"[()]|[^\s()]+", _ARGUMENTS.sub(" ", markexpr)):
        if token == "not":
            positive = not positive
            continue
        if token == "(":
            groups.append(positive)
        elif token == ")":
            groups = groups[:-1] or [True]
        elif token not in ("and", "or"):
            names.append((token, positive))
        positive = groups[-1]
    return names


def positive_names(markexpr: str) -> set[str]:
    return {name for name, positive in signed_names(markexpr) if positive}
