"""Tells whose fault an error is from its kind, where no signature knows its words."""

import errno
import os
import re

from servegate.diagnosis.signatures import Signature
from servegate.diagnosis.tracebacks import Raised


def _kind(name: str, verdict: str, cause: str, advice: str) -> Signature:
    fields = {"name": name, "verdict": verdict, "cause": cause, "advice": advice}
    return Signature.model_validate(fields | {"match": name, "deterministic": verdict == "config"})


_DOCTOR = "Run `servegate doctor` on this node."
_REFUSED = _kind(
    "refused_config",
    "config",
    "the engine refused its configuration",
    "Change the cell's args, env or model as the message says, or use an image that supports them.",
)
_IMAGE = _kind(
    "broken_image",
    "config",
    "the image lacks a library, or its packages do not fit each other",
    "Use an image built for this backend and GPU, and check the cell's overlays and packages.",
)
_TOO_LARGE = _kind(
    "gpu_out_of_memory",
    "config",
    "the weights do not fit the GPUs",
    "Give the cell more GPUs, or a smaller model.",
)
_OCCUPIED = _kind("vram_taken", "node", "the GPU ran out of memory, most of which others hold", _DOCTOR)
_OS = _kind("os_error", "node", "the operating system refused the engine something", _DOCTOR)
_NETWORK = _kind(
    "network_error", "node", "the engine could not reach a host", "Check the node's network, DNS and proxy."
)
_DRIVER = _kind("gpu_driver", "node", "the GPU driver or a device failed the engine", _DOCTOR)
_RCCL = _kind(
    "rccl_setup",
    "node",
    "RCCL could not set up shared memory, IPC or the network",
    "Run `servegate doctor`, and set NCCL_DEBUG=INFO in the cell's env to see which call fails.",
)
_WEIGHTS = _kind(
    "damaged_weights",
    "node",
    "this node's copy of the weights is cut short or damaged",
    "Delete the copy and download it again.",
)
_TIMEOUT = _kind(
    "engine_timeout",
    "hung",
    "the engine gave up waiting for one of its parts",
    "Look in its log for the process that fell silent first.",
)

