"""Tells whether two failures have one cause, though their figures, addresses and paths differ."""

import re

RAISED = re.compile(r": (?:\w+\.)*([A-Z]\w*[a-z]\w*(?:$|(?::| \(| at `).*))")
"""The exception that a cause quotes."""
QUOTED = re.compile(r"\w*[Ee]rror: .*")
"""The error that a line of evidence quotes."""
_INCIDENTAL = re.compile(
    r"[.;] .*|\(.*?(?:\)|$)|\[.*?(?:\]|$)|\{.*?(?:\}|$)|\S*/\S*|0x\w+|\b(?=[a-f]*\d)[\da-f]{4,}\b"
    r"|(?<!code )\b\d(?:[.,]?\w)*(?: [KMGT]i?B\b| bytes\b)?|\b(?:under|over) (?=[\d.]+%)"
)
"""Later sentences, asides, lists, paths, addresses, ids and figures change from run to run."""
_WORD = re.compile(r"p\d\d_\w+|(?<=code )\d+|[^\W\d]+(?:\d+[^\W\d_]+)*")
"""Digits are a figure or an index, but for those inside a name such as `DeepseekV4ForCausalLM`."""
_WORDS = 20
"""A longer message may have been clipped."""


def gist(message: str) -> str:
    """The words of a message that are the same each time, in the singular."""
    return " ".join(word.removesuffix("s") for word in _WORD.findall(_INCIDENTAL.sub(" ", message))[:_WORDS])
