"""A generation request as each engine reads it, and each engine's way of refusing one."""

import json

from standin import atom
from standin.tokenizer import VOCABULARY, encode, encode_chat, text_of

TRANSFORMERS_FIELDS = """model prompt messages max_tokens max_completion_tokens temperature top_p stream
    stream_options stop seed frequency_penalty logit_bias tools generation_config chat_template_kwargs
    tool_choice n logprobs echo presence_penalty reasoning_effort response_format user"""


class RefusalError(Exception):
    def __init__(self, status, message):
        self.status, self.message = status, message

    def body(self, dialect):
        kind = "InternalServerError" if self.status >= 500 else "BadRequestError"
        error = {"message": self.message, "type": kind, "param": None, "code": self.status}
        shapes = {"vllm": {"error": error}, "sglang": {"object": "error", **error}}
        return shapes.get(dialect, {"detail": self.message})


class Request:
    def __init__(self, body, config, *, chat):
        dialect = config.dialect
        self.chat, self.body = chat, body
        self.parcel = self.received = None  # See transfer.py.
        self._check(body, config)
        self.model = body.get("model", config.name) if dialect == "sglang" else config.name
        self.text, self.tokens = self._prompt(body, dialect)
        self.whole_text = "\n".join(map(text_of, body["messages"])) if chat else self.text
        self._read_extras(body if dialect in ("vllm", "sglang") else {}, dialect)
        room = config.context - len(self.tokens)
        default = {"atom": atom.MAX_TOKENS, "transformers": 1024}.get(dialect, max(room, 1) if chat else 16)
        self.max_tokens = body.get("max_completion_tokens") or body.get("max_tokens") or default
        if self.echo and body.get("max_tokens") == 0:
            self.max_tokens = 0
        if self.max_tokens > room and dialect == "atom":
            raise RefusalError(400, atom.too_long(config, len(self.tokens), self.max_tokens))
        if self.max_tokens > room:
            raise RefusalError(
                400,
                f"This model's maximum context length is {config.context} tokens. However, you requested "
                f"{self.max_tokens} output tokens and your prompt contains {len(self.tokens)} input tokens.",
            )
        if dialect == "atom":
            self.max_tokens = atom.last_step_end(config, self.max_tokens)
        if dialect == "transformers":
            self.min_tokens = json.loads(body.get("generation_config", "{}")).get("min_new_tokens", 0)
        elif body.get("ignore_eos"):
            self.min_tokens = self.max_tokens
        else:
            self.min_tokens = 0 if dialect == "atom" else body.get("min_tokens", 0)
        stop = body.get("stop") or []
        self.stop = [stop] if isinstance(stop, str) else stop
        self.stops_by_token = dialect == "atom"
        self.stream = bool(body.get("stream"))
        asked = (body.get("stream_options") or {}).get("include_usage")
        self.stream_usage = asked or dialect == "transformers"
        self.salt = None if dialect == "atom" else body.get("cache_salt")
        self.sampled = (body.get("temperature") or 0) > 0
        choice = body.get("tool_choice")
        offered = (body.get("tools") or []) if config.tools and choice != "none" else []
        self.functions = [tool["function"] for tool in offered]
        self.named_tool = choice["function"]["name"] if isinstance(choice, dict) else None
        if self.named_tool and offered:
            self.functions = [{each["name"]: each for each in self.functions}[self.named_tool]]

    def _read_extras(self, body, dialect):
        """The fields that ATOM drops without an error (c84f29756 protocol.py:98,146), and so never sees."""
        self.echo = not self.chat and bool(body.get("echo"))
        self.token_ids = bool(body.get("return_token_ids"))
        self.logprobs = body.get("logprobs")
        if self.chat:
            self.logprobs = (body.get("top_logprobs") or 0) if self.logprobs else None
        # With `logprobs: 0`, SGLang leaves the prompt's out.
        self.scores_prompt = self.echo and (self.logprobs is not None if dialect == "vllm" else self.logprobs)
        shape = body.get("response_format") or {}
        self.schema = shape["json_schema"]["schema"] if shape.get("type") == "json_schema" else None

    def _check(self, body, config):
        dialect = config.dialect
        if dialect == "transformers" and (unknown := body.keys() - set(TRANSFORMERS_FIELDS.split())):
            raise RefusalError(422, f"Unexpected fields in the request: {unknown}")
        if dialect == "atom" and (refusal := atom.refusal(body, config, chat=self.chat)):
            raise RefusalError(*refusal)
        # SGLang answers to any name.
        if dialect not in ("sglang", "atom") and body.get("model", config.name) != config.name:
            status = 404 if dialect == "vllm" else 400
            raise RefusalError(status, f"The model `{body['model']}` does not exist.")
        needs_a_token = dialect == "sglang" or (dialect == "vllm" and not body.get("echo"))
        if needs_a_token and body.get("max_tokens") == 0:
            raise RefusalError(400, "max_tokens must be positive")
        if dialect == "vllm" and body.get("tools") and not config.tools:
            raise RefusalError(400, '"auto" tool choice requires --enable-auto-tool-choice and a parser')

    def _prompt(self, body, dialect):
        if self.chat:
            return text_of(body["messages"][-1]), encode_chat(body["messages"])
        prompt = body["prompt"]
        if not isinstance(prompt, str) and dialect == "transformers":
            raise RefusalError(400, "prompt: Input should be a valid string")
        if isinstance(prompt, list) and not isinstance(prompt[0], int):
            if len(prompt) > 1:
                raise RefusalError(400, "The stand-in takes one prompt a request.")
            prompt = prompt[0]
        if isinstance(prompt, str):
            return prompt, encode(prompt)
        if not 0 <= min(prompt) <= max(prompt) < VOCABULARY:
            raise RefusalError(400, f"Token id {max(prompt)} is out of vocabulary")
        return "", prompt
