"""A test's names in junit, as pytest gives them."""

_SHIPPED = {
    "accuracy": "tests/accuracy/test_accuracy.py::test_accuracy",
    "perf": "tests/perf/test_perf.py::test_perf",
    "offload": "tests/perf/test_offload.py::test_offload",
    "quick_check": "tests/accuracy/test_quick_check.py::test_quick_check",
}


def shipped_nodeid(kind: str, cell: str, test: str) -> str | None:
    return f"{_SHIPPED[kind]}[{cell}-{test}]" if kind in _SHIPPED else None


def junit_names(nodeid: str) -> tuple[str, str]:
    """The classname and the name."""
    address, bracket, parameters = nodeid.partition("[")
    file, *parts = address.split("::")
    *classes, name = file.removesuffix(".py").replace("/", "."), *parts
    return ".".join(classes), f"{name}{bracket}{parameters}"
