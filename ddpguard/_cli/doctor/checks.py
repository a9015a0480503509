"""Checks this machine's set-up. Nothing here starts CUDA or talks to another process."""

from __future__ import annotations

import ipaddress
import os
import platform
import resource
import socket
from dataclasses import dataclass
from typing import Mapping

import psutil

from ddpguard._diagnose.analysis import device_table
from ddpguard._diagnose.rules.setup_faults import number
from ddpguard._diagnose.wording import size
from ddpguard._linux import sockets
from ddpguard._model.facts import Gpu

PASS, WARN, FAIL = "pass", "warn", "fail"
_ENOUGH_SHM, _ENOUGH_FILES, _ENOUGH_LOCKED = 1 << 30, 4096, 1 << 30
_NEARLY_FULL = 0.9
_LAUNCH_VARIABLES = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
# Rank, world size and local rank, where the launcher is not torchrun.
_OTHER_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
)


@dataclass
class Result:
    name: str
    status: str
    detail: str
    fix: str = ""


def versions(found: Mapping[str, str]) -> Result:
    parts = [f"Python {platform.python_version()}", *map(" ".join, found.items())]
    release = tuple(int(part) for part in found["torch"].split(".")[:2])
    if release < (1, 12):
        return Result("versions", FAIL, ", ".join(parts), "install torch 1.12 or newer")
    return Result("versions", PASS, ", ".join(parts))


def backends(built: tuple[str, ...], has_gpus: bool) -> Result:
    if not built:
        return Result("backends", FAIL, "none", "install a torch that has torch.distributed")
    if has_gpus and "nccl" not in built:
        detail = f"{', '.join(built)}; there are GPUs, but no nccl"
        return Result("backends", WARN, detail, "install a CUDA build of torch")
    return Result("backends", PASS, ", ".join(built))


def gpus(found: tuple[Gpu, ...] | None, environ: Mapping[str, str]) -> list[Result]:
    if found is None:
        return [Result("gpus", PASS, "NVML is absent: GPU count, identity and memory are skipped")]
    variable = environ.get("CUDA_VISIBLE_DEVICES")
    seen = device_table.visible(found, variable)
    detail = f"{len(seen)} of {len(found)} visible"
    detail += "" if variable is None else f" (CUDA_VISIBLE_DEVICES={variable!r})"
    checks = [Result("visibility", PASS, detail)]
    local_ranks = number(environ.get("LOCAL_WORLD_SIZE")) or 1
    if variable not in (None, "", "-1") and len(seen) < len(str(variable).split(",")):
        checks = [Result("visibility", FAIL, detail, "name only GPUs that `nvidia-smi -L` lists")]
    elif 1 < len(seen) < local_ranks or len(found) == len(seen) == 1 < local_ranks:
        fix = f"start at most {len(seen)} ranks on this host"
        checks = [Result("visibility", WARN, f"{detail}, for {local_ranks} ranks", fix)]
    for gpu in found:
        if {gpu.uuid, *gpu.instances} & set(seen):
            is_full = gpu.used > _NEARLY_FULL * gpu.total
            detail = f"{gpu.name}, {gpu.uuid[:12]}, {size(gpu.used)} of {size(gpu.total)} in use"
            fix = "see who holds it with `nvidia-smi`" if is_full else ""
            checks.append(Result(f"gpu {gpu.index}", WARN if is_full else PASS, detail, fix))
    return checks


def launch_variables(environ: Mapping[str, str]) -> dict[str, str]:
    """Return the launcher's variables under torchrun's names, or none without a launcher."""
    found = {name: environ[name] for name in (*_LAUNCH_VARIABLES, "LOCAL_RANK") if name in environ}
    for names in _OTHER_LAUNCHERS:
        if "RANK" not in found and (number(environ.get(names[1])) or 1) > 1:
            for ours, theirs in zip(("RANK", "WORLD_SIZE", "LOCAL_RANK"), names):
                found[ours] = environ.get(theirs, "")
    return found if {"RANK", "WORLD_SIZE"} & set(found) else {}


