"""Creates the default process group, on the network interface that reaches the other nodes."""

import os
import socket
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import distributed

from packtrain.config.normalize import RunSpec, Topology
from packtrain.errors import RunError, UserError, get_first_line
from packtrain.utils.environment import set_default_variables, set_variables

_TIMEOUT = timedelta(minutes=30)
_ADDRESS_KEY = "packtrain/master_address"


def join_process_group(spec: RunSpec) -> None:
    """Return when all ranks have joined, or at once if the run needs no group."""
    topology = spec.topology
    if spec.strategy == "single":
        # A cluster's value would make accelerate wait for ranks that were never launched.
        if "WORLD_SIZE" in os.environ:
            set_variables(WORLD_SIZE="1")
        return
    if topology.world_size == 1:
        # DeepSpeed and FSDP need a group even for one process. Without RANK, the other variables describe a cluster.
        local_variables = {
            "RANK": "0",
            "LOCAL_RANK": "0",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(find_free_port()),
        }
        if os.environ.get("RANK") == "0":
            set_default_variables(**local_variables)
        else:
            set_variables(**local_variables)
        set_variables(WORLD_SIZE="1")
    if distributed.is_initialized():
        return
    if missing_variables := [name for name in ("MASTER_ADDR", "MASTER_PORT") if not os.environ.get(name)]:
        raise UserError(f"RANK and WORLD_SIZE are set, but {missing_variables[0]} is not. Set it, or unset RANK.")
    if topology.device_type == "cuda":
        torch.cuda.set_device(spec.device)
    try:
        store, rank, world_size = next(distributed.rendezvous("env://", timeout=_TIMEOUT))
        if topology.local_world_size < topology.world_size:
            select_interface(store, topology)
        distributed.init_process_group(
            "cuda:nccl,cpu:gloo" if topology.device_type == "cuda" else "gloo",
            store=distributed.PrefixStore("packtrain", store),
            rank=rank,
            world_size=world_size,
            timeout=_TIMEOUT,
        )
    except (RuntimeError, OSError, ValueError) as error:
        endpoint = f"{os.environ['MASTER_ADDR']}:{os.environ['MASTER_PORT']}"
        raise RunError(
            f"rank {topology.rank} cannot join the other ranks at {endpoint}: {get_first_line(error)}"
        ) from None


def select_interface(store: distributed.Store, topology: Topology) -> None:
    """Point Gloo and NCCL at the network interface that reaches MASTER_ADDR.

    By default Gloo binds to the hostname's address, which is often loopback, and NCCL to the first interface.
    """
    # On node 0, MASTER_ADDR can resolve to loopback too, so all ranks use the address that the last node resolves.
    if topology.rank == topology.world_size - 1:
        addresses = socket.getaddrinfo(os.environ["MASTER_ADDR"], None, type=socket.SOCK_DGRAM)
        store.set(_ADDRESS_KEY, str(min(addresses, key=lambda address_info: address_info[0] != socket.AF_INET)[4][0]))
    source_address = _find_source_address(store.get(_ADDRESS_KEY).decode(), int(os.environ["MASTER_PORT"]))
    set_variables(**choose_interface_variables(source_address, psutil.net_if_addrs(), os.environ))


def _find_source_address(destination: str, port: int) -> str:
    """Return the local IP address from which the routing table reaches the IP address `destination`."""
    with socket.socket(socket.AF_INET6 if ":" in destination else socket.AF_INET, socket.SOCK_DGRAM) as udp_socket:
        # Connecting a UDP socket sends no packet.
        udp_socket.connect((destination, port))
        return str(udp_socket.getsockname()[0])


def choose_interface_variables(
    source_address: str, interfaces: Mapping[str, Sequence[Any]], environment: Mapping[str, str]
) -> dict[str, str]:
    """Return the variables, unset in `environment`, that make Gloo and NCCL use the interface of `source_address`."""
    for name, addresses in interfaces.items():
        if source_address in (address_info.address.partition("%")[0] for address_info in addresses):
            # Without the equals sign, NCCL treats the name as a prefix.
            variables = {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": f"={name}"}
            return {key: value for key, value in variables.items() if not environment.get(key)}
    return {}


def find_free_port() -> int:
    with socket.socket() as tcp_socket:
        tcp_socket.bind(("127.0.0.1", 0))
        return int(tcp_socket.getsockname()[1])