_NODE_ERRNOS = {
    *(errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EIO, errno.ESTALE, errno.EMFILE, errno.ENFILE),
    *(errno.ENOMEM, errno.EACCES, errno.ENODEV, errno.EADDRINUSE, errno.EADDRNOTAVAIL),
    *(errno.ENETUNREACH, errno.EHOSTUNREACH),
}
_ERRNO = re.compile(r"(?:\[Errno|os error|errno[:=]?) ?(\d+)")
_OS_WORDS = re.compile(
    "|".join(re.escape(os.strerror(number)) for number in sorted(_NODE_ERRNOS))
    + r"|^PermissionError|Disk quota exceeded|can't start new thread|pthread_create failed|Bus error"
    + r"|(?:[Tt]hread|fork).*Resource temporarily unavailable"
    + r"|(?:[Ii]nsufficient|[Nn]ot enough) (?:\w+ )?(?:space|disk)|shared memory segment|is not writable"
    + r"|\bEADDRINUSE|[Pp]ort\b.{0,30} is (?:not available|(?:already )?in use|used by)"
)
_UNREACHABLE = re.compile(
    r"gaierror|NameResolutionError|name resolution|Name or service not known|ProxyError|SSLError"
    r"|HTTPSConnectionPool|couldn't connect to 'http|(?:429 Client|5\d\d Server) Error.*https:"
    r"|Unable to find (?:address|interface) for|connectFullMesh failed|client socket has (?:timed out|failed)"
    r"|(?i:no socket interface|no usable listening interface|transfer engine init\w* failed)|NIXL_ERR_BACKEND"
    r"|CCL WARN .*Connect to \S+ failed"
)
_DAMAGED = re.compile(
    r"(?i)SafetensorError|incomplete download|checksum mismatch|consistency check failed"
    r"|(?:checkpoint|shard|safetensors).{0,200}\b(?:corrupt|is incomplete|truncated)"
    r"|No such file.*-of-\d+\.safetensors"
)
_DEVICES = re.compile(
    r"/dev/kfd|/dev/dri|hipError(?:NoDevice|InsufficientDriver|NotInitialized|ECC)|no \w+-capable device"
    r"|AMDSMI_STATUS_|AmdSmi\w*Exception|[Dd]river (?:not (?:initialized|loaded)|version is insufficient)"
    r"|Found no \w+ driver|\b0 active drivers|ROCk module|hsa_init|\bhipInit\b|Failed to infer device type"
    r"|No accelerator|Error: (?:CUDA|HIP|GPU) is not available|rocminfo|uncorrectable|busy or unavailable"
    r"|hipIpc(?:Get|Open)MemHandle|\bibv_\w+.{0,40}fail|[Nn]o (?:active |available )?(?:RDMA|IB) device"
    r"|NET/IB ?: Got completion|transport retry counter exceeded|(?:CUDA|HIP) unknown error|GetDeviceCount"
    r"|(?:hip|cuda)Host(?:Register|Malloc|Alloc).{0,40}fail"
)
_GPU_ERROR = re.compile(r"(?:HIP|CUDA) error: (?!unspecified launch)")
_OPENING_DEVICE = re.compile(r"/torch/cuda/\w+\.py:(?:_lazy_init|set_device|mem_get_info|get_device_\w+)$")
_BROKEN_INSTALL = re.compile(
    r"undefined symbol|cannot open shared object file|version `\w+_[\d.]+' not found"
    r"|Failed to find C compiler|cannot import name(?!.*partially initialized)"
    r"|^AttributeError: '_OpNamespace' '|operator \w+::\w+ does not exist"
    r"|\b(?:hipcc|ninja|nvcc)'?: (?:command )?not found|Ninja is required"
    r"|No such file or directory: '[\w/.-]*\b(?:hipcc|ninja|nvcc)'|PackageNotFoundError"
    r"|Torch not compiled with|\brequires? [a-z][\w-]+ ?[<>=]= ?\d+\.\d"
)
_FULL = re.compile(r"total capac\w+ of (\d+\.\d+) GiB of which \S+ (?:bytes|MiB) is free.* is allocated by")
_HELD = re.compile(r"(\d+\.\d+) GiB is (?:allocated|reserved) by PyTorch")
_BUILDING_MODEL = re.compile(r":(?:create_weights|_?initialize_model)$|/models/\w+\.py:__init__$")
COLLECTIVE = re.compile(r"[NR]CCL (?:error|WARN)|nccl\w+Error")
_NOT_SET_UP = re.compile(r"out of memory|captur|illegal|launch failure|invalid usage")
_CAPTURING = re.compile(r":\w*captur\w*$")
_TIMED_OUT = re.compile(
    r"^[\w.]*Timeout\w*\b|\b[Tt]imed out\b|\b(?:wait|[Ss]ocket|within) [Tt]imeout\b|Timeout waiting"
    r"|\bnot .* within [\d.]+ ?(?:s\b|seconds|minutes)|ranks that didn't finish"
)

