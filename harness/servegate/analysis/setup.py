"""How two runs were set up differently, without what differs between any two runs."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from servegate.analysis.topology import defined, first_of_each_role, hosts, topology, transport, workers
from servegate.catalog.parallel import TENSOR_PARALLEL, long_name
from servegate.catalog.roles import DECODE, PREFILL, ROUTER
from servegate.gates.baseline import hardware
from servegate.record.masking import dotted
from servegate.record.result import ProcessRecord, Provenance, Result
from servegate.text import without_logins

COMPONENT = "component"
FLAG = re.compile(r"--?[A-Za-z]")
INCIDENTAL_FLAG = re.compile(r"--(host|(.+-)?port|model|model-path|served-model-name)")
INCIDENTAL_VARIABLE = re.compile(r"(.+_)?PORT|.+_VISIBLE_DEVICES")
SNAPSHOT = re.compile(r"/[^\s\"'=]*/models--([^/]+)/snapshots/\w+")
VIEW = re.compile(r"(?:^/[^\"'=]*|/[^\s\"'=]*)/checkpoints-\d+/[0-9a-f]{12}(?=/)")
"""What `assets.view` puts before a checkpoint's own path."""
LOCAL_PORT = re.compile(r"(localhost|127\.0\.0\.1):\d+|(port\"?: ?)\d+")
_OF_THE_LAUNCH = ("argv", "env", "hardware")
_WIRING = ("--prefill", "--decode", "--prometheus-host")
"""A router's flags that hold only addresses."""
_ADDRESS = re.compile(r"(?<![\w.])\d{1,3}(\.\d{1,3}){3}(?![\w.])(:\d+)?")
_URL_HOST = re.compile(r"//(\[.*\]|[^/:]+)")
_OF_THE_TRANSPORT = re.compile(
    r"--(disaggregation-transfer-backend|kv-transfer-config|kv-connector|vllm-discovery-address)"
    r"|VLLM_NIXL_SIDE_CHANNEL_HOST|VLLM_DISABLE_REQUEST_ID_RANDOMIZATION"
)
_LAUNCHED = ("command", "args", "env", "roles")
_NOT_OF_THE_TEST = ("id", "model", "backend", "image", "transport", "tags", "note")
_FREE_KEY = re.compile(r"(?:^|\.)(?:args|env|at_least|at_most)\.")
"""Any other key that only one run has is a default of another release."""

Settings = dict[tuple[str, str], str | None]
"""By kind and name."""


class Change(NamedTuple):
    kind: str
    name: str
    was: str | None
    now: str | None
    roles: Sequence[str] = ()
    """Those that it is in. Empty for what is the whole cell's."""

    def __str__(self) -> str:
        was, now = ("unset" if value is None else value or '""' for value in (self.was, self.now))
        return f"{_label(', '.join(self.roles), self.kind, self.name)}: {was} -> {now}"


def config_diff(before: Result, after: Result) -> list[Change]:
    """Among what both runs recorded. A plain server is held against each role's workers."""
    old, new = _of_the_cell(before), _of_the_cell(after)
    if not (before.used.image_digest and after.used.image_digest):
        old["image", ""], new["image", ""] = before.used.image, after.used.image
    pairs = [("", old, new)]
    if not (workers(before) or workers(after)):
        old |= _launch(before, before.used.argv, before.used.env)
        new |= _launch(after, after.used.argv, after.used.env)
    else:
        if not (workers(before) and workers(after)):
            old["topology", ""] = topology(before) or "one server"
            new["topology", ""] = topology(after) or "one server"
        for read in (_of_each_role, _launches):
            theirs = read(after)
            pairs += [(role, own, theirs[role]) for role, own in read(before).items() if role in theirs]
    hidden = {*unknown(before), *unknown(after)}
    found: dict[tuple[str, str, str | None, str | None], list[str]] = {}
    for role, first, second in pairs:
        for key in first | second:
            if key[0] not in hidden and (was := first.get(key)) != (now := second.get(key)):
                found.setdefault((*key, was, now), []).extend(filter(None, [role]))
    return [Change(*change, roles) for change, roles in found.items()]


def definition_diff(before: Result, after: Result) -> list[Change]:
    """What `config_diff` cannot see: limits, workloads, and the flags of a server that never started."""
    launched = "argv" not in (*unknown(before), *unknown(after))
    left_out = (*_NOT_OF_THE_TEST, *(_LAUNCHED if launched else ()))
    old, new = (values_of(each.definition) for each in (before, after))
    return [
        Change("cell", key, old.get(key), new.get(key))
        for key in (old | new if old and new else ())
        if old.get(key) != new.get(key)
        and key.partition(".")[0] not in left_out
        and ((key in old and key in new) or _FREE_KEY.search(key))
    ]


def values_of(definition: Mapping[str, object]) -> dict[str, str]:
    """Each value as JSON, under the key that `--cell-set` has for it."""
    own = ((key, value) for key, value in dotted(definition) if key.rpartition(".")[2] != "source")
    return {key: json.dumps(value, ensure_ascii=False) for key, value in own}


def moved(changes: Sequence[Change]) -> list[str]:
    """The kind of each change that does not just follow from another."""
    kinds = {change.kind for change in changes}

    def follows(change: Change) -> bool:
        if change.kind == COMPONENT:
            # An image's packages only say what is new in it.
            return any(each.kind == "image" and not each.roles for each in changes)
        if change.kind == "revision" and not change.name:
            return "model" in kinds
        if change.name == "GPUs" and kinds & {"workers", "GPUs"}:
            return len({re.sub(r"\d+ x ", "", str(each)) for each in (change.was, change.now)}) == 1
        if long_name(change.name) == TENSOR_PARALLEL:
            return any(change._replace(kind="GPUs", name="") == each for each in changes)
        return "transport" in kinds and bool(_OF_THE_TRANSPORT.fullmatch(change.name))

    return [change.kind for change in changes if not follows(change)]


