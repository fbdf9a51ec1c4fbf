"""Temperature varies the replies, and stop strings and budgets hold."""

from collections import Counter
from collections.abc import Callable, Sequence

from servegate.client.client import Body
from servegate.client.reply import Reply, RequestError
from servegate.client.stop_strings import COUNTING, PromptClient, try_stop_strings
from servegate.gates.loops import loop_in
from servegate.gates.probes.ladder import Condition, Grade, Ladder, Trial
from servegate.gates.probes.sender import Sender

# The first token is all but certain, and the digits after it are anyone's guess. Speculative decoding that
# ignores temperature still samples a reply's first token.
_DRAWS = (
    "".join(f"Lottery draw: {row}\n" for row in ("41 07 93 58", "26 85 10 72", "69 34 52 18")) + "Lottery"
)
_ON_CHAT = "Make up eight lottery numbers between 10 and 99, and a name for the lottery."
_REPLIES = 8
_BUDGETS = (1, 2, 5, 13)
_BATCHES = 6


def probe_sampling(ladder: Ladder, sender: Sender, overshoot: int) -> None:
    """`overshoot` is how far past its budget a healthy reply may run."""
    prompt, tokens = (_ON_CHAT, 48) if sender.chat else (_DRAWS, 12)

    def ask(bodies: Sequence[Body], grade: Callable[[Body, Reply], Trial]) -> list[Trial]:
        pairs = zip(bodies, sender.all(bodies), strict=True)
        return [grade(body, it) if isinstance(it, Reply) else sender.failed(body, it) for body, it in pairs]

    def sane(body: Body, reply: Reply) -> Trial:
        said = reply.reasoning + reply.text
        says_something = len(said.strip()) > 4 and loop_in(said, reply.completion_tokens) != "run"
        return Trial(Grade.RIGHT if says_something else Grade.WRONG, body, said, "expected some text")

    def varies() -> list[Trial]:
        # A chat opens in much the same words each time, unless it is sampled hotter.
        body = sender.prompt(prompt, max_tokens=tokens, temperature=1.5 if sender.chat else 1, top_p=1)
        body |= sender.endpoint.dialect.sampled
        trials = ask(
            [body] * _REPLIES, lambda body, reply: Trial(Grade.RIGHT, body, reply.reasoning + reply.text)
        )
        if errors := [trial for trial in trials if trial.error]:
            return errors[:1]
        ((said, count),) = Counter(trial.said for trial in trials).most_common(1)
        remark = f"{count} of {_REPLIES} replies at temperature {body['temperature']} were this same one"
        return [Trial(Grade.WRONG if 2 * count > _REPLIES else Grade.RIGHT, body, said, remark)]

    def stops() -> list[Trial]:
        try:
            result = try_stop_strings(PromptClient(sender.endpoint, sender.service.watch, chat=sender.chat))
        except RequestError as error:
            sender.settle([error])
            return [sender.failed(sender.prompt(COUNTING, max_tokens=24, stop=["six"]), error)]
        grade = {True: Grade.RIGHT, False: Grade.WRONG, None: Grade.VOID}[result.works]
        body = sender.prompt(COUNTING, max_tokens=24 + sender.thinking, stop=[result.stop])
        remark = f"it went on past the stop string {result.stop!r}" if result.stop else "too short, or varied"
        return [Trial(grade, body, result.text, remark)]

    def within(body: Body, reply: Reply) -> Trial:
        # A chunk holds at least a token, whatever the usage says.
        made, most = max(reply.completion_tokens or 0, len(reply.chunk_ends)), int(str(body["max_tokens"]))
        grade = Grade.RIGHT if made <= most + overshoot else Grade.WRONG
        return Trial(grade, body, reply.reasoning + reply.text, f"{made} tokens for a max_tokens of {most}")

    budgets = [
        sender.prompt(prompt, stream=stream, max_tokens=n) for n in _BUDGETS for stream in (True, False)
    ]
    greedy = Condition(
        "greedy", lambda: ask([sender.prompt(prompt, max_tokens=tokens)] * _REPLIES, sane), _BATCHES
    )
    if not ladder.require(greedy):
        return
    conditions = [
        Condition("temperature", varies, _BATCHES),
        Condition("stop string", stops, _BATCHES),
        Condition("max_tokens", lambda: ask(budgets, within), _BATCHES),
    ]
    for condition in conditions:
        ladder.fails(condition, greedy)
