"""Tests a server that is already up, at `--cell-url`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from servegate.backends.launch import Launch, ProcessSpec
from servegate.catalog.cell import ATTACHED
from servegate.client.client import as_served
from servegate.client.endpoint import Endpoint
from servegate.context import Context
from servegate.registry import backend_for
from servegate.runtimes.base import Found, LaunchConfig, Runtime


class AttachedRuntime(Runtime):
    name = ATTACHED
    launches = False

    def launch(self, config: LaunchConfig) -> Launch:
        return Launch(processes=())

    def endpoint(self, context: Context, config: LaunchConfig) -> Endpoint:
        options = context.options
        assert options.url
        context.used.url = options.url
        key = os.environ.get(options.site.api_key_env, "").strip() or None
        return as_served(Endpoint(options.url, self.cell.model.repo, backend_for(self.cell).dialect, key))

    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> NoReturn:
        raise AssertionError("its launch has no process")

    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        return []

    @classmethod
    def servers(cls) -> list[Found]:
        return []