def role_settings(result: Result) -> dict[str, str]:
    """What the roles were given, by the labels of a comparison. Empty for a cell without roles."""
    if not workers(result):
        return {}
    parts = [("", {("transport", ""): transport(result)}), *_of_each_role(result).items()]
    parts += _launches(result).items()
    return {_label(role, *key): value for role, own in parts for key, value in own.items() if value}


def differing(results: Sequence[Result]) -> list[list[str]]:
    """For each run, its value of every setting that is not the same in all that recorded it."""
    with_roles = any(map(workers, results))
    runs = []
    for result in results:
        parts = [("", _of_the_cell(result)), *_of_each_role(result).items()]
        launches = _launches(result)
        parts += launches.items() if with_roles else [("", launches[DECODE])]
        runs.append({(role, *key): value for role, own in parts for key, value in own.items()})
        if not all(each.used.image_digest for each in results):
            runs[-1]["", "image", ""] = result.used.image
    hidden = [{COMPONENT, *unknown(result)} for result in results]
    found: list[dict[tuple[str, str | None], list[str]]] = [{} for _ in results]
    for key in dict.fromkeys(key for run in runs for key in run):
        role, kind, name = key
        values = {at: run.get(key) for at, run in enumerate(runs) if kind not in hidden[at]}
        if len({_setting(kind, name, value) for value in values.values()}) > 1:
            for at, value in values.items():
                if role != ROUTER or workers(results[at]):
                    found[at].setdefault((kind, _setting(kind, name, value)), []).append(role)
    return [
        [_label("+".join(roles), text) for (_, text), roles in own.items() if text]
        + [f"not recorded: {', '.join(kinds)}" for kinds in [sorted(unseen - {COMPONENT})] if kinds]
        for own, unseen in zip(found, hidden, strict=True)
    ]


def _setting(kind: str, name: str, value: str | None) -> str | None:
    if value is None:
        return {"argv": f"without {name}", "env": f"{name} unset"}.get(kind)
    if kind in ("argv", "env"):
        value = _ADDRESS.sub("HOST", without_logins(value))
    if kind == "argv" and value == "set":
        return name
    return f"{name}={value}" if kind == "env" else _label(name or kind, value)


def unknown(result: Result) -> list[str]:
    """The kinds of setting of which a run says nothing."""
    used = result.used
    if used.url:
        return ["image", "revision", *_OF_THE_LAUNCH, COMPONENT]
    unstarted = not used.argv and all(outcome.fault for outcome in result.outcomes)
    kinds = ["revision"] if unstarted and not used.revision else []
    kinds += _OF_THE_LAUNCH if unstarted else ()
    return kinds if used.components else [*kinds, COMPONENT]


def _label(*words: str) -> str:
    return " ".join(filter(None, words))


def _of_the_cell(result: Result) -> Settings:
    used = result.used
    model = result.definition.get("model")
    settings = {
        ("backend", ""): result.backend,
        ("model", ""): str(model.get("repo")) if isinstance(model, dict) else result.model,
        ("image", ""): used.image_digest or used.image,
        ("revision", ""): used.revision,
        ("transport", ""): transport(result),
        ("hardware", "GPUs"): hardware(used),
        ("hardware", "nodes"): str(len(hosts(result))),
        ("hardware", "driver"): used.driver,
    }
    settings |= {(COMPONENT, name): version for name, version in used.components.items()}
    return settings | {("revision", repo): revision for repo, revision in used.drafts.items()}


def _of_each_role(result: Result) -> dict[str, Settings]:
    found: dict[str, Settings] = {
        role: {("workers", ""): str(count), ("GPUs", ""): str(gpus)}
        for role, (count, gpus) in workers(result).items()
    }
    if found:
        own, router = defined(result, "roles", ROUTER, "image"), first_of_each_role(result).get(ROUTER)
        found[ROUTER] = {("image", ""): str((router and router.image_digest) or own) if own else "the cell's"}
    return found


def _launches(result: Result) -> dict[str, Settings]:
    """By role. A plain server does the work of both."""
    addresses = {"127.0.0.1", "localhost"}
    for each in result.used.processes:
        addresses |= {each.host, *(host.strip("[]") for host in _URL_HOST.findall(each.url))}
    choice = "|".join(map(re.escape, sorted(filter(None, addresses), key=len, reverse=True)))
    address = re.compile(rf"(?<![\w.-])\[?(?:{choice})(?![\w.-])\]?(:\d+|:PORT)?")

    def steady(text: str) -> str:
        return address.sub(lambda found: "HOST:PORT" if found[1] else "HOST", text)

    started: Mapping[str, ProcessRecord | Provenance] = (
        first_of_each_role(result) if workers(result) else dict.fromkeys((PREFILL, DECODE), result.used)
    )
    launches = {}
    for role, process in started.items():
        own = _launch(result, process.argv, process.env).items()
        launches[role] = {key: value and steady(value) for key, value in own if key[1] not in _WIRING}
    return launches


def _launch(result: Result, argv: Sequence[str], env: Mapping[str, str]) -> Settings:
    settings: Settings = {}
    for flag, values in _flags(result, list(argv)).items():
        settings["argv", flag] = " ".join(map(_steady, values)) or "set"
    for name, value in env.items():
        if not INCIDENTAL_VARIABLE.fullmatch(name):
            settings["env", name] = _steady(value)
    return settings


def _flags(result: Result, argv: list[str]) -> dict[str, list[str]]:
    """Values by flag, so that order does not count. What precedes the first flag is the `command`."""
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
