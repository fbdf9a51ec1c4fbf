"""Logprobs, echo and token ids, as vLLM and SGLang add them to a choice.

SGLang's follow the capture sglang-capture/logprobs.json, from 1.0.1. vLLM's follow
vllm/entrypoints/openai/completion/serving.py at 0012c176e.

Not imitated: any effect of temperature, and a token that is not the likeliest in its place.
"""

import math
import random
from itertools import accumulate

from standin.tokenizer import piece_of, token_of

RIVALS = [f" rival{rank}" for rank in range(20)]


class Logprobs:
    def __init__(self, dialect, settings, request, said):
        self.vllm, self.settings, self.request = dialect == "vllm", settings, request
        self.ids = [*request.tokens, *map(token_of, said)]
        self.texts = [*map(piece_of, request.tokens), *said]
        self.states = list(accumulate(self.ids, lambda state, token: hash((state, token))))
        self.offsets = [0, *accumulate(map(len, self.texts))]

    def added_to(self, choice, start, end):
        """`choice`, which holds the reply's tokens from `start` to `end`, with what was asked for."""
        request, prompt = self.request, len(self.request.tokens)
        places = range(0 if request.scores_prompt and not start else prompt + start, prompt + end)
        if request.echo and not start and not (self.vllm and request.token_ids):
            choice["text"] = (request.text or "".join(self.texts[:prompt])) + choice["text"]
        if request.token_ids:
            name = "response_token_ids" if request.chat and not self.vllm else "token_ids"
            choice[name] = self.ids[prompt + start : prompt + end]
            choice["prompt_token_ids"] = None if start else request.tokens
        if request.logprobs is not None:
            choice["logprobs"] = (
                {"content": list(map(self._chat_entry, places))} if request.chat else self._columns(places)
            )
        return choice

    def _columns(self, places):
        tops = [self._top(place, max(self.request.logprobs, 1)) if place else None for place in places]
        origin = 0 if self.request.echo else self.offsets[len(self.request.tokens)]
        return {
            "text_offset": [self.offsets[place] - origin if self.vllm else -1 for place in places],
            "token_logprobs": [top and top[0][1] for top in tops],
            "tokens": [self.texts[place] for place in places],
            "top_logprobs": [top and dict(top) for top in tops] if self.vllm or self.request.logprobs else [],
        }

    def _chat_entry(self, place):
        count = self.request.logprobs
        entries = [
            {"token": text, "bytes": list(text.encode()), "logprob": value}
            for text, value in self._top(place, max(count, 1))
        ]
        return entries[0] | {"top_logprobs": entries[:count]}

    def _top(self, place, count):
        """The token at `place` and then its rivals, each with its logprob."""
        fixed, settings = random.Random(self.states[place]), self.settings
        value = fixed.expovariate(1) + fixed.gauss(0, settings.logprob_shift)
        value = -abs(value + random.gauss(0, settings.logprob_noise)) - 1e-6
        rest = min(value, math.log(-math.expm1(value)))
        rivals = [(text, rest - rank) for rank, text in enumerate(RIVALS[: count - 1], 1)]
        return [(self.texts[place], value), *rivals]
