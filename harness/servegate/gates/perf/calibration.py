"""Finds how many words make a text prompt of a given length, with no tokenizer at hand."""

from collections.abc import Callable

from servegate.loadgen.prompts import Scale
from servegate.record.verdict import Verdict, fault_error

_SHORT, _LONGER = 16, 48
_REFINEMENTS = 3


def calibrate(count: Callable[[int], int], shortest: int, longest: int) -> Scale:
    """`count` asks the server how many tokens a prompt of so many words has.

    Two short probes come first, because a guess at the full length could overrun the context.
    """
    base = count(_SHORT)

    def through(words: int, tokens: int) -> Scale:
        slope = (tokens - base) / (words - _SHORT)
        if slope <= 0:
            raise fault_error(
                Verdict.INVALID,
                "the server's `usage` does not follow the prompt, so no input length can be set",
                evidence=f"{base} prompt tokens for {_SHORT} words, {tokens} for {words}",
            )
        return Scale(slope, base - slope * _SHORT)

    scale = through(_LONGER, count(_LONGER))
    tried = {_LONGER}
    for _ in range(_REFINEMENTS):
        words = scale.units(longest)
        if words < _LONGER or words in tried:
            break
        tried.add(words)
        scale = through(words, count(words))
    if scale.units(shortest) < 1:
        raise fault_error(
            Verdict.CONFIG,
            f"an input of {shortest} tokens is too short: the server adds {scale.offset:.0f} to every prompt",
            advice="Raise `input`, or use `api: completions`, which has no chat template.",
        )
    return scale
