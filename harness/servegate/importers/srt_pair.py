"""An srt-slurm recipe that runs prefill and decode apart."""

from typing import Literal

from pydantic import BaseModel, JsonValue, PositiveInt

from servegate.backends.tiers import TRANSFER
from servegate.catalog.cell import Offload, Router
from servegate.errors import InputError
from servegate.importers.cells import Note, Target, image_of, note_unknown
from servegate.importers.document import Word, reading
from servegate.importers.pair import Member, Node
from servegate.importers.srt_recipe import Recipe, Role, add_args, refuse_placeholders

_ROUTERS = {"sglang": ("sglang-router", "sglang"), "vllm": ("vllm-router",), "atom": ("atomesh",)}


class Engine(BaseModel, extra="allow"):
    type: str = ""
    connector: str | None = None
    mooncake_protocol: str | None = None


class Worker(Role, extra="allow"):
    nodes: PositiveInt | Literal["colocate"] = 1
    engine: Engine | str = ""
    extra_args: tuple[Word, ...] = ()


class Roles(BaseModel):
    prefill: Worker
    decode: Worker


class PairVariant(Recipe):
    roles: Roles
    engine: Engine | str = ""
    resources: Node = Node()

    def speculates(self) -> bool:
        return self.roles.decode.speculates()

    def take_offload(self, share: float | None) -> Offload | None:
        """The tier in place of a HiCache size that is the row's budget, which `dram_share` equals."""
        if not share or self.roles.prefill.args.get("hicache-size") != "@dram.per-gpu-gb":
            return None
        del self.roles.prefill.args["hicache-size"]
        return Offload(tier="hicache", dram_share=share)

    def worker(self, name: str, target: Target, note: Note) -> Member:
        role: Worker = getattr(self.roles, name)
        engine, most = role.engine or self.engine, self.resources.gpus_per_node
        engine = Engine(type=engine) if isinstance(engine, str) else engine
        member = Member(target, note, role.workers)
        given = role.gpus or (1 if role.nodes == "colocate" else role.nodes) * most // role.workers
        with reading(name):
            if engine.type not in ("", target.engine):
                raise InputError(f"it runs on {engine.type}, and all of a cell's workers on {target.engine}")
            # Only ATOM is told its size. The others take what their flags say, whatever `gpus` is.
            if target.engine == "atom":
                member.add_flag("-tp", given)
                member.use("mooncake_tcp" if engine.mooncake_protocol == "tcp" else "mooncake")
                if extra := role.args.pop("extra-kv-connectors", None):
                    parts: list[JsonValue] = [{"kv_connector": member.transport}]
                    parts += extra if isinstance(extra, list) else [extra]
                    member.add_flag(TRANSFER, {"kv_connector": "multi", "connectors": parts})
            elif target.engine == "vllm":
                connector = role.args.pop("connector", None) or engine.connector or "nixl"
                role.args.setdefault("kv-transfer-config", {"kv_connector": connector})
            add_args(member, role.args)
            member.add_words(role.extra_args)
            member.add_env(self.env_of(role))
            refuse_placeholders([member.args(), member.env])
            self.resources.require_room(max(given, member.gpus(()).count))
        note_unknown(role, note)
        note_unknown(engine, note)
        return member

    def router(self, target: Target, note: Note) -> Router:
        frontend, names = self.frontend, _ROUTERS[target.engine]
        if frontend.type not in names:
            # Dynamo is srt-slurm's default.
            note(f"the frontend {frontend.type or 'dynamo'} and its flags are left out; {names[0]} routes")
            return Router()
        member = Member(target, note)
        add_args(member, {key.replace("_", "-"): value for key, value in frontend.args.items()})
        member.add_env(frontend.env)
        note_unknown(frontend, note, ("enable_multiple_frontends", "placement"))
        image = image_of(frontend.container_image) or None
        return Router(image=image, args=member.args(), env=dict(member.env))