_REFUSING = re.compile(
    r"(?:HFValidation|RepositoryNotFound|RevisionNotFound|EntryNotFound|Argument|ArgumentType)Error$"
    r"|OfflineModeIsEnabled$"
)
_PLAINLY_REFUSED = re.compile(
    r"validation errors? for \w*(?:Config|Args)|\b40[134] Client Error.*https:"
    r"|^'\w+For(?:CausalLM|ConditionalGeneration)'$|requires --\w|No such file.*/config\.json"
    r"|local[ _]rank \d+ is out of bounds|specified in the `\w+` argument|\((?:choo?se from|[Aa]vailable)"
    r"|\b(?:Available|Supported|Valid) (?:\w+ )?(?:parser|backend|method|option|choice|connector|format)s\b"
)
_UNKNOWN_FIELD = re.compile(r"(?:Config|Args)\.__init__\(\) got an unexpected keyword")
_CAUSED_BY = re.compile(r"\b(?:caused by|due to) (.{0,60})")
_GPU = (
    r"(?:\bgfx\d|\bMI\d{3}|compute capability"
    r"|\b(?:this|the current|your) (?:GPU|arch|device|hardware|platform))"
)
_LACKING = r"(?:(?:not |un|only )(?:support|available|implemented)|\brequires?\b)"
_BEYOND_THE_GPU = re.compile(
    rf"(?i){_GPU}.{{0,200}}{_LACKING}|{_LACKING}.{{0,200}}{_GPU}|not implemented for '\w+'"
)
"""Whoever raises it, a kernel or a compiler too: the cell asks for what this GPU or number format lacks."""
_DELIBERATE = re.compile(
    r"(?:^|\.)(?:\w*Value|\w*Validation|NotImplemented|Assertion|Runtime|OS|Import|FileNotFound)Error$"
    r"|^Exception$"
)
_BUG = re.compile(
    r"values to unpack|invalid literal|could not convert|math domain|is not in list|empty sequence|zip\(\)"
    r"|truth value|cannot import name|(?:HIP|CUDA|(?i:blas(?:lt)?|miopen)) error"
    r"|\b(?:shapes?|strides?|contiguous)\b|object of type|[Uu]nknown (?:error|failure|exception|reason)"
    r"|(?<![\w-])[Tt]ensors?\b(?![ _-](?:model[ _])?parallel)|Error building|\bbuild \["
    r"|[Pp]lease (?:report|file)|\bbug\b|out of memory|already (?:registered|used)|[Cc]ommand '|GEMM problem"
    r"|[NR]CCL error|failed to be inspected|\bleak"
)
_CHECKING = re.compile(
    r"(?:/(?:vllm|atom)/config(?:/\w+)?|/arg_utils|/server_args|/cli_args|/arg_groups/[\w/]+|/model_config"
    r"|/transformers_utils/config|/configuration_(?:auto|utils)|/utils/hub)\.py:"
    r"|:_?(?:verify|validate|check)_\w*(?:config|args|support\w*|quant\w*|dtype|memory|model\w*)$"
    r"|:get_attn_backend_cls$"
)
_KERNEL = re.compile(r"/(?:aiter|triton|_inductor|_dynamo)/")
_SETTING = re.compile(
    r"(?<![\w-])--[a-z]+[\w-]+|\b(?:VLLM|SGLANG|ATOM|AITER|HSA|HIP|ROCR|[NR]CCL|HF)_[A-Z_]{3,}"
    r"|(?i:\b(?:tensor|pipeline|data|expert|context)[ _-](?:model[ _])?parallel"
    r"|\b(?:tp|pp|dp|ep)(?:[ _]size|\b)|max[ _-](?:model[ _-]len|num[ _-]\w+)|gpu[ _-]memory[ _-]utilization"
    r"|mem[ _-]fraction|context[ _-]length|kv[ _-]cache[ _-]dtype|trust[ _-]remote[ _-]code|world[ _]size"
    r"|enforce[ _-]eager|max[ _-](?:running|total)[ _-]\w+|(?:available|visible) (?:GPU|device)"
    r"|hierarchical cache|chunked[ _-]prefill)"
)
_FEATURE = re.compile(
    r"(?i)architecture|model|quantiz|backend|dtype|\b(?:mx|nv)?fp[48]|speculative|\bmtp\b|eagle|lora|parser"
    r"|(?:block|page)[ _-]size|prefix cach|chunked prefill|heads|tokenizer|checkpoint|config|rocm|gfx\d"
    r"|platform|cuda|attention|kv[ _]cache|aiter|deep_?(?:ep|gemm)|mori"
)
_REFUSAL = re.compile(
    r"(?i)(?:not|n't|only) (?:\w+ ){0,2}(?:support|compatible|allowed|available|installed|recogni[sz]e|valid"
    r"|divisible)|unsupported|supports? (?:\w+ ){0,3}only|incompatible|unrecognized|\bunknown\b"
    r"|\bno (?:valid|supported|\w+ implementation)|can only be used"
    r"|\bno (?:\w+ ){0,3}(?:backend|kernel)s? (?:is |are )?available|not initialized from (?:the )?checkpoint"
    r"|\binvalid (?:\w+ ){0,2}(?:backend|method|parser|choice|format)|\bno model weights"
    r"|cannot be (?:used|enabled|combined)|mutually exclusive|must be (?:divisible|one of|a multiple|set)"
    r"|(?:cannot|can't|could not) (?:find|load)|does(?: not|n't) (?:exist|appear)|please (?:install|upgrade)"
    r"|pip install|requires the \S+ package|(?:insufficient|not enough|no) (?:\w+ ){0,2}memory for"
)
_REQUIREMENT = re.compile(
    r"(?i)\b(?:must|should|requires?|required|needs?|please|try|set|pass|use|cannot|invalid|exceeds?|only"
    r"|increas\w+|decreas\w+|reduce|(?:larg|great|small)er than|less than|does not match|not equal|raise"
    r"|lower|is zero)\b"
)


