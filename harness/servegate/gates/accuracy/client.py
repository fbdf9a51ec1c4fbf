"""Streams an evaluation's requests. The first one that fails ends them all. Worker only."""

import re
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from functools import partial
from itertools import islice

from servegate import clock
from servegate.client.client import Body, Client, start_thread
from servegate.client.endpoint import Endpoint
from servegate.client.reply import KEY_ADVICE, Reply, RequestError
from servegate.gates.accuracy.measurement import LmEvalJob
from servegate.record.verdict import FaultError, Verdict, fault_error

# Longer than any shipped stall limit, so that the watchdog is the one to name a hang.
_QUEUE_SECONDS = 1800
_SECONDS_PER_TOKEN = 0.5
_BEAT_SECONDS = 0.2
_KEEP_STOP = ("include_stop_str_in_output", "no_stop_trim")  # vLLM's and SGLang's
_KIMI_THOUGHT_END = "<|close|>think<|sep|>"
_KIMI_ANSWER_START = "<|open|>response<|sep|>"
_KIMI_ANSWER_END = re.compile(r"<\|close\|>(?:response|message)<\|sep\|>|<\|end_of_msg\|>")


class EvalClient:
    """Keeps the task's `concurrency` of requests in flight. Callbacks run on the caller's thread."""

    def __init__(
        self,
        job: LmEvalJob,
        endpoint: Endpoint,
        *,
        beat: Callable[[], None],
        answered: Callable[[int, Reply], None],
    ) -> None:
        self._job = job
        self._endpoint = endpoint
        self._beat = beat
        self._answered = answered
        self._timeout = job.spec.timeout or _QUEUE_SECONDS + _SECONDS_PER_TOKEN * job.spec.max_tokens

    def run(self, bodies: Sequence[Body]) -> None:
        client = Client(self._endpoint)
        output, over = threading.Event(), threading.Event()

        def on_output() -> None:
            if over.is_set():
                raise CancelledError
            output.set()

        waiting = enumerate(bodies)
        running: dict[Future[Reply], tuple[int, float]] = {}
        try:
            while True:
                for index, body in islice(waiting, self._job.spec.concurrency - len(running)):
                    future = start_thread(partial(client.stream, body, on_output))
                    running[future] = index, clock.monotonic() + self._timeout
                if not running:
                    return
                wait(running, _BEAT_SECONDS, FIRST_COMPLETED)
                if output.is_set():
                    output.clear()
                    self._beat()
                for future, (index, deadline) in list(running.items()):
                    if future.done():
                        del running[future]
                        self._finish(index, bodies[index], future)
                    elif clock.monotonic() > deadline:
                        raise fault_error(
                            Verdict.INVALID,
                            f"question {index} got no whole answer within {self._timeout:g} s",
                            advice=f"Raise accuracy.{self._job.name}.timeout, or lower its concurrency.",
                        )
        finally:
            over.set()

    def _finish(self, index: int, body: Body, future: Future[Reply]) -> None:
        try:
            reply = future.result()
        except RequestError as error:
            raise self._failed(index, error) from None
        _split_thought(reply, body)
        _cut_at_stop(reply, body)
        self._answered(index, reply)

    def _failed(self, index: int, error: RequestError) -> FaultError:
        evidence = self._endpoint.excerpt(error.evidence)
        if not error.refused:
            advice = "A failed request says nothing of accuracy, so there is no score. See the server's log."
            return fault_error(
                Verdict.INVALID, f"question {index} failed: {error}", evidence=evidence, advice=advice
            )
        setting = f"accuracy.{self._job.name}"
        if error.unauthorized:
            advice = KEY_ADVICE
        elif any(word in evidence.lower() for word in ("context", "too long", "too large", "max_model_len")):
            advice = f"Lower {setting}.max_tokens or {setting}.shots, or raise the server's context length."
        else:
            advice = f"Check that the server takes {setting}.api and {setting}.gen_kwargs."
        cause = f"the server refused question {index}: {error}"
        return fault_error(Verdict.CONFIG, cause, evidence=evidence, advice=advice)


def _split_thought(reply: Reply, body: Body) -> None:
    """Older ATOM parts Kimi-K3's reasoning from its answer only in a chat that is not streamed."""
    thought, ended, rest = reply.text.partition(_KIMI_THOUGHT_END)
    if ended and "messages" in body and not reply.reasoning:
        answer = _KIMI_ANSWER_END.split(rest.removeprefix(_KIMI_ANSWER_START))[0]
        reply.reasoning, reply.text = thought.strip(), answer.strip()


def _cut_at_stop(reply: Reply, body: Body) -> None:
    """ATOM streams the stop string itself, and runs past one whose tokens are not those that it expects."""
    given = body.get("stop")
    stops = [stop for stop in (given if isinstance(given, list) else [given]) if isinstance(stop, str)]
    reply.cut(stops, keep=any(map(body.get, _KEEP_STOP)))
