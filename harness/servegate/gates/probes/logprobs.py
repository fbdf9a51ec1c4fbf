"""Measures logprobs: decode against prefill, prefill against itself, and those of fixed passages."""

import hashlib
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from itertools import takewhile
from statistics import fmean
from typing import Any

from servegate.client.client import Body
from servegate.client.reply import RequestError
from servegate.gates.probes.measurement import Logprobs
from servegate.gates.probes.sender import Answer, Sender

GENERATED = 48
"""Tokens after each passage's first half."""
_FLOOR = -30.0
"""Engines write a probability of zero as -9999, which would decide any mean alone."""
_FEWEST = 64
_STREAMS = 8


class UnsupportedError(Exception):
    """The server gives no logprobs of the kind that is needed."""


class NanError(Exception):
    """A logprob is no number."""


@dataclass(frozen=True)
class _Scored:
    request: Body
    tokens: list[str]
    logprobs: list[float]
    prompt_ids: list[int] | None = None
    ids: list[int] | None = None
    text: str = ""


@dataclass(frozen=True)
class Worst:
    """The generation that prefill agreed with least."""

    generated: Body
    scored: Body
    evidence: list[str]


@cache
def passages() -> list[str]:
    return (files(__package__) / "passages.txt").read_text(encoding="utf-8").strip().split("\n\n")


def passages_hash() -> str:
    return hashlib.sha256("\n\n".join(passages()).encode()).hexdigest()[:12]


def measure_logprobs(sender: Sender, scorer: Sender) -> tuple[Logprobs, Worst]:
    """`sender` generates, and `scorer` gives prompts' logprobs. Raises `UnsupportedError` or `NanError`."""
    _score(scorer, passages()[:1], 1)
    generated = _generate(sender)
    fixed = _score(scorer, passages(), 1)
    # Other neighbours in the batch, and so other kernels. Healthy MoE routing magnifies that difference.
    pairs = list(zip(fixed, _score(scorer, passages(), _STREAMS), strict=True))
    noise = [gap for one, other in pairs for gap in _gaps(one.logprobs[1:], other.logprobs[1:])]
    again = _score_again(scorer, generated)
    decode = [_gaps(one.logprobs, other.logprobs) for one, other in zip(generated, again, strict=True)]
    if sum(map(len, decode)) < _FEWEST:
        raise UnsupportedError("the server made too few tokens that can be scored again as they were made")
    worst = max(range(len(decode)), key=lambda at: _mean(decode[at]))
    measured = Logprobs(
        noise=_mean(noise),
        decode=_mean(gap for gaps in decode for gap in gaps),
        passages=[_packed(each.logprobs[1:]) for each in fixed],
    )
    return measured, _worst(generated[worst], again[worst], decode[worst])


