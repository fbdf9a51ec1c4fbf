"""Questions with known answers: a code, hidden in filler of a given length."""

import math
import random
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

from pydantic import JsonValue

from servegate.client.client import Body
from servegate.client.reply import Reply, RequestError
from servegate.gates.probes.ladder import Condition, Grade, Trial
from servegate.gates.probes.sender import Answer, Sender, is_corrupt, still_thinking

SHORT = 64
"""Tokens of a control's prompt."""
_DIGITS = 8
_CODES = 9**_DIGITS
_CODE = re.compile(rf"(?<!\d)\d{{{_DIGITS}}}(?!\d)")
_SEPARATOR = re.compile(r"(?<=\d)[ ,.\-](?=\d)")
_ANSWER_TOKENS = {False: 12, True: 48}
"""On completions, and on chat."""
_LEAK_BY_CHANCE = 1e-4
_SAMPLE_SENTENCES, _SPARE = (2, 16), 2

_SUBJECTS = ("farmer", "child", "teacher", "dog", "horse", "doctor", "king", "bird", "woman", "driver", "cat")
_VERBS = ("walked", "ran", "looked", "moved", "went", "came", "turned")
_PLACES = ("river", "field", "hill", "garden", "bridge", "forest", "market", "road", "lake", "town", "farm")
_QUALITIES = ("old", "green", "small", "quiet", "long", "dark", "wide", "cold", "warm")
_QUESTION = "What is the door code?"


@dataclass(frozen=True)
class Question:
    code: str
    body: Body
    sentences: int = 0
    """Of filler, in a prompt of one turn."""
    earlier: Body | None = None


class Codes:
    """No two prompts start alike, so none is in the prefix cache unless it is sent again."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        # Not the shared generator, which a test may seed: the server may have cached those prompts.
        self._random = random.Random()
        # Under a forced acceptance length, only an answer's first token is the model's.
        self._forced = bool(sender.service.forced_acceptance)
        self.budget = _ANSWER_TOKENS[sender.chat] + sender.thinking
        self._issued: set[str] = set()
        self._strays = self._leaks = 0
        self._counted: dict[int, int] = {}
        # A guess, which stays where the server gives no usage.
        self._fixed, self._per_sentence = 2.0 * SHORT, 10.0
        samples = [self._question(sentences, 0.5) for sentences in _SAMPLE_SENTENCES]
        for sample, answer in zip(
            samples, sender.all([it.body | {"max_tokens": 1} for it in samples]), strict=True
        ):
            self._count(sample, answer)

    def question(self, tokens: int = SHORT, depth: float = 0.5, *, linger: int = 0) -> Question:
        """Its prompt has at most that many tokens. With `linger`, the reply goes on past the answer."""
        question = self._question(int((tokens - self._fixed) / self._per_sentence), depth)
        if not linger or self.sender.thinking:
            return question
        length = self.budget + linger
        exact = self.sender.endpoint.dialect.exact_length(length) | {"max_tokens": length}
        return replace(question, body=question.body | exact)

    def extended(self, question: Question, said: str | None = None) -> Question:
        """The next turn of a conversation, which asks again. `said` is the reply to the first."""
        body, said = dict(question.body), said or f" {question.code}."
        if isinstance(messages := body.get("messages"), list):
            again: JsonValue = {"role": "user", "content": f"Thank you. {self._ending()}"}
            body["messages"] = [*messages, {"role": "assistant", "content": said}, again]
        else:
            body["prompt"] = f"{body['prompt']}{said}\n{self.filler(2)}\n{self._ending()}"
        return Question(question.code, body)

    def filler(self, sentences: int) -> str:
        """Of common words, so that the sentences hardly differ in their tokens."""
        words = (self._random.choices(each, k=sentences) for each in (_SUBJECTS, _VERBS, _QUALITIES, _PLACES))
        return " ".join(map("The {} {} past the {} {}.".format, *words))

    def load(self, tokens: int) -> str:
        return self.filler(max(1, int(tokens / self._per_sentence)))

    def ask(self, questions: Sequence[Question], streams: int = 1, *, crowded: bool = False) -> list[Trial]:
        answers = self.sender.all([question.body for question in questions], streams)
        return [self.grade(*pair, crowded=crowded) for pair in zip(questions, answers, strict=True)]

    def short(self, label: str, size: int, batches: int, streams: int = 1) -> Condition:
        return Condition(label, lambda: self.ask([self.question() for _ in range(size)], streams), batches)

    def grade(self, question: Question, answer: Answer, *, crowded: bool) -> Trial:
        self._count(question, answer)
        if isinstance(answer, RequestError):
            return replace(
                self.sender.failed(question.body, answer, crowded=crowded), earlier=question.earlier
            )
        grade, remark = self._grade(question, answer), f"expected {question.code}"
        if is_corrupt(answer):
            grade = Grade.CORRUPT
        elif other := self._others_code(question, answer):
            grade = Grade.LEAK if self._is_leak() else Grade.WRONG
            remark = f"{other} is another request's code; {remark}"
        return Trial(grade, question.body, answer.text or answer.reasoning, remark, earlier=question.earlier)

    def _grade(self, question: Question, reply: Reply) -> Grade:
        if self._forced:
            return Grade.RIGHT if reply.text.strip()[:1] == question.code[0] else Grade.WRONG
        if question.code in _SEPARATOR.sub("", reply.text):
            return Grade.RIGHT
        if not ((self.sender.thinking or reply.reasoning) and still_thinking(reply, question.body)):
            return Grade.WRONG
        return Grade.RIGHT if question.code in reply.reasoning else Grade.VOID

    def _others_code(self, question: Question, reply: Reply) -> str | None:
        strays = set(_CODE.findall(f"{reply.reasoning} {reply.text}")) - {question.code}
        self._strays += len(strays)
        return min(strays & self._issued, default=None)

    def _is_leak(self) -> bool:
        """Among very many requests, a number that the model made up may be some other's code."""
        self._leaks += 1
        return math.pow(self._strays * len(self._issued) / _CODES, self._leaks) < _LEAK_BY_CHANCE

    def _question(self, sentences: int, depth: float) -> Question:
        # No digit follows itself, as small models lose count of those.
        code = ""
        while len(code) < _DIGITS:
            code += self._random.choice("0123456789".replace(code[-1:] or "0", ""))
        self._issued.add(code)
        # The first two make the prompt's first block its own.
        sentences = max(sentences, 2)
        before = 2 + round((sentences - 2) * depth)
        fact = f"The door code is {code}. Remember it: the door code is {code}."
        text = f"{self.filler(before)}\n{fact}\n{self.filler(sentences - before)}\n{self._ending()}"
        fields: dict[str, JsonValue] = {"max_tokens": self.budget}
        return Question(code, self.sender.prompt(text, stream=True, **fields), sentences)

    def _ending(self) -> str:
        if self.sender.chat:
            return f"{_QUESTION} Reply with the code only."
        # Kimi's and DeepSeek's tokenizers keep a space apart from digits, so a lone token would be the space.
        return f"Question: {_QUESTION}\nAnswer: The door code is" + " " * self._forced

    def _count(self, question: Question, answer: Answer) -> None:
        """A sentence's tokens, from the shortest and the longest prompt so far. It errs on the high side."""
        if not (question.sentences and isinstance(answer, Reply) and answer.prompt_tokens):
            return
        self._counted[question.sentences] = answer.prompt_tokens
        (few, low), (many, high) = min(self._counted.items()), max(self._counted.items())
        if low < high:
            each = (high - low) / (many - few)
            self._fixed, self._per_sentence = low - few * each + _SPARE, each + 2 / math.sqrt(many - few)
