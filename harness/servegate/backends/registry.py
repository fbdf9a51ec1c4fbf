"""The backends, by the name that a cell gives."""

from servegate.backends.atom import Atom
from servegate.backends.base import Backend
from servegate.backends.custom import Custom
from servegate.backends.sglang import Sglang
from servegate.backends.transformers import Transformers
from servegate.backends.vllm import Vllm
from servegate.catalog.cell import BackendName, Cell

BACKENDS: dict[BackendName, Backend] = {
    "vllm": Vllm(),
    "sglang": Sglang(),
    "atom": Atom(),
    "transformers": Transformers(),
    "custom": Custom(),
}


def backend_for(cell: Cell) -> Backend:
    return BACKENDS[cell.backend]
