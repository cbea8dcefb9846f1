"""Verdicts on the fabric variables that the user, the site or a library's file has set."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable

from ..system.network import is_host_only, is_loopback
from ..system.record import Record
from . import matching
from .plan import Decision, Plan
from .presets import HAS_DEVICE_RDMA, Context, is_true
from .selection import roce_v2_gid, select_ports

_LACKS_DEVICE_RDMA = r"(p3dn|g4dn|g5|c5n|m5d?n|r5d?n|i3en)\..*"
_PROVIDERS = "cxi efa lnx mrail net ofi_rxd ofi_rxm opx psm2 psm3 shm sm2 sockets tcp ucx udp verbs"
_WITHOUT_RDMA = {"tcp", "self", "sm", "shm", "cuda", "cuda_copy", "cuda_ipc", "rocm"}  # In UCX.
_FALLS_BACK = "so NCCL silently falls back to TCP"
# Unicode classes these as letters, marks or symbols, but they show as nothing or as a space.
_BLANKS = "\u034f\u115f\u1160\u2800\u3164\ufe0e\ufe0f\uffa0"


class Verdict(Record):
    kind: str
    text: str = ""

    def __str__(self) -> str:
        return f"{self.kind}: {self.text}" if self.text else self.kind

    @property
    def is_serious(self) -> bool:
        """Whether it deserves a warning at every launch."""
        return self.kind in ("fatal", "no match", "wrong match", "invisible")


class Finding(Record):
    name: str
    decision: Decision
    verdict: Verdict

    @property
    def setting(self) -> str:
        """The variable, its value and who set it."""
        return f"{self.name}={self.decision.value} ({self.decision.origin})"


def review(plan: Plan) -> list[Finding]:
    """Judge each fabric variable whose value comes from no preset.

    A site file's other variables are listed only if they have an invisible character.
    """
    findings = []
    for name, decision in sorted((plan.decisions | plan.given).items()):
        problem = _invisible_character(decision.value)
        verdict = _verdict(name, decision.value, plan.context) if name in plan.given else None
        if problem and verdict and verdict.kind == "fatal":
            verdict = Verdict("fatal", f"{problem}; {verdict.text}")
        elif problem and (verdict or decision.origin.startswith("site file")):
            verdict = Verdict("invisible", f"{problem}; type the value again")
        if verdict:
            findings.append(Finding(name, decision, verdict))
    return findings


def _invisible_character(value: str) -> str | None:
    """Describe the first character that shows as nothing, or as a space without being one."""
    if value.isascii() and value.isprintable():
        return None

    import unicodedata  # Few values need it.

    # In an ASCII locale, Python leaves UTF-8 undecoded. A lone byte A0 is Latin-1's no-break space.
    text = value.encode(errors="surrogateescape").decode(errors="surrogateescape")
    for position, character in enumerate(text.replace("\udca0", "\xa0"), start=1):
        is_blank = unicodedata.category(character) in ("Zs", "Zl", "Zp", "Cf", "Cc")
        if (is_blank or character in _BLANKS) and character not in " \t\n":
            name = unicodedata.name(character, "control character").lower()
            return f"character {position} is U+{ord(character):04X} ({name})"
    return None


def _verdict(name: str, value: str, context: Context) -> Verdict:
    if not re.fullmatch(r"\w+", name, re.ASCII):
        return Verdict("no effect", "NCCL's files take only KEY=VALUE, without `export` or spaces")
    rule = _RULES.get(name)
    if name.startswith("FI_EFA_") and not context.machine.efa:
        return Verdict("no effect", "this machine has no EFA")
    if name.startswith("RDMAV_") and context.machine.efa:
        return Verdict("harmful", "AWS advises against all RDMAV_* variables on EFA")
    if rule is None:
        return Verdict("not checked")
    return rule if isinstance(rule, Verdict) else rule(value, context)


def _names(items: Iterable[object]) -> str:
    return ", ".join(dict.fromkeys(map(str, items)))


def _adapters(value: str, context: Context) -> Verdict:
    machine = context.machine
    active = [port for port in machine.ports if port.is_active and port.link_layer != "Unknown"]
    if not value:
        return Verdict("no effect", "it is empty")
    if machine.efa or machine.slingshot:
        return Verdict("no effect", "this fabric does not use it")
    names = matching.parse_list(value, limit=32)
    used = [port for port in active if names.selects(port.adapter, port.number)]
    if not active and names.excludes:
        return Verdict("no effect", "this machine has no active RDMA port")
    if not used:
        return Verdict("no match", f"it leaves no active port, {_FALLS_BACK}")

    selection, problems = select_ports(machine), []
    compute = selection.chosen
    # Where sysfs leaves room for doubt, whoever wrote the list may know the cabling better.
    fastest_used, fastest = (max(it.rate or 0 for it in ports) for ports in (used, compute or used))
    if selection.is_certain or fastest_used < fastest / 2:
        if lost := [port for port in compute if port not in used]:
            problems.append(f"leaves out the compute adapters {_names(p.adapter for p in lost)}")
        if others := [port for port in used if port not in compute]:
            problems.append(f"uses {_names(p.adapter for p in others)}, not of the compute fabric")
    if len({port.link_layer for port in used}) > 1:
        problems.append("mixes InfiniBand and RoCE")
    for entry in names.entries:
        hit = [port.adapter for port in active if names.hits(entry, port.adapter, port.number)]
        is_a_whole_name = any(port.adapter == entry.name for port in machine.ports)
        listed = [other.name for other in names.entries]
        if is_a_whole_name and (also := [adapter for adapter in hit if adapter not in listed]):
            problems.append(f"{entry.name} also matches {_names(also)}, for lack of '='")
        elif not hit and not names.excludes:
            problems.append(f"{entry.name!r} matches no active port")
    if names.dropped:
        problems.append(f"NCCL drops the last {names.dropped} entries")
    if problems:
        return Verdict("wrong match", "; ".join(problems))
    return Verdict("ok", f"selects {_names(port.adapter for port in used)}")


def _nccl_interfaces(value: str, context: Context) -> Verdict:
    if len(value) < 2:
        return Verdict("no effect", "NCCL ignores a value of less than two characters")
    names = matching.parse_list(value, limit=16)
    addresses = context.machine.addresses
    used = [address for address in addresses if address.is_up and names.selects(address.interface)]
    if not used:
        choices = _names(address.interface for address in addresses)
        return Verdict("fatal", f"it matches none of the interfaces ({choices}), so NCCL fails")
    unreachable = (address for address in used if is_loopback(address.ip) or is_host_only(address))
    if local := [
        address.interface for address in unreachable if address.interface != context.interface
    ]:
        return Verdict("wrong match", f"it admits {_names(local)}, which other nodes cannot reach")
    if names.excludes and context.interface and not names.selects(context.interface):
        return Verdict(
            "wrong match", f"it excludes {context.interface}, the way to the other nodes"
        )
    if names.excludes:
        return Verdict("fragile", "it replaces NCCL's own exclusions and its preference for ib*")
    selected = _names(address.interface for address in used)
    if value == "ens":
        return Verdict("fragile", f"selects {selected}, but nothing on p5; AWS advises 'en'")
    return Verdict("ok", f"selects {selected}")


def _gloo_interfaces(value: str, context: Context) -> Verdict:
    known = [address.interface for address in context.machine.addresses]
    bad = [name for name in value.removesuffix(",").split(",") if name not in known]
    if bad and len(value) > 1:  # PyTorch ignores a shorter value.
        return Verdict("fatal", f"Gloo takes exact names, and {bad[0]!r} is none with an address")
    return Verdict("ok")


def _ucx_devices(value: str, context: Context) -> Verdict:
    known = {str(port) for port in context.machine.ports if port.is_active}
    known |= {"all", *(address.interface for address in context.machine.addresses)}
    if re.search(r"[\^\[]", value) or context.machine.efa:
        return Verdict("not checked")
    if bad := [name for name in value.split(",") if not {name, f"{name}:1"} & known]:
        return Verdict("no match", f"{_names(bad)}: no such active device")
    transports = set(context.env.get("UCX_TLS", "all").split(","))
    interfaces = {"all", *(address.interface for address in context.machine.addresses)}
    if (
        "tcp" in transports
        and transports <= _WITHOUT_RDMA
        and interfaces.isdisjoint(value.split(","))
    ):
        return Verdict("no match", "UCX_TLS allows only TCP, and it lists no network interface")
    return Verdict("ok")


def _gid_index(value: str, context: Context) -> Verdict:
    ports = [port for port in select_ports(context.machine).chosen if port.link_layer == "Ethernet"]
    if not ports:
        return Verdict("no effect", "it applies only to RoCE")
    for port in ports:
        gid = next((gid for gid in port.gids if str(gid.slot) == value), None)
        right = roce_v2_gid(port)
        if right and value != "-1" and (gid is None or not gid.is_v2 or gid.address[:4] == "fe80"):
            kind = "fatal" if gid is None else "wrong match"
            return Verdict(kind, f"it is no routable RoCE v2 address of {port}; {right.slot} is")
    if (context.nccl_version() or (0, 0)) >= (2, 26):
        return Verdict("redundant", "this NCCL finds the index by itself, on each node")
    return Verdict("ok", "NCCL 2.21 and later find it by themselves")


def _device_rdma(value: str, context: Context) -> Verdict:
    product = context.machine.product
    if value.lower() in ("0", "false", "no", "off"):
        return Verdict("harmful", "it turns GPUDirect RDMA off")
    if not is_true(value):
        return Verdict("fatal", "libfabric aborts on a value that is not a boolean")
    if re.fullmatch(HAS_DEVICE_RDMA, product):
        return Verdict(
            "redundant", "the default since libfabric 1.18 and plugin 1.7; harmless here"
        )
    if re.fullmatch(_LACKS_DEVICE_RDMA, product):
        return Verdict("fatal", f"{product} has no RDMA read, so libfabric aborts")
    return Verdict(
        "fragile", f"libfabric aborts if {product or 'the EFA'} lacks RDMA read; unset it"
    )


def _huge_pages(value: str, _: Context) -> Verdict:
    if is_true(value):
        return Verdict("fatal", "libfabric aborts in fork-safe mode, which the plugin turns on")
    return Verdict("ok", "cures fork() failures in data loaders")


def _provider(value: str, context: Context) -> Verdict:
    machine = context.machine
    needs = {"efa": machine.efa, "cxi": machine.slingshot, "verbs": machine.ports}
    names = re.split("[,;]", value.lower())
    if value.startswith("^") or not value:
        return Verdict("not checked")
    if not any(name in _PROVIDERS.split() for name in names):
        return Verdict("no match", "libfabric has no such provider; for TCP, set NCCL_NET=Socket")
    if not any(needs.get(name, True) for name in names):
        return Verdict("no match", "no such hardware here, so libfabric is left with no provider")
    if (machine.efa or machine.slingshot) and not any(needs.get(name) for name in names):
        return Verdict("harmful", "it keeps libfabric off this machine's fabric")
    return Verdict("ok")


def _log_level(value: str, _: Context) -> Verdict:
    if value.lower() in ("warn", "trace", "info", "debug"):
        return Verdict("ok", "logging only")
    return Verdict("invalid", "libfabric takes warn, trace, info or debug; this acts as warn")


def _turns_rdma_off(value: str, context: Context) -> Verdict:
    machine = context.machine
    stops_verbs = value.lower() in ("1", "socket") and any(port.is_active for port in machine.ports)
    stops_libfabric = value.lower() == "socket" and (machine.efa or machine.slingshot)
    if stops_verbs or stops_libfabric:
        return Verdict("harmful", "it turns this machine's RDMA off")
    return Verdict("ok")


def _gpudirect_reads(value: str, _: Context) -> Verdict:
    if value == "0":
        return Verdict("fragile", "it sends through host memory, which helps only some PCIe nodes")
    return Verdict("redundant", "the default with NVLink; can be slower on PCIe")


def _ib_timeout(value: str, _: Context) -> Verdict:
    if re.fullmatch("1?[0-9]", value) and value != "0":
        return Verdict("obsolete", "it now lowers the default, which is 20 since NCCL 2.23")
    return Verdict("ok")


def _parameter_files(value: str, _: Context) -> Verdict:
    if not any(map(os.path.exists, re.split("[,:]", value))):
        return Verdict("no effect", "an Open MPI setting; the file does not exist here")
    return Verdict("not checked", "an Open MPI setting")


def _efa_devices(value: str, _: Context) -> Verdict:
    return Verdict("ok") if value else Verdict("fatal", "it is empty")


def _cache_monitor(value: str, context: Context) -> Verdict:
    if value == "memhooks" and context.machine.slingshot:
        return Verdict("harmful", "it can deadlock on Slingshot")
    return Verdict("ok")


_RENAMED_BY_TORCH = (
    "NCCL_ASYNC_ERROR_HANDLING",
    "NCCL_BLOCKING_WAIT",
    "NCCL_DESYNC_DEBUG",
    "NCCL_ENABLE_TIMING",
    "NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK",
)
_ABORTS = Verdict("fatal", "libfabric aborts if it is set")
_DEBUGGING = Verdict("fragile", "meant for debugging; it overrides NCCL's tuning")
# Each variable's verdict, or the function that finds it from the value and the machine.
_RULES: dict[str, Verdict | Callable[[str, Context], Verdict]] = {
    "NCCL_IB_HCA": _adapters,
    "NCCL_SOCKET_IFNAME": _nccl_interfaces,
    "GLOO_SOCKET_IFNAME": _gloo_interfaces,
    "UCX_NET_DEVICES": _ucx_devices,
    "NCCL_IB_GID_INDEX": _gid_index,
    "NCCL_IB_TIMEOUT": _ib_timeout,
    "NCCL_IB_DISABLE": _turns_rdma_off,
    "NCCL_NET": _turns_rdma_off,
    "NCCL_DEBUG": Verdict("ok", "logging only"),
    "NCCL_NET_GDR_READ": _gpudirect_reads,
    "HSA_NO_SCRATCH_RECLAIM": Verdict("ok", "at 1 it ties up GPU memory; older RCCL needs that"),
    "NCCL_IB_GDR_LEVEL": Verdict("renamed", "it is NCCL_NET_GDR_LEVEL since NCCL 2.4"),
    "NCCL_MIN_NRINGS": Verdict("renamed", "it is NCCL_MIN_NCHANNELS since NCCL 2.5"),
    "NCCL_MAX_NRINGS": Verdict("renamed", "it is NCCL_MAX_NCHANNELS since NCCL 2.5"),
    "NCCL_IB_CUDA_SUPPORT": Verdict("obsolete", "removed in NCCL 2.4"),
    "NCCL_LL_THRESHOLD": Verdict("obsolete", "removed in NCCL 2.5"),
    "NCCL_TREE_THRESHOLD": Verdict("obsolete", "removed in NCCL 2.5"),
    "NCCL_ALGO": _DEBUGGING,
    "NCCL_PROTO": _DEBUGGING,
    "NCCL_P2P_DISABLE": _DEBUGGING,
    "NCCL_BUFFSIZE": _DEBUGGING,
    **{
        name: Verdict("renamed", f"it is TORCH_{name} since PyTorch 2.2")
        for name in _RENAMED_BY_TORCH
    },
    "FI_PROVIDER": _provider,
    "FI_LOG_LEVEL": _log_level,
    "FI_EFA_USE_DEVICE_RDMA": _device_rdma,
    "FI_EFA_USE_HUGE_PAGE": _huge_pages,
    "FI_EFA_FORK_SAFE": Verdict("redundant", "the plugin sets it; harmless"),
    "FI_EFA_ENABLE_SHM_TRANSFER": Verdict("redundant", "the plugin turns shared memory off anyway"),
    "FI_EFA_SET_CUDA_SYNC_MEMOPS": Verdict("obsolete", "only for EFA installers before 1.29.1"),
    "FI_EFA_MTU_SIZE": _ABORTS,
    "FI_EFA_TX_IOV_LIMIT": _ABORTS,
    "FI_EFA_RX_IOV_LIMIT": _ABORTS,
    "FI_EFA_IFACE": _efa_devices,
    "FI_MR_CACHE_MONITOR": _cache_monitor,
    "OMPI_MCA_mca_base_param_files": _parameter_files,
}