def of_text(text: str, *, starting: bool) -> Signature | None:
    """Faults of the machine read alike in an exception and in a library's own line."""
    if _DEVICES.search(text):
        return _DRIVER
    if _DAMAGED.search(text) and starting and not _OS_WORDS.search(text):
        return _WEIGHTS
    if _UNREACHABLE.search(text) and starting:
        return _NETWORK
    if _OS_WORDS.search(text) or any(int(number) in _NODE_ERRNOS for number in _ERRNO.findall(text)):
        return _OS
    broken = _BROKEN_INSTALL.search(text) or (starting and text.startswith("AttributeError: module '"))
    return _IMAGE if broken else None


def of_exception(raised: Raised, *, starting: bool) -> Signature | None:
    text = f"{raised.line.text} {raised.details}"
    if kind := of_text(text, starting=starting):
        return kind
    at_work = _NOT_SET_UP.search(text) or any(map(_CAPTURING.search, raised.frames))
    if starting and COLLECTIVE.search(text) and not at_work:
        return _RCCL
    if starting and _GPU_ERROR.search(text) and _OPENING_DEVICE.search(raised.innermost):
        return _DRIVER
    if _TIMED_OUT.search(raised.line.text):
        return _TIMEOUT
    return _REFUSED if starting and _refuses(raised) else None


def narrowed(signature: Signature, raised: Raised, first: Raised) -> Signature:
    """At start-up, two signatures say what happened and leave open why."""
    if signature.name == "graph_capture" and first is not raised:
        return of_exception(first, starting=True) or signature
    if signature.name != "gpu_out_of_memory" or signature.verdict != "crashed":
        return signature
    full = _FULL.search(raised.message)
    if full and sum(map(float, _HELD.findall(raised.message))) < float(full[1]) / 2:
        return _OCCUPIED
    return _TOO_LARGE if any(map(_BUILDING_MODEL.search, raised.frames)) else signature


def _refuses(raised: Raised) -> bool:
    """Whether someone wrote this exception to turn a setting down. In doubt it is the engine's bug."""
    if _REFUSING.search(raised.name) or _PLAINLY_REFUSED.search(raised.message):
        return True
    message = raised.summary.partition(":")[2] if raised.message else ""
    checking = _CHECKING.search(raised.innermost)
    if checking and _UNKNOWN_FIELD.search(message):
        return True
    if raised.name == "ValueError" and any(map(_SETTING.search, _CAUSED_BY.findall(message))):
        return True
    if _BEYOND_THE_GPU.search(message) and not _BUG.search(message):
        return True
    if not _DELIBERATE.search(raised.name) or _BUG.search(message):
        return False
    if checking:
        return True
    # No cell can set the engine's own state.
    about_none = re.search(r"\b(?:be|is|not) None\b", message)
    if raised.name == "AssertionError" and about_none and "--" not in message:
        return False
    refusal = _REFUSAL.search(message)
    if _SETTING.search(message):
        return bool(refusal or _REQUIREMENT.search(message))
    # A kernel that lacks a case names no setting, and the engine chose that kernel.
    native = raised.name == "RuntimeError" and any(":forward" in frame for frame in raised.frames)
    if native or _KERNEL.search(raised.innermost):
        return False
    feature = _FEATURE.search(message)
    if raised.name in ("ValueError", "NotImplementedError"):
        return bool(refusal or (feature and re.search(r"\b(?:requires?|supports|must be)\b", message)))
    refusal = refusal or re.search(r"\brequires\b", message)
    # Sizes are divided among the ranks as the model is built.
    return bool(refusal and (feature or "divisible" in message))


def of_last_line(text: str, *, starting: bool) -> Signature | None:
    """For a process that logs its reason and exits, with no exception."""
    refused = starting and _SETTING.search(text) and _REFUSAL.search(text) and not _BUG.search(text)
    return of_text(text, starting=starting) or (_REFUSED if refused else None)
