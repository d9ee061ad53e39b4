"""The rendezvous of Ray Train's workers. Ray's default one opens torch's TCPStore on every interface."""

import os
import socket
import uuid
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import psutil
import ray
import torch
from ray import train
from ray.train.backend import Backend
from ray.train.torch import TorchConfig, get_device
from torch import distributed as dist

from rotdet.training.stopping import install_sigterm_handler

_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # validation can keep one worker waiting for another
_listeners: list[socket.socket] = []


@dataclass
class RendezvousConfig(TorchConfig):
    """Workers meet through a file in directory or, without one, through a port on the first worker's address."""

    directory: str | None = None

    @property
    def backend_cls(self) -> type[Backend]:
        """The class that Ray Train instantiates."""
        return _Backend


class _Backend(Backend):
    share_cuda_visible_devices = True

    def on_start(self, worker_group: Any, backend_config: Any) -> None:
        worker_group.execute(install_sigterm_handler)
        if len(worker_group) > 1:
            directory = backend_config.directory
            endpoint = (
                f"{directory}/{uuid.uuid4().hex}" if directory else worker_group.execute_single(0, _open_listener)
            )
            worker_group.execute(_join_process_group, backend_config.backend, endpoint)


def _open_listener() -> tuple[str, int]:
    address = ray.util.get_node_ip_address()
    _listeners.append(socket.create_server((address, 0), family=socket.AF_INET6 if ":" in address else socket.AF_INET))
    return _listeners[-1].getsockname()[:2]


def _join_process_group(backend: str, endpoint: str | tuple[str, int]) -> None:
    rank, world_size = train.get_context().get_world_rank(), train.get_context().get_world_size()
    if get_device().type == "cuda":
        torch.cuda.set_device(get_device())
    store: dist.Store
    if isinstance(endpoint, str):
        store = dist.FileStore(endpoint, world_size)
    else:
        # Gloo would look up the host's name, which often resolves to loopback.
        address = ray.util.get_node_ip_address()
        for interface, entries in psutil.net_if_addrs().items():
            if any(entry.address == address for entry in entries):
                os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        listener = _listeners.pop().detach() if rank == 0 else None
        store = dist.TCPStore(*endpoint, world_size, rank == 0, timedelta(minutes=5), master_listen_fd=listener)
    dist.init_process_group(backend, store=store, timeout=_COLLECTIVE_TIMEOUT, world_size=world_size, rank=rank)
