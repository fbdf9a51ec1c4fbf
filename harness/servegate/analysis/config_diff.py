"""What differs in how two runs were set up, without what differs between any two runs."""

import re
from typing import NamedTuple

from servegate.gates.baseline import hardware
from servegate.record.result import Result

COMPONENT = "component"
FLAG = re.compile(r"--?[A-Za-z]")
INCIDENTAL_FLAG = re.compile(r"--(host|(.+-)?port|model|model-path|served-model-name)")
INCIDENTAL_VARIABLE = re.compile(r"(.+_)?PORT|.+_VISIBLE_DEVICES")
SNAPSHOT = re.compile(r"/[^\s\"'=]*/models--([^/]+)/snapshots/\w+")
VIEW = re.compile(r"(?:^/[^\"'=]*|/[^\s\"'=]*)/checkpoints-\d+/[0-9a-f]{12}(?=/)")
"""What `node.view` puts before a checkpoint's own path."""
LOCAL_PORT = re.compile(r"(localhost|127\.0\.0\.1):\d+|(port\"?: ?)\d+")
_OF_THE_LAUNCH = ("argv", "env", "hardware")


class ConfigChange(NamedTuple):
    kind: str
    name: str
    before: str | None
    after: str | None


def config_diff(before: Result, after: Result) -> list[ConfigChange]:
    """Among what both runs recorded."""
    old, new = _setup(before), _setup(after)
    if not (before.used.image_digest and after.used.image_digest):
        old["image", ""], new["image", ""] = before.used.image, after.used.image
    hidden = {*unknown(before), *unknown(after)}
    found = (ConfigChange(*key, old.get(key), new.get(key)) for key in old | new if key[0] not in hidden)
    return [change for change in found if change.before != change.after]


def unknown(result: Result) -> list[str]:
    """The kinds of setting of which a run says nothing."""
    used = result.used
    if used.url:
        return ["image", "revision", *_OF_THE_LAUNCH, COMPONENT]
    unstarted = not used.argv and all(outcome.fault for outcome in result.outcomes)
    return [
        *(["revision"] if unstarted and not used.revision else []),
        *(_OF_THE_LAUNCH if unstarted else ()),
        *([] if used.components else [COMPONENT]),
    ]


def _setup(result: Result) -> dict[tuple[str, str], str | None]:
    used = result.used
    model = result.definition.get("model")
    setup = {
        ("backend", ""): result.backend,
        ("model", ""): str(model.get("repo")) if isinstance(model, dict) else result.model,
        ("image", ""): used.image_digest or used.image,
        ("revision", ""): used.revision,
        ("hardware", "GPUs"): hardware(used),
        ("hardware", "driver"): used.driver,
    }
    setup |= {(COMPONENT, name): version for name, version in used.components.items()}
    setup |= {("revision", repo): revision for repo, revision in used.drafts.items()}
    setup |= {
        ("argv", flag): " ".join(map(_steady, values)) or "set" for flag, values in _flags(result).items()
    }
    return setup | {
        ("env", name): _steady(value)
        for name, value in used.env.items()
        if not INCIDENTAL_VARIABLE.fullmatch(name)
    }


def _flags(result: Result) -> dict[str, list[str]]:
    """Values by flag, so that order does not count. What precedes the first flag is the `command`."""
    argv = list(result.used.argv)
    template = result.definition.get("command")
    if isinstance(template, list) and template:
        # A custom command may hold its port anywhere, and its template says where.
        argv[: len(template)] = [
            part if isinstance(part, str) and "{port}" in part else given
            for part, given in zip(template, argv, strict=False)
        ]
    flags: dict[str, list[str]] = {"command": []}
    values = flags["command"]
    for token in argv:
        if FLAG.match(token):
            flag, _, value = token.partition("=")
            values = flags.setdefault(flag, [])
            values += [value] if value else []
        elif values is flags["command"] and values[-1:] == ["serve"] and not template:
            values.append("MODEL")
        else:
            values.append(token)
    return {flag: values for flag, values in flags.items() if not INCIDENTAL_FLAG.fullmatch(flag)}


def _steady(value: str) -> str:
    value = SNAPSHOT.sub(lambda path: path[1].replace("--", "/"), VIEW.sub("", value))
    return LOCAL_PORT.sub(lambda port: f"{port[1]}:PORT" if port[1] else f"{port[2]}PORT", value)
