"""The probes that ask for a hidden code: by length, by concurrency, and from the prefix cache."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import cycle, islice

from servegate.gates.probes.codes import SHORT, Codes, Question
from servegate.gates.probes.ladder import Condition, Grade, Ladder, Trial
from servegate.gates.probes.plan import CACHE_PROMPTS, CONTROL, DEPTHS, lengths, requests_at
from servegate.text import percent

_BATCHES = 8
_MANY = _BATCHES * CONTROL
_LINGER = (4, 24)
_LEAST_HITS = 0.1
"""Of the cache probe's tokens, of which two thirds can hit."""
_PREFILL = (SHORT, 3 * SHORT)


def probe_length(ladder: Ladder, codes: Codes, longest: int) -> None:
    def rung(tokens: int) -> Condition:
        def ask() -> list[Trial]:
            # Where only some depths fail, more questions at the others would hide that.
            missed = [
                depth
                for depth, trial in zip(DEPTHS, own.trials, strict=False)
                if trial.grade in (Grade.WRONG, Grade.CORRUPT)
            ]
            return codes.ask(
                [codes.question(tokens, at) for at in islice(cycle(missed or DEPTHS), len(DEPTHS))]
            )

        # A pool or a batch that is smaller than the context is a limit, and no fault.
        own = Condition(str(tokens), ask, _BATCHES, optional=tokens > lengths(longest)[0])
        return own

    # Short questions cost little, and a large control lets a few long ones prove more.
    control = codes.short("short", CONTROL, 4 * _BATCHES)
    if ladder.require(control):
        again = codes.short("short again", CONTROL // 2, _BATCHES)
        _climb(ladder, control, again, SHORT, lengths(longest), rung, "after {} tokens")


def probe_concurrency(ladder: Ladder, codes: Codes, levels: Sequence[int]) -> None:
    def rung(streams: int) -> Condition:
        def question() -> Question:
            # Replies of different lengths end apart, and long ones last until the batch is full.
            return codes.question(random.randint(*_PREFILL), linger=random.randint(*_LINGER) + streams // 8)

        return Condition(
            str(streams),
            lambda: codes.ask(
                [question() for _ in range(requests_at(streams))], streams, crowded=streams > 1
            ),
            _BATCHES,
        )

    alone = rung(1)
    if ladder.holds(alone):
        again = codes.short("alone again", CONTROL // 2, _BATCHES)
        _climb(ladder, alone, again, 1, levels, rung, "after concurrency {}")
        return
    # A model that answers in a batch is not too weak to answer alone.
    batched = (each for each in map(rung, [n for n in levels if n <= CONTROL]) if ladder.holds(each))
    if not ((control := next(batched, None)) and ladder.fails(alone, control)):
        ladder.require(alone)


def _climb(
    ladder: Ladder,
    control: Condition,
    again: Condition,
    good: int,
    sizes: Sequence[int],
    rung: Callable[[int], Condition],
    lasting: str,
) -> None:
    """Up to the first size that fails. Then the control once more, as the damage may last."""
    bad = None
    below: list[Trial] = []
    for size in sizes:
        condition = rung(size)
        # The rungs that held are many more answers than the control has, and show a smaller loss.
        held = Condition(f"up to {good}", list, 1, trials=[*control.trials, *below], asked=1)
        if ladder.fails(condition, control) or (len(below) > _MANY and ladder.fails(condition, held)):
            bad = size
            break
        if condition.refused:
            ladder.notes.append(
                f"The probe went no further, as the server refused {size}{condition.example()}."
            )
            break
        good, below = size, below + (condition.trials if condition.held else [])
    if ladder.fails(again, control, lasting.format(bad or good)):
        ladder.notes.append("The server stayed broken: it now fails the questions that it answered at first.")
    elif bad:
        ladder.narrow(good, bad, rung, control, rounds=3)


def probe_cache(ladder: Ladder, codes: Codes, tokens: int) -> None:
    batches: list[list[list[Trial]]] = []

    def fresh() -> Iterator[Question]:
        """One at a time, as the count of the first brings the others nearer to their length."""
        return (codes.question(tokens, at) for at in islice(cycle(DEPTHS), CACHE_PROMPTS))

    def turns(question: Question) -> list[Trial]:
        """One right after the other, before a small pool can drop the prompt."""
        ladder.current = cold
        trials = codes.ask([question])
        said = trials[0].said if trials[0].grade is Grade.RIGHT else None
        for condition, later in ((hit, question), (extended, codes.extended(question, said))):
            ladder.current = condition
            trials += codes.ask([replace(later, earlier=question.body)])
        return trials

    def turn(label: str, index: int) -> Condition:
        def ask() -> list[Trial]:
            if own.asked == len(batches):
                batches.append([turns(question) for question in fresh()])
            return [trials[index] for trials in batches[own.asked]]

        own = Condition(label, ask, _BATCHES // 2)
        return own

    cold, hit, extended = turn("cold", 0), turn("cache hit", 1), turn("extended turn", 2)
    both_cold = Condition(
        "both turns cold", lambda: codes.ask([*map(codes.extended, fresh())]), _BATCHES // 2
    )
    watch = codes.sender.service.watch
    short = codes.short("short", CONTROL // 2, _BATCHES)
    if not ladder.require(short):
        return
    with watch.measuring():
        holds = ladder.holds(cold)
    if not holds:
        # The first hit may have broken the server for the cold prompts after it.
        if not ladder.fails(codes.short("short again", CONTROL // 2, _BATCHES), short, "after a cache hit"):
            if len(cold.graded(Grade.CORRUPT)) > 1:
                ladder.fails(cold, short)
            ladder.cannot_tell(cold)
        return
    ladder.fails(hit, cold)
    ladder.fails(extended, both_cold)
    if (rate := watch.activity().counters.hit_rate) is not None and rate < _LEAST_HITS:
        ladder.untold = (
            f"only {percent(rate)} of the tokens were cache hits; is the prompt longer than a block?"
        )
