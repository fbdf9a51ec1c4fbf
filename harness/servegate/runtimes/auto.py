"""A container where the cell's image can be had, and otherwise a process."""

from collections.abc import Sequence
from functools import cached_property
from pathlib import Path

from servegate import registry
from servegate.backends.launch import ProcessSpec
from servegate.context import Context
from servegate.record.verdict import FaultError
from servegate.runtimes.base import Download, Found, Instance, LaunchConfig, Runtime, runtime_for


class AutoRuntime(Runtime):
    """It only chooses: `prepare`, `find` and `planned` each give the runtime that does the work."""

    name = "auto"
    isolated = True

    def prepare(self, context: Context) -> Runtime:
        self.check_node()
        try:
            runtime, text = self._container.prepare(context), "Running in a container."
        except FaultError as error:
            # A pass without it would be taken for this image's.
            if self.cell.image and "image" in context.overridden:
                raise
            runtime, text = self._process, f"Running as a process, since {error}."
        context.status.say(text)
        context.note(text)
        return runtime.prepare(context) if runtime is self._process else runtime

    def find(self, context: Context) -> Runtime | None:
        if self.cell.image and ((found := self._container.find(context)) or not self.cell.packages):
            return found
        return self._process.find(context)

    def planned(self) -> Runtime:
        return self._container if self.cell.image else self._process

    def download(self) -> Download | None:
        return self._container.download()

    def start(
        self, config: LaunchConfig, process: ProcessSpec, log: Path, secrets: Sequence[str]
    ) -> Instance:
        return self.planned().start(config, process, log, secrets)

    def command(self, config: LaunchConfig, process: ProcessSpec) -> list[list[str]]:
        return self.planned().command(config, process)

    @classmethod
    def servers(cls) -> list[Found]:
        """The others find them."""
        return []

    def check_files(self) -> None:
        self.planned().check_files()

    def check_node(self) -> None:
        self.planned().check_node()

    def warnings(self) -> list[str]:
        return self.planned().warnings()

    @cached_property
    def _container(self) -> Runtime:
        name = self.site.runtime if registry.runtime(self.site.runtime).isolated else "docker"
        return runtime_for(self.cell, name, self.site)

    @cached_property
    def _process(self) -> Runtime:
        return runtime_for(self.cell, "process", self.site)
