"""The curves from which a throughput cell's acceptance length is forced."""

from functools import cache

from pydantic import TypeAdapter
from ruamel.yaml import YAML

from servegate.bundled import FIXTURES
from servegate.catalog.spec import Spec


class Curve(Spec):
    lengths: dict[int, float]
    """Draft length to acceptance length."""


@cache
def curves() -> dict[str, Curve]:
    return TypeAdapter(dict[str, Curve]).validate_python(YAML(typ="safe").load(FIXTURES / "acceptance.yaml"))
