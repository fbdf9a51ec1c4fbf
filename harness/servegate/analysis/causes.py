"""Tells whether two failures have one cause, though their figures, addresses and paths differ."""

import re

from servegate.record.verdict import Verdict

RAISED = re.compile(r": (?:\w+\.)*([A-Z]\w*[a-z]\w*(?:$|(?::| \(| at `).*))")
"""The exception that a cause quotes."""
QUOTED = re.compile(r"\w*[Ee]rror: .*")
"""The error that a line of evidence quotes."""
_INCIDENTAL = re.compile(
    r"\((?!').*?(?:\)|$)|\[(?!'?\w+'?\]).*?(?:\]|$)|\{.*?(?:\}|$)|\S*/\S*|0x\w+"
    r"|\w{8}(?:-\w{4}){3}-\w{12}|(?<![^\W_])(?=[a-f]*\d)[\da-f]{6,}(?![^\W_])"
    r"|(?<!code )(?<!HTTP )\b\d(?:[.,]\d|\w)*(?: [KMGT]i?B\b| bytes\b)?|\b(?:under|over) (?=[\d.]+%)"
)
"""Asides, lists, paths, addresses, ids and figures change from run to run. One name in brackets does not."""
_WORD = re.compile(
    r"p\d\d_\w+|(?:(?<=code )|(?<=HTTP ))\d+|[^\W\d]+(?:\d+[^\W\d_]+)*(?:(?:(?<=fp|FP|bf|BF)|(?<=gfx))\d+)?"
)
"""Digits are a figure or an index, but for those of a name such as `DeepseekV4ForCausalLM` or `fp8`."""
_SENTENCE_END = re.compile(r"[.;] ")
_FEWEST_WORDS = 5
"""Later sentences hold figures and advice, and count only where the first says little."""
_MOST_WORDS = 20
"""A longer message may have been clipped."""

_PASSING = re.compile(
    r"^(?:the server |(?:the )?(?:prefill|decode)(?::| worker(?: \d+)?(?: on)?))"
    r"|^(?=score )(.*? on \d+).*| and \d+ corrupt"
)
"""Which worker met a fault first is chance, and so are the remarks on a score or on a probe's answers."""
_ONLY_THE_END = re.compile(
    r"(?:code \d+|exited|itself down|still runs|became ready)(?: while starting)?$"
    r"|: killed by SIG|^graph capture failed"
)
"""Such a cause says how a server ended, and leaves it to the evidence to say why."""
_COMPLAINT = re.compile(r"(?i)error|exception|fatal|fail|abort|panic|cannot|not (?:f[io]u?nd|supported)")
_FLAG = re.compile(r"(?<!\S)--[\w-]+")
_ASSERTION = re.compile(r"(?:AssertionError: )?assert ")
_ANSWER = re.compile(r"""(?<= in )(['"]).*|(['"]).*\2(?= == )|[()]""")
"""By custom, what the server said stands after `in` and before `==`."""


def identity(verdict: Verdict, cause: str, evidence: str, *names: str, test: str = "") -> str:
    """The same for failures that have one cause, in any cell and run. `names` are the cell and the node."""
    for name in names:
        if name and name in cause:
            cause = re.sub(rf"(?<![\w-]){re.escape(name)}(?![\w-])", "", cause)
    if found := _ASSERTION.match(cause):
        # `assert False` tells nothing without its test.
        return f"{verdict} {test.partition('[')[0]} {gist(_ANSWER.sub(' ', cause[found.end() :]))}"
    raised = RAISED.findall(cause)
    parts = raised or [_PASSING.sub(r"\1", cause)]
    if verdict is Verdict.CONFIG:
        # Only the evidence says which flag or module it was.
        parts += QUOTED.findall(evidence) or _FLAG.findall(evidence)[:1]
    elif not raised and _ONLY_THE_END.search(cause) and _COMPLAINT.search(evidence):
        parts += QUOTED.findall(evidence) or [evidence]
    return " ".join([verdict, *map(gist, parts)])


def gist(message: str) -> str:
    """The words of a message that are the same each time, in the singular."""
    words: list[str] = []
    for sentence in _SENTENCE_END.split(_INCIDENTAL.sub(" ", message)):
        if len(words) < _FEWEST_WORDS:
            words += _WORD.findall(sentence)
    return " ".join(word.removesuffix("s") for word in words[:_MOST_WORDS])
