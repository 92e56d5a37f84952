"""The channel through which a trainer sends its weights to a server. vLLM uses NCCL, and this a socket on loopback."""

from __future__ import annotations

import os
import socket
import tempfile
import time
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

from samestep.virtual.core import violations
from samestep.worker.observe.meter import meter
from samestep.worker.observe.parts import whole_part
from samestep.worker.replay.weights import packed, unpacked

#: Where the two ends of a channel find each other. Runs that share a machine must not share it.
meeting_place = Path(tempfile.gettempdir())


def get_ip() -> str:
    return "127.0.0.1"


def get_open_port() -> int:
    with socket.create_server((get_ip(), 0)) as listener:
        return int(listener.getsockname()[1])


def get_world_group() -> Any:
    return SimpleNamespace(rank=0)


class StatelessProcessGroup:
    """A trainer and the one worker of a server, however many ranks the server says that it has."""

    def __init__(self, connection: Connection, rank: int, world_size: int) -> None:
        self.connection, self.rank, self.world_size = connection, rank, world_size

    @classmethod
    def create(cls, host: str, port: int, rank: int, world_size: int, **options: Any) -> StatelessProcessGroup:
        address = meeting_place / f"samestep-vllm-{os.getuid()}-{port}"
        if rank == 0:
            with socket.create_server((get_ip(), 0)) as listener:
                (draft := address.with_suffix(".draft")).write_text(str(listener.getsockname()[1]))
                draft.replace(address)
                peer = listener.accept()[0]
            address.unlink()
        else:
            while not address.exists():
                time.sleep(0.01)
            peer = socket.create_connection((get_ip(), int(address.read_text())))
        peer.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return cls(Connection(peer.detach()), rank, world_size)

    def exchange(self, value: Any) -> Any:
        self.connection.send(value)
        return self.connection.recv()

    def barrier(self, timeout: float = 30.0) -> None:
        self.exchange(None)


class PyNcclCommunicator:
    def __init__(self, group: StatelessProcessGroup, device: Any, *, is_own_gpu: bool = True) -> None:
        self.group, self.rank = group, group.rank
        self.device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        has_gpu = is_own_gpu and self.device.type == "cuda"
        identity = str(torch.cuda.get_device_properties(self.device).uuid) if has_gpu else None
        if group.exchange(identity) == identity is not None:
            summary = "the trainer and the vLLM server are on the same GPU, which NCCL refuses"
            violations.report(RuntimeError(f"NCCL error: invalid usage: {summary}"), "broadcast", summary)

    def broadcast(self, tensor: Any, src: int, stream: Any = None) -> None:
        if tensor.device != self.device and self.device.index is not None:
            summary = f"vLLM's communicator works on {self.device}, but the tensor is on {tensor.device}"
            violations.report(AssertionError(summary), "broadcast", summary, [tensor])
        if src == self.rank:
            self.send(tensor)
        else:
            tensor.copy_(self.receive().view(tensor.shape))

    def send(self, tensor: Any) -> None:
        with meter.paused():
            self.group.connection.send(packed(whole_part("", tensor).on_cpu()))

    def receive(self) -> Any:
        return unpacked(self.group.connection.recv()).tensor


@dataclass
class NCCLTrainerSendWeightsArgs:
    group: PyNcclCommunicator
    src: int = 0
    packed: bool = False


class NCCLWeightTransferEngine:
    @staticmethod
    def trainer_init(init_info: Any) -> PyNcclCommunicator:
        given = init_info if isinstance(init_info, dict) else vars(init_info)
        group = StatelessProcessGroup.create(given["master_address"], given["master_port"], 0, given["world_size"])
        return PyNcclCommunicator(group, torch.cuda.current_device())

    @staticmethod
    def trainer_send_weights(iterator: Iterable[tuple[str, Any]], trainer_args: NCCLTrainerSendWeightsArgs) -> None:
        for _, tensor in iterator:
            trainer_args.group.broadcast(tensor, trainer_args.src)
