"""The bodies of a point's requests."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from random import Random

# Each unit has one width, so a prompt of any length is a slice of one pool that is encoded once.
# The ids lie above the special tokens that open a vocabulary and below the end of the smallest.
_IDS = range(10_000, 29_000)
# Common enough to be one token each in the usual vocabularies.
_WORDS = """
    able also area away back base best body book both call care case city come cost data days deal does done
    door down each else even ever face fact fall feel file find fire five food form four free from full game
    give good half hand hard have head help here high hold home hour idea into just keep kind know land last
    late lead left less life like line list live long look lost love made main make many mean mind more most
    move much must name near need news next note once only open over page part past plan play post rate read
    real rest road role room rule said same show side site size some soon sort step stop such sure take talk
    team tell term test text than that them then they this time told took town true turn type unit upon used
    very view want week well went were what when will with word work year your
"""
_POOL = 1 << 16
_FRESH = 16
_PLACE = "\0prompt\0"


@dataclass(frozen=True)
class Target:
    """Where a point's requests go, and how their prompts are made."""

    url: str
    """Without `/v1`."""
    headers: dict[str, str] = field(repr=False)
    chat: bool
    token_ids: bool
    seed: int
    nonce: int


@dataclass(frozen=True)
class Scale:
    """How many tokens a server counts in a prompt of so many units (words, or ids)."""

    slope: float = 1
    offset: float = 0

    def units(self, tokens: int) -> int:
        return round((tokens - self.offset) / self.slope)


@dataclass(frozen=True)
class RequestSpec:
    index: int
    input: int
    output: int
    units: int
    shared_units: int
    place: float
    """Where in the pool its prompt lies, from 0 to 1."""
    fields: Mapping[str, object]
    """The body, but for the prompt."""


class Prompts:
    """`seed` decides the bulk of each prompt. Its first units are random, so that no cache has seen it.

    A shared prefix opens with units drawn from `nonce`, which all processes of one point are given.
    """

    def __init__(self, target: Target, longest: int) -> None:
        self._token_ids, self._chat = target.token_ids, target.chat
        units = [f",{id_}" for id_ in _IDS] if target.token_ids else [f" {word}" for word in _WORDS.split()]
        self._units = [unit.encode() for unit in units]
        self._width = len(units[0])
        self._pool = memoryview(self._draw(Random(target.seed), _POOL + longest))
        self._prefix = memoryview(self._draw(Random(target.nonce), _FRESH) + self._pool)
        self._fresh = Random()

    def body(self, spec: RequestSpec) -> list[bytes | memoryview]:
        """In parts, of which the long ones are views of the pool."""
        prompt = {"messages": [{"role": "user", "content": _PLACE}]} if self._chat else {"prompt": _PLACE}
        text = json.dumps({**spec.fields, **prompt}, separators=(",", ":"))
        head, _, tail = text.encode().rpartition(json.dumps(_PLACE).encode())
        fresh = min(_FRESH, spec.units - spec.shared_units)
        start = int(spec.place * _POOL) * self._width
        shared = self._prefix[: spec.shared_units * self._width]
        own = self._draw(self._fresh, fresh)
        bulk = self._pool[start : start + (spec.units - spec.shared_units - fresh) * self._width]
        if not self._token_ids:
            return [head + b'"', shared, own, bulk, b'"' + tail]
        # The first id goes without its comma.
        middle = (shared[1:], own, bulk) if shared else (shared, own[1:], bulk)
        return [head + b"[", *middle, b"]" + tail]

    def _draw(self, random: Random, count: int) -> bytes:
        return b"".join(random.choices(self._units, k=count))