def launcher(environ: Mapping[str, str]) -> Result:
    found = launch_variables(environ)
    if not found:
        usual = number(environ.get("MASTER_PORT")) or 29500
        if sockets.listeners(usual):
            detail = f"none; port {usual} is taken by {sockets.describe_listener(usual)}"
            return Result(
                "launcher", WARN, detail, "pass --standalone or --master_port to torchrun"
            )
        return Result("launcher", PASS, "none; run under torchrun or srun to check across hosts")
    detail = " ".join(f"{name}={value}" for name, value in found.items())
    missing = [name for name in _LAUNCH_VARIABLES if not found.get(name)]
    if missing:
        return Result("launcher", FAIL, detail, f"set {', '.join(missing)}, or use torchrun")
    rank, world, port = (number(found[name]) for name in ("RANK", "WORLD_SIZE", "MASTER_PORT"))
    if rank is None or world is None or not 0 <= rank < world:
        return Result("launcher", FAIL, detail, "RANK must be a number from 0 to WORLD_SIZE - 1")
    if port is None or not 0 < port < 65536:
        return Result("launcher", FAIL, detail, "MASTER_PORT must be a number from 1 to 65535")
    hosts = number(environ.get("GROUP_WORLD_SIZE") or environ.get("SLURM_STEP_NUM_NODES")) or 1
    if hosts > 1 and sockets.is_loopback(found["MASTER_ADDR"]):
        return Result("launcher", WARN, detail, "on several hosts, MASTER_ADDR must name rank 0's")
    return Result("launcher", PASS, detail)


def shared_memory(total: int | None, free: int | None) -> Result:
    fix = "docker: --shm-size=8g or --ipc=host; Kubernetes: an emptyDir with medium Memory"
    if total is None or free is None:
        return Result("shared memory", WARN, "/dev/shm is missing", fix)
    detail = f"{size(free)} of {size(total)} free in /dev/shm"
    status, fix = (PASS, "") if free >= _ENOUGH_SHM else (WARN, fix)
    return Result("shared memory", status, detail, fix)


def limits() -> list[Result]:
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    checks = [Result("open files", PASS, f"at most {files}")]
    if 0 <= files < _ENOUGH_FILES:
        checks[0].status, checks[0].fix = WARN, "DataLoader workers need many: `ulimit -n 65536`"
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    checks.append(Result("locked memory", PASS, "unlimited" if locked < 0 else size(locked)))
    if os.path.isdir("/sys/class/infiniband") and 0 <= locked < _ENOUGH_LOCKED:
        checks[1].status, checks[1].fix = WARN, "InfiniBand needs `ulimit -l unlimited`"
    return checks


def live_interfaces() -> dict[str, str]:
    stats = psutil.net_if_stats()
    return {
        name: address.address
        for name, addresses in psutil.net_if_addrs().items()
        for address in sorted(addresses, key=lambda address: address.family, reverse=True)
        if address.family in (socket.AF_INET, socket.AF_INET6)
        and name in stats
        and stats[name].isup
    }


def interfaces(live: Mapping[str, str], environ: Mapping[str, str]) -> Result:
    detail = ", ".join(map(" ".join, live.items())) or "none is up"
    for name in filter(None, environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        if name not in live:
            fix = f"GLOO_SOCKET_IFNAME names {name}: use one of these"
            return Result("interfaces", FAIL, detail, fix)
    wanted = environ.get("NCCL_SOCKET_IFNAME", "")
    if wanted and not wanted.startswith("^"):
        names = wanted.lstrip("=").split(",")
        is_exact = wanted.startswith("=")
        if not any(n == w or (not is_exact and n.startswith(w)) for n in live for w in names):
            fix = f"NCCL_SOCKET_IFNAME={wanted} matches none of these"
            return Result("interfaces", FAIL, detail, fix)
    is_cut_off = all(ipaddress.ip_address(a.split("%")[0]).is_loopback for a in live.values())
    return Result("interfaces", PASS, detail + ("; enough for one host only" if is_cut_off else ""))
