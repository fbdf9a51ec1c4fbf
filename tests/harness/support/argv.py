"""A command's flags, in a form that two spellings of one command share."""

import json
from contextlib import suppress


def flags_of(words):
    """Each flag with its values, in order. `--a=1` is `--a 1`, and JSON is compared by what it holds."""
    flags = []
    for word in words:
        if word.startswith("-") and not word[1].isdigit():
            name, equals, word = word.partition("=")
            flags.append((name, []))
            if not equals:
                continue
        with suppress(ValueError):
            word = json.loads(word)
        flags[-1][1].append(word)
    return flags
