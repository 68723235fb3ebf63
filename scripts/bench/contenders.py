"""How pserver and each peer are started, and how their figures are read."""

import json
import os
import socket
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from processes import Command, output_of

Figures = dict[str, float]
# The first role reports.
ROLES = {
    "torch_rpc": ["trainer", "server"],
    "mxnet_kvstore": ["worker", "server", "scheduler"],
}
LOOPBACK = {"TP_SOCKET_IFNAME": "lo", "GLOO_SOCKET_IFNAME": "lo"}


@dataclass(frozen=True)
class Programs:
    pserver: str
    python: str
    mxnet_python: str


# Compared by identity: rows that name the same object share its measurement.
@dataclass(eq=False)
class Peer:
    column: str
    script: str
    settings: dict[str, Any] = field(default_factory=dict)
    environment: dict[str, str] = field(default_factory=dict)
    # "apart": half of the cores for each side. "together": one core for both.
    pinning: str | None = None


def cores_for(role: str, pinning: str | None) -> list[int] | None:
    cores = sorted(os.sched_getaffinity(0))
    half = len(cores) // 2
    if pinning == "apart":
        return cores[half:] if role == "server" else cores[:half]
    return cores[:1] if pinning == "together" else None


def free_ports(roles: list[str]) -> dict[str, int]:
    with ExitStack() as stack:
        sockets = {role: stack.enter_context(socket.socket()) for role in roles}
        for each in sockets.values():
            each.bind(("127.0.0.1", 0))
        return {role: each.getsockname()[1] for role, each in sockets.items()}


def measure_peer(peer: Peer, programs: Programs, folder: Path) -> Figures:
    roles = ROLES.get(peer.script, ["peer"])
    python, settings = programs.python, peer.settings
    if peer.script == "mxnet_kvstore":
        python, settings = (
            programs.mxnet_python,
            {**settings, "ports": free_ports(roles)},
        )
    script = str(Path(__file__).resolve().with_name(f"{peer.script}.py"))
    commands = [
        Command(
            role,
            [python, "-B", script, json.dumps({**settings, "role": role})],
            {**LOOPBACK, **peer.environment},
            cores_for(role, peer.pinning),
        )
        for role in roles
    ]
    figures: Figures = json.loads(output_of(commands, folder).splitlines()[-1])
    return figures


def measure_pserver(workload: str, programs: Programs, folder: Path) -> dict[str, Any]:
    """The results of one round, by their names."""
    # A round of these is a single write, so take a median of three, as the peers do.
    rounds = 3 if workload in ("checkpoint", "save") else 1
    flags = ["--json", "--rounds", str(rounds), "--workloads", workload]
    command = Command("pserver", [programs.pserver, "bench", *flags])
    results = json.loads(output_of([command], folder))["results"]
    return {result["name"]: result for result in results}