def _generate(sender: Sender) -> list[_Scored]:
    """At temperature 1, where SGLang's logprobs are the model's own too."""
    fields: Body = {"max_tokens": GENERATED, "temperature": 1, "top_p": 1, "return_token_ids": True}
    fields |= sender.endpoint.dialect.sampled
    fields["logprobs"] = True if sender.chat else 1
    openings = [" ".join(words[: len(words) // 2]) for words in (text.split(" ") for text in passages())]
    bodies = [sender.prompt(text, stream=False) | fields for text in openings]
    (first,) = sender.all(bodies[:1])
    if isinstance(first, RequestError) and first.refused:
        bodies = [{key: value for key, value in body.items() if key != "return_token_ids"} for body in bodies]
    return list(map(_read, bodies, sender.all(bodies, _STREAMS)))


def _score(sender: Sender, prompts: Sequence[Any], streams: int) -> list[_Scored]:
    """Without the one token that has to be generated. Both engines compute these with no prefix cache."""
    fields: Body = {"echo": True, "logprobs": 1, "max_tokens": 1}
    bodies = [sender.body({"prompt": prompt} | fields, stream=False) for prompt in prompts]
    scored = list(map(_read, bodies, sender.all(bodies, streams)))
    if any(len(each.logprobs) < 3 for each in scored):
        raise UnsupportedError("the server gives no logprobs for a prompt's tokens")
    return [_Scored(each.request, each.tokens[:-1], each.logprobs[:-1]) for each in scored]


def _score_again(sender: Sender, generated: Sequence[_Scored]) -> list[_Scored]:
    """The generated tokens alone. As ids where the server takes them, and otherwise as text."""
    if all(each.prompt_ids and each.ids for each in generated):
        try:
            scored = _score(sender, [[*(each.prompt_ids or ()), *(each.ids or ())] for each in generated], 1)
            starts = [len(each.prompt_ids or ()) for each in generated]
            return [
                _Scored(it.request, it.tokens[at:], it.logprobs[at:])
                for it, at in zip(scored, starts, strict=True)
            ]
        except UnsupportedError:
            pass
    if "messages" in generated[0].request:
        raise UnsupportedError(
            "a chat can be scored again only as token ids, which the server does not give or take"
        )
    openings = [str(each.request["prompt"]) for each in generated]
    starts = [len(each.tokens) for each in _score(sender, openings, _STREAMS)]
    scored = _score(
        sender, [opening + each.text for opening, each in zip(openings, generated, strict=True)], 1
    )
    kept = []
    for each, it, at in zip(generated, scored, starts, strict=True):
        # Text may split into other tokens than it was made of, and then the two have read different things.
        same = len(
            list(takewhile(lambda pair: pair[0] == pair[1], zip(each.tokens, it.tokens[at:], strict=False)))
        )
        kept.append(_Scored(it.request, it.tokens[at : at + same], it.logprobs[at : at + same]))
    return kept


def _read(body: Body, answer: Answer) -> _Scored:
    if isinstance(answer, RequestError):
        # vLLM cannot write such a reply, and answers 400 or 500.
        if "Out of range float values" in answer.evidence:
            raise NanError(answer.evidence)
        if answer.refused or answer.status == 501:
            raise UnsupportedError(f"the server refuses a request for logprobs: {answer}: {answer.evidence}")
        raise answer
    try:
        choice = answer.document["choices"][0]
        given = choice["logprobs"]
        if "messages" in body:
            tokens, values = ([entry[key] for entry in given["content"]] for key in ("token", "logprob"))
        else:
            tokens, values = given["tokens"], given["token_logprobs"]
        numbers = [math.nan if value is None or math.isnan(value) else max(value, _FLOOR) for value in values]
    except (LookupError, TypeError):
        raise UnsupportedError("the server's replies hold no logprobs") from None
    # A prompt's first token has none.
    if broken := sum(map(math.isnan, numbers[bool(body.get("echo")) :])):
        raise (UnsupportedError if broken == len(values) and None in values else NanError)(
            f"{broken} of a reply's {len(numbers)} logprobs are not numbers"
        )
    prompt_ids = choice.get("prompt_token_ids") or answer.document.get("prompt_token_ids")
    ids = choice.get("token_ids") or choice.get("response_token_ids")  # SGLang's name on chat
    return _Scored(body, tokens, numbers, prompt_ids, ids, answer.text)


def _gaps(one: Sequence[float], other: Sequence[float]) -> list[float]:
    return [abs(first - second) for first, second in zip(one, other, strict=False)]


def _mean(gaps: Iterable[float]) -> float:
    return fmean(list(gaps) or [0])


def _packed(logprobs: Sequence[float]) -> str:
    return " ".join(str(round(-1000 * value)) for value in logprobs)


def _worst(generated: _Scored, scored: _Scored, gaps: Sequence[float]) -> Worst:
    def line(label: str, logprobs: Sequence[float]) -> str:
        shown = zip(generated.tokens[start : start + 5], logprobs[start:], strict=False)
        return f"{label}: {', '.join(f'{token!r} {value:.2f}' for token, value in shown)}"

    start = max(0, max(range(len(gaps)), key=gaps.__getitem__, default=0) - 2)
    evidence = [line("as a prompt", scored.logprobs), line("as generated", generated.logprobs)]
    return Worst(generated.request, scored.request, evidence)
