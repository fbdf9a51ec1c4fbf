"""`transformers serve`, which runs anywhere."""

import json

from pydantic import JsonValue

from servegate.backends import engine
from servegate.backends.base import Loaders
from servegate.backends.engine import Engine, ManagedFlag
from servegate.backends.launch import Placement
from servegate.catalog.cell import Cell
from servegate.client.endpoint import Dialect


def _min_new_tokens(tokens: int) -> dict[str, JsonValue]:
    return {"generation_config": json.dumps({"min_new_tokens": tokens})}


class Transformers(Engine):
    dialect = Dialect(
        token_ids=False,
        exact_length=_min_new_tokens,
        unsupported=frozenset({"ignore_eos", "min_tokens", "cache_salt"}),
        sampled={"generation_config": json.dumps({"do_sample": True})},
        lists_model=False,  # some releases list the hub's cache instead
    )
    loaders = Loaders()
    plain_flags = weights_on_gpu = False

    def served_name(self, cell: Cell, placement: Placement) -> str:
        # It has no flag for a name, and answers only to what it was started with.
        return placement.path(cell.model.repo)

    def entry(self, cell: Cell, placement: Placement) -> tuple[str, ...]:
        return ("transformers", "serve", placement.path(cell.model.repo))

    def managed_flags(self, cell: Cell, placement: Placement) -> dict[str, ManagedFlag]:
        return {
            "--force-model": engine.managed_model(cell, None),
            "--host": engine.managed_host(),
            "--port": engine.managed_port(placement.ports[0]),
        }
