"""What an engine's flags and the settings come to, in one vocabulary."""

import os

from standin import atom
from standin.wire import HOST

# These move KV between workers, and keep none on the host.
TRANSPORTS = ("NixlConnector", "MooncakeConnector", "MoRIIOConnector", "mooncake", "moriio")
ROLES = {"prefill": "prefill", "kv_producer": "prefill", "decode": "decode", "kv_consumer": "decode"}


class Config:
    def __init__(self, dialect, flags, settings):
        self.dialect, self.flags = dialect, flags
        self.weights = self._first("model", "model_path", default="Qwen/Qwen3-0.6B")
        self.name = flags.get("served_model_name", self.weights)
        if settings.fault == "wrong_model":
            self.name = "someone-else/another-model"
        stock_port = 30000 if dialect == "sglang" else 8000
        self.port = atom.port(flags) if dialect == "atom" else flags.get("port", stock_port)
        self.host = flags.get("host", HOST)
        connectors = _connectors(dialect, flags.get("kv_transfer_config", {}))
        stores = [each for each in connectors if each and each.get("kv_connector") not in TRANSPORTS]
        self.transfer = next((each for each in connectors if each not in stores), connectors[0])
        self.connector = self.transfer.get("kv_connector")
        mode = self.transfer.get("kv_role") if self.connector in TRANSPORTS else None
        self.role = ROLES.get(mode or flags.get("disaggregation_mode"))
        if dialect == "sglang" and self.role == "decode":  # SGLang 1.0.1 pd_disaggregation_hook.py:117-143
            flags["disable_radix_cache"] = not flags["disaggregation_decode_enable_radix_cache"]
        self.tp = flags.get("tensor_parallel_size", 1)
        self.context = self._first("max_model_len", "context_length", default=settings.context)
        asked = self._first("block_size", "page_size", default=1 if dialect == "sglang" else 16)
        self.block_size = settings.block_size or asked
        self.blocks = max(1, settings.pool // self.block_size)
        self.pool = self.blocks * self.block_size
        self.slots = self._first("max_num_seqs", "max_running_requests", default=512)
        self.kv_dtype = flags.get("kv_cache_dtype", atom.KV_DTYPE if dialect == "atom" else "auto")
        self.fraction = self._first("gpu_memory_utilization", "mem_fraction_static", default=0.9)
        self.prefix_caching = (
            dialect != "transformers"
            and flags.get("enable_prefix_caching", True)
            and not flags.get("disable_radix_cache")
        )
        self.offload = bool(stores or self._first("kv_offloading_size", "enable_hierarchical_cache"))
        self.api_key = flags.get("api_key", settings.api_key)
        self.metrics = _switch(settings.metrics, dialect == "vllm" or flags.get("enable_metrics"))
        built_in = dialect == "atom" and atom.thinks(self)
        self.reasoning = _switch(settings.reasoning, built_in or "reasoning_parser" in flags)
        self.tools = dialect == "atom" or (
            "tool_call_parser" in flags and (dialect != "vllm" or flags.get("enable_auto_tool_choice"))
        )
        self.cached_usage = self._first("enable_prompt_tokens_details") or flags.get("enable_cache_report")
        self.draft, self.draft_tokens, forced = self._speculation()
        self.forced = bool(forced)
        natural = settings.accept or 1 + 0.7 * self.draft_tokens
        self.accept = min(float(forced or natural), self.draft_tokens + 1)
        self.profile_dir = {
            "vllm": flags.get("profiler_config", {}).get("torch_profiler_dir"),
            "sglang": os.environ.get("SGLANG_TORCH_PROFILER_DIR", "/tmp"),
        }.get(dialect)

    def _first(self, *names, default=None):
        return next((self.flags[name] for name in names if name in self.flags), default)

    def _speculation(self):
        """The draft's path, the draft length (0 without speculation) and any forced acceptance length."""
        flags = self.flags
        if config := flags.get("speculative_config"):
            length = config.get("num_speculative_tokens", 1)
            return config.get("model"), length, config.get("synthetic_acceptance_length")
        if "speculative_algorithm" in flags:
            width = flags.get("speculative_num_draft_tokens", flags.get("speculative_num_steps", 3) + 1)
            forced = os.environ.get("SGLANG_SIMULATE_ACC_LEN")
            return flags.get("speculative_draft_model_path"), width - 1, forced
        if "method" in flags:
            return atom.speculation(flags)
        return None, 0, None


def _connectors(dialect, given):
    """Joined ones all see each request: vLLM 0.32 multi_connector.py:231,434, ATOM ffdf3bb5d's :328-349."""
    if (dialect, given.get("kv_connector")) == ("vllm", "MultiConnector"):
        return given["kv_connector_extra_config"]["connectors"]
    return given["connectors"] if (dialect, given.get("kv_connector")) == ("atom", "multi") else [given]


def _switch(setting, default):
    return setting == "1" if setting else bool(default)
