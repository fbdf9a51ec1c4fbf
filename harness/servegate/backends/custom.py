"""Any OpenAI-compatible server, started by the cell's own command."""

import re
from functools import partial

from servegate.backends.base import Backend
from servegate.backends.flags import Flags
from servegate.backends.launch import HOST, Checkpoint, Command, Placement
from servegate.backends.vllm import Vllm
from servegate.catalog.cell import Cell
from servegate.client.endpoint import Dialect

_VLLM = Vllm()


class Custom(Backend):
    dialect = Dialect(stops_by_token=None)
    forced = staticmethod(_VLLM.forced)
    counters = staticmethod(_VLLM.counters)
    effective = staticmethod(_VLLM.effective)

    def command(self, cell: Cell, placement: Placement) -> Command:
        values = {"port": str(placement.ports[0]), "host": HOST, "model": cell.model.repo}
        values["weights"] = placement.path(cell.model.repo)
        filled = partial(re.sub, r"\{(port|host|model|weights)\}", lambda name: values[name[1]])
        args = {key: filled(value) if isinstance(value, str) else value for key, value in cell.args.items()}
        env = {name: filled(value) for name, value in cell.env.items()}
        command = Command(tuple(map(filled, cell.command)), Flags(args), env)
        if cell.offloads:
            message = "servegate cannot add a tier to a custom command; use the engine's own backend"
            command.refuse("tier_backend", ("offload", "tier"), message)
        if cell.speculation and cell.speculation.forced:
            message = "servegate cannot force acceptance in a custom command; use the engine's own backend"
            command.refuse("forced_curve", ("speculation", "forced"), message)
        if forced := self.forced(command):
            command.forced_acceptance = forced.length
        return command

    def checkpoints(self, cell: Cell) -> tuple[Checkpoint, ...]:
        """Otherwise the model may be only a name."""
        wanted = "{weights}" in str((cell.command, cell.args, cell.env))
        return (Checkpoint(cell.model.repo, cell.model.revision),) if wanted else ()
