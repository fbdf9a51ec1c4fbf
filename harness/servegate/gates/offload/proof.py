"""Shows that a KV offload tier works: fill the cache, push it out of the GPU, ask again."""

import random
from dataclasses import dataclass

from pydantic import Field

from servegate.client.reply import Reply, RequestError
from servegate.gates.base import Service
from servegate.record.activity import Counters
from servegate.record.result import Measurement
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


class OffloadProof(Measurement):
    prompts: int
    pushed_tokens: int
    """Tokens sent to push the prompts out of the GPU's cache."""
    host_hits: float | None
    """Growth of the host tier's hit counter when they were asked again."""
    answers_held: int
    problems: list[str] = Field(default_factory=list)
    """Why the proof could not be carried out."""
    stored_tokens: int = 0
    """All that the proof sent. A smaller tier may have dropped the prompts to make room."""
    tier_tokens: int | None = None
    """What the host tier is sure to hold: 0 where its size is unknown, None where nobody looked."""

    def figures(self) -> dict[str, float | None]:
        return {"host_hits": self.host_hits}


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


def prove_offload(service: Service, seed: int) -> OffloadProof:
    try:
        return _ProofRun(service, seed).run()
    except RequestError as error:
        service.watch.check()
        cause = f"a request of the offload proof failed: {error}"
        raise fault_error(Verdict.INVALID, cause, evidence=service.endpoint.excerpt(error.evidence)) from None


class _ProofRun:
    def __init__(self, service: Service, seed: int) -> None:
        # Under a forced acceptance length, only an answer's first token is the model's.
        forced = bool(service.forced_acceptance)
        self._answer_tokens = 1 if forced else _ANSWER_TOKENS
        # Kimi's and DeepSeek's tokenizers keep a space apart from digits, so a lone token would be the space.
        self._question = "As said above, the door code is" + (" " if forced else "")
        self._service, self._endpoint, self._watch = service, service.endpoint, service.watch
        self._random = random.Random(f"offload {seed}")
        pool = service.settings.get("kv_pool_tokens")
        self._pool = int(pool) if isinstance(pool, int | float) and pool > 0 else None
        self._tokens_per_word = 1.0
        self._pushed = 0

    def run(self) -> OffloadProof:
        if self._service.counters() == Counters():
            return _impossible("the engine has no metrics, so nothing can show a hit in the host tier")
        if self._pool is None and self._endpoint.dialect.flush is None:
            return _impossible("the size of the GPU's KV pool is unknown, and the engine cannot flush it")
        self._tokens_per_word = _prompt_tokens(self._complete(self._words(_SAMPLE_WORDS), 1)) / _SAMPLE_WORDS
        self._watch.progress("offload proof: filling the cache")
        prompts = [self._fill() for _ in range(_PROMPTS)]

        proof = _impossible("the GPU's cache was not flushed, and the size of its KV pool is unknown")
        if self._flush():
            # vLLM answers 200 even when it reset nothing, so a miss here settles nothing.
            proof = self._resend(prompts)
            if proof.host_hits:
                return proof
        if self._pool is None:
            return proof
        for pools in _PUSHES:
            self._push(int(pools * self._pool))
            proof = self._resend(prompts)
            if not proof.problems:
                break
        return proof

    def _fill(self) -> _Prompt:
        code = str(self._random.randrange(100, 1000))
        note = f"The door code is {code}. "
        text = f"{self._words(4)}. {note * 2}\n{self._filler(_PROMPT_TOKENS)}.\n{self._question}"
        # Twice: some tiers store only what was used again, and a cache hit may word its answer differently.
        replies = [self._complete(text, self._answer_tokens) for _ in range(2)]
        return _Prompt(text, code, _prompt_tokens(replies[0]), replies)

    def _flush(self) -> bool:
        from servegate.client.client import Client

        if self._endpoint.dialect.flush is None:
            return False
        try:
            Client(self._endpoint).command(self._endpoint.dialect.flush, self._watch, timeout=_FLUSH_SECONDS)
        except RequestError:
            return False
        return True

    def _push(self, tokens: int) -> None:
        goal = self._pushed + tokens
        while self._pushed < goal:
            self._watch.progress(f"offload proof: {self._pushed}/{goal} tokens pushed")
            self._pushed += _prompt_tokens(self._complete(self._filler(_FILLER_TOKENS), 1))

    def _resend(self, prompts: list[_Prompt]) -> OffloadProof:
        self._watch.progress("offload proof: asking again")
        before = self._settled_counters()
        held = sum(prompt.held(self._complete(prompt.text, self._answer_tokens)) for prompt in prompts)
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
        self._service.pause(self._endpoint.dialect.counter_lag)
        return self._service.counters()

    def _filler(self, tokens: int) -> str:
        """Text that shares no block with any other, and fits both the context and the pool."""
        limits = [limit // 2 for limit in (self._endpoint.context_length, self._pool) if limit]
        return self._words(max(1, int(min([tokens, *limits]) / self._tokens_per_word)))

    def _words(self, count: int) -> str:
        return " ".join(self._random.choices(_WORDS, k=count))

    def _complete(self, prompt: str, max_tokens: int) -> Reply:
        reply = self._service.complete({"prompt": prompt, "max_tokens": max_tokens})
        self._watch.beat()
        return reply


def _impossible(problem: str) -> OffloadProof:
    return OffloadProof(prompts=0, pushed_tokens=0, host_hits=None, answers_held=0, problems=[problem])


def _prompt_tokens(reply: Reply) -> int:
    if not reply.prompt_tokens:
        raise RequestError("the reply has no usage, so the tokens sent cannot be counted")
    return reply.prompt_tokens
