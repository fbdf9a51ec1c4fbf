"""What a running engine tells of itself: its Prometheus text, its JSON routes and its log."""

import math
import re
from collections import defaultdict
from collections.abc import Callable, Mapping

from prometheus_client.parser import text_string_to_metric_families
from prometheus_client.samples import Sample
from pydantic import JsonValue

from servegate.backends.base import Fetch
from servegate.backends.flags import Config, decoded, integer

_NAME = re.compile(r"[a-zA-Z_:][\w:]*")
_REPLICAS = frozenset({"tp_rank", "pp_rank", "moe_ep_rank", "attn_cp_rank"})
"""Series that differ only in these labels repeat one scheduler's figure."""


class Metrics:
    """Names are given without `_total`, and match with or without it. None is "unavailable"."""

    def __init__(self, text: str | None) -> None:
        # Most of a page is histograms, and it is polled during measurements: parse only what is asked for.
        self._lines: dict[str, list[str]] = defaultdict(list)
        for line in (text or "").splitlines():
            if name := _NAME.match(line):
                self._lines[name[0].removesuffix("_total")].append(line)

    def samples(self, name: str) -> list[Sample]:
        try:
            families = list(text_string_to_metric_families("\n".join(self._lines.get(name, ()))))
        except (ValueError, IndexError):
            return []
        return [sample for family in families for sample in family.samples if math.isfinite(sample.value)]

    def total(self, name: str, where: Callable[[Mapping[str, str]], bool] = lambda _: True) -> float | None:
        """The sum over the labels that `where` accepts."""
        series = self._series(name)
        return sum(value for labels, value in series.items() if where(dict(labels))) if series else None

    def mean(self, *names: str) -> float | None:
        """The mean over labels, of the first of these names that the engine has."""
        series = next(filter(None, map(self._series, names)), None)
        return sum(series.values()) / len(series) if series else None

    def _series(self, name: str) -> dict[frozenset[tuple[str, str]], float]:
        series: dict[frozenset[tuple[str, str]], float] = {}
        for sample in self.samples(name):
            labels = frozenset(item for item in sample.labels.items() if item[0] not in _REPLICAS)
            series[labels] = max(sample.value, series.get(labels, sample.value))
        return series


def document(fetch: Fetch, route: str) -> Config:
    """The JSON object at a route, or an empty one."""
    body = decoded(fetch(route))
    return body if isinstance(body, dict) else {}


def listed_context(fetch: Fetch) -> int | None:
    models = document(fetch, "/v1/models").get("data")
    first = models[0] if isinstance(models, list) and models else None
    return integer(first.get("max_model_len")) if isinstance(first, dict) else None


def logged(pattern: str, log: str) -> int | None:
    """The number that the pattern's first match captures. Later matches are other ranks repeating it."""
    match = re.search(pattern, log)
    return integer(match[1].replace(",", "")) if match else None


def known(**settings: JsonValue) -> Config:
    return {name: value for name, value in settings.items() if value is not None}
