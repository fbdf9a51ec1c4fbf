"""Gates the accuracy and speed of LLM serving engines. These names are the public Python API."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from servegate.catalog.cell import Cell
    from servegate.plugin.live_server import ChatReply, Server
    from servegate.record.result import Outcome, Result
    from servegate.record.verdict import Verdict

__all__ = ["Cell", "ChatReply", "Outcome", "Result", "Server", "Verdict"]

_HOMES = {
    "Cell": "catalog.cell",
    "ChatReply": "plugin.live_server",
    "Outcome": "record.result",
    "Result": "record.result",
    "Server": "plugin.live_server",
    "Verdict": "record.verdict",
}


def __getattr__(name: str) -> object:
    """Imported on first use, because every pytest run imports this package."""
    if name not in _HOMES:
        raise AttributeError(f"module 'servegate' has no attribute {name!r}")
    return getattr(import_module(f"servegate.{_HOMES[name]}"), name)
