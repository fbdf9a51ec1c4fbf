"""A reply in each engine's own shape, whole or as stream events."""

import time
import uuid
from itertools import pairwise


class Response:
    def __init__(self, config, request, reply, cached):
        self.dialect, self.request, self.reply = config.dialect, request, reply
        self.reasoning_field = "reasoning" if self.dialect == "vllm" else "reasoning_content"
        chat_kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self.envelope = {
            "id": f"cmpl-{uuid.uuid4().hex}",
            "object": chat_kind if request.chat else "text_completion",
            "created": int(time.time()),
            "model": request.model + "@main" * (self.dialect == "transformers"),
        }
        self.cut_off = False
        self.extended = lambda choice, start, end: choice
        # vLLM gives the reason with the last tokens. So does SGLang, but not in a chat.
        merged = self.dialect == "vllm" or (self.dialect == "sglang" and not request.chat)
        self.reason_with_tokens = merged and reply.reason == "max_tokens" and bool(reply.tokens)
        prompt, completion = len(request.tokens), len(reply.tokens)
        self.usage = {
            "prompt_tokens": prompt,
            "completion_tokens": completion,
            "total_tokens": prompt + completion,
        }
        if config.cached_usage:
            self.usage["prompt_tokens_details"] = {"cached_tokens": cached}

    def whole(self):
        parts = self._parts(0, len(self.reply.tokens))
        if self.request.chat:
            choice = {"message": {"role": "assistant", "content": None if parts else "", **parts}}
        else:
            choice = {"text": parts.get("content", "")}
        choice = self.extended(choice, 0, len(self.reply.tokens))
        return self._event(choice, self._reason()) | {"usage": self.usage}

    def opening(self):
        return [self._delta({"role": "assistant", "content": ""})] if self.request.chat else []

    def tokens(self, start, end):
        last = self.reason_with_tokens and end == len(self.reply.tokens) and not self.cut_off
        choice = self.extended(self._choice(self._parts(start, end)), start, end)
        return [self._event(choice, self._reason() if last else None)]

    def closing(self):
        choice = self._choice({}) if self.reply.tokens else self.extended(self._choice({}), 0, 0)
        events = [] if self.reason_with_tokens else [self._event(choice, self._reason())]
        if self.dialect == "transformers":
            return [events[0] | {"usage": self.usage}]
        if self.request.stream_usage:
            events.append(self.envelope | {"choices": [], "usage": self.usage})
        return [*events, "[DONE]"]

    def _parts(self, start, end):
        reply = self.reply
        split = min(max(reply.thinking, start), end)
        thought, said = "".join(reply.tokens[start:split]), "".join(reply.tokens[split:end])
        parts = {self.reasoning_field: thought} if thought else {}
        if said and reply.tool:
            parts["tool_calls"] = list(self._calls(split, end))
        elif said:
            parts["content"] = said
        return parts

    def _calls(self, start, end):
        for index, (first, last) in enumerate(pairwise(self.reply.call_bounds)):
            if arguments := "".join(self.reply.tokens[max(first, start) : min(last, end)]):
                call = {"index": index, "function": {"arguments": arguments}}
                if start <= first:
                    call |= {"id": f"call_{index}", "type": "function"}
                    call["function"]["name"] = self.reply.tool
                yield call

    def _reason(self):
        reason = self.reply.reason
        # vLLM's chat serving.py keeps `tool_calls` for a call that the model chose to make.
        if reason == "tool_calls" and self.request.named_tool and self.dialect == "vllm":
            return "stop"
        if reason == "max_tokens":
            return "length"
        return reason if reason == "tool_calls" else "stop"

    def _delta(self, parts, reason=None):
        return self._event(self._choice(parts), reason)

    def _choice(self, parts):
        return {"delta": parts} if self.request.chat else {"text": parts.get("content", "")}

    def _event(self, choice, reason):
        # In a chat, vLLM gives the prompt's ids beside the choices.
        lifted = self.dialect == "vllm" and self.request.chat and "prompt_token_ids" in choice
        top = {"prompt_token_ids": choice.pop("prompt_token_ids")} if lifted else {}
        return self.envelope | top | {"choices": [{"index": 0, **choice, "finish_reason": reason}]}
