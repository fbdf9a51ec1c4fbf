"""The questions of `servegate_arithmetic`, our own task, which needs no download."""

import hashlib
import itertools

from servegate.gates.accuracy.rows import Question

NAME = "servegate_arithmetic"
_LARGEST_TERM = 11
_QUESTIONS = 100
_SEED = 1


def splits() -> dict[str, list[Question]]:
    """Every sum of two small numbers, shuffled. No example is also a question."""
    pairs = sorted(itertools.product(range(1, _LARGEST_TERM + 1), repeat=2), key=_place)
    rows = [{"question": f"What is {a} + {b}?", "answer": str(a + b)} for a, b in pairs]
    return {"test": rows[:_QUESTIONS], "train": rows[_QUESTIONS:]}


def _place(pair: tuple[int, ...]) -> bytes:
    # random.shuffle may change between Python releases, and baselines would not survive that.
    return hashlib.sha256(f"{_SEED} {pair}".encode()).digest()
