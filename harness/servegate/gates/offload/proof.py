"""Shows that a KV offload tier works: fill the cache, push it out of the GPU, ask again."""

import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

from pydantic import JsonValue

from servegate import clock
from servegate.client.client import Client
from servegate.client.endpoint import Endpoint, Watch
from servegate.client.reply import Reply, RequestError, excerpt
from servegate.gates.offload.measurement import OffloadProof
from servegate.record.activity import Counters
from servegate.record.verdict import Verdict, fault_error

_PROMPTS = 4
# ATOM loads nothing under 8192 tokens back, and checkpoints some models' state only that often.
_PROMPT_TOKENS = 20000
_FILLER_TOKENS = 32768
_ANSWER_TOKENS = 8
_SAMPLE_WORDS = 64
# In pools. Barely more than one at first, lest the prompts leave a small host tier too.
_PUSHES = (1.2, 2.4)
_FLUSH_SECONDS = 120
_WORDS = (
    *("red", "blue", "green", "old", "new", "small", "tall", "warm", "cold", "slow", "house", "river"),
    *("tree", "road", "stone", "bird", "ship", "field", "door", "hill", "and", "near", "under", "with"),
)


class OffloadServer(Protocol):
    """What the proof needs of a supervisor."""

    @property
    def endpoint(self) -> Endpoint: ...

    @property
    def settings(self) -> Mapping[str, JsonValue]: ...

    def counters(self) -> Counters: ...


@dataclass
class _Prompt:
    """A long prompt that hides a code, and the answers that it got before it left the GPU."""

    text: str
    code: str
    tokens: int
    answers: list[Reply]

    def held(self, answer: Reply) -> bool:
        """Greedy output varies a little from run to run; recalling the code does not."""
        if any(self.code in earlier.text for earlier in self.answers):
            return self.code in answer.text
        return any(_agree(answer, earlier) for earlier in self.answers)


def _agree(one: Reply, other: Reply) -> bool:
    """Under speculation, ATOM runs past the budget by as many tokens as its last step accepted."""
    short, long = sorted((one, other), key=lambda reply: len(reply.text))
    overshot = (long.completion_tokens or 0) > (short.completion_tokens or 0) >= _ANSWER_TOKENS
    return long.text.startswith(short.text) if overshot and short.text else long.text == short.text


def prove_offload(server: OffloadServer, watch: Watch, seed: int, *, forced: bool = False) -> OffloadProof:
    """`forced`: the acceptance length is forced, so that only an answer's first token is the model's."""
    try:
        return _ProofRun(server, watch, seed, forced).run()
    except RequestError as error:
        watch.check()
        evidence = excerpt(error.evidence, server.endpoint)
        raise fault_error(
            Verdict.INVALID, f"a request of the offload proof failed: {error}", evidence=evidence
        ) from None


class _ProofRun:
    """One run of the proof against one server."""

    def __init__(self, server: OffloadServer, watch: Watch, seed: int, forced: bool) -> None:
        self._answer_tokens = 1 if forced else _ANSWER_TOKENS
        # Kimi's and DeepSeek's tokenizers keep a space apart from digits, so a lone token would be the space.
        self._question = "As said above, the door code is" + (" " if forced else "")
        self._server = server
        self._endpoint = server.endpoint
        self._client = Client(server.endpoint)
        self._watch = watch
        self._random = random.Random(f"offload {seed}")
        pool = server.settings.get("kv_pool_tokens")
        self._pool = int(pool) if isinstance(pool, int | float) and pool > 0 else None
        self._tokens_per_word = 1.0
        self._pushed = 0

    def run(self) -> OffloadProof:
        if self._server.counters() == Counters():
            return self._impossible("the engine has no metrics, so nothing can show a hit in the host tier")
        if self._pool is None and self._endpoint.dialect.flush is None:
            return self._impossible(
                "the size of the GPU's KV pool is unknown, and the engine cannot flush it"
            )
        self._tokens_per_word = self._prompt_tokens(self._ask(self._words(_SAMPLE_WORDS), 1)) / _SAMPLE_WORDS
        self._watch.progress("offload proof: filling the cache")
        prompts = [self._fill() for _ in range(_PROMPTS)]

        proof = self._impossible("the GPU's cache was not flushed, and the size of its KV pool is unknown")
        if self._flush():
            # vLLM answers 200 even when it reset nothing, so a miss here settles nothing.
            proof = self._ask_again(prompts)
            if proof.host_hits:
                return proof
        if self._pool is None:
            return proof
        for pools in _PUSHES:
            self._push(int(pools * self._pool))
            proof = self._ask_again(prompts)
            if not proof.problems:
                break
        return proof

    def _impossible(self, problem: str) -> OffloadProof:
        return OffloadProof(prompts=0, pushed_tokens=0, host_hits=None, answers_held=0, problems=[problem])

    def _fill(self) -> _Prompt:
        code = str(self._random.randrange(100, 1000))
        note = f"The door code is {code}. "
        text = f"{self._words(4)}. {note * 2}\n{self._filler(_PROMPT_TOKENS)}.\n{self._question}"
        # Twice: some tiers store only what was used again, and a cache hit may word its answer differently.
        replies = [self._ask(text, self._answer_tokens) for _ in range(2)]
        return _Prompt(text, code, self._prompt_tokens(replies[0]), replies)

    def _flush(self) -> bool:
        if self._endpoint.dialect.flush is None:
            return False
        try:
            self._client.command(self._endpoint.dialect.flush, self._watch, timeout=_FLUSH_SECONDS)
        except RequestError:
            return False
        return True

    def _push(self, tokens: int) -> None:
        goal = self._pushed + tokens
        while self._pushed < goal:
            self._watch.progress(f"offload proof: {self._pushed}/{goal} tokens pushed")
            self._pushed += self._prompt_tokens(self._ask(self._filler(_FILLER_TOKENS), 1))

    def _ask_again(self, prompts: list[_Prompt]) -> OffloadProof:
        self._watch.progress("offload proof: asking again")
        before = self._settled_counters()
        held = sum(prompt.held(self._ask(prompt.text, self._answer_tokens)) for prompt in prompts)
        growth = self._settled_counters().since(before)
        asked = sum(prompt.tokens for prompt in prompts)
        proof = OffloadProof(
            prompts=len(prompts),
            pushed_tokens=self._pushed,
            stored_tokens=asked + self._pushed,
            host_hits=growth.offload_hits,
            answers_held=held,
        )
        if not growth.offload_hits and (growth.prefix_hits or 0) > asked / 2:
            proof.problems.append(f"the prompts were still on the GPU after {self._pushed} other tokens")
        return proof

    def _settled_counters(self) -> Counters:
        settled = clock.monotonic() + self._endpoint.dialect.counter_lag
        while (left := settled - clock.monotonic()) > 0:
            self._watch.beat()
            self._watch.check()
            clock.sleep(min(left, 0.2))
        return self._server.counters()

    def _filler(self, tokens: int) -> str:
        """Text that shares no block with any other, and fits both the context and the pool."""
        limits = [limit // 2 for limit in (self._endpoint.context_length, self._pool) if limit]
        return self._words(max(1, int(min([tokens, *limits]) / self._tokens_per_word)))

    def _words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=count))

    def _ask(self, prompt: str, max_tokens: int) -> Reply:
        reply = self._client.complete({"prompt": prompt, "max_tokens": max_tokens}, self._watch)
        self._watch.beat()
        return reply

    def _prompt_tokens(self, reply: Reply) -> int:
        if not reply.prompt_tokens:
            raise RequestError("the reply has no usage, so the tokens sent cannot be counted")
        return reply.prompt_tokens
