"""The team that torchrun has started, over torch.distributed. Only bytes and JSON travel, never pickles."""

import contextlib
import json
import os
import secrets
import time
from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.distributed import PrefixStore, Store  # type: ignore[attr-defined]
from torch.distributed.rendezvous import rendezvous

from nextwatch.config import Config
from nextwatch.console import only_warnings
from nextwatch.core.errors import ConfigError, NextwatchError
from nextwatch.core.state import State
from nextwatch.core.team import ALONE, Team
from nextwatch.models.layers.devices import device_of

_ALIGNMENT = 8


@contextlib.contextmanager
def team_of(config: Config) -> Iterator[Team]:
    """A team of one, unless torchrun has started more. Then only the leader prints results and progress."""
    if int(os.environ.get("WORLD_SIZE", "1")) == 1:
        yield ALONE
        return
    if os.environ.get("LOCAL_WORLD_SIZE") == os.environ["WORLD_SIZE"]:  # Users' events need not leave the machine.
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    if ":" in config.device and os.environ.get("LOCAL_WORLD_SIZE") != "1":
        raise ConfigError('device: the ranks of a node cannot share a GPU; "cuda" gives each its own')
    timeout, device = timedelta(seconds=config.ranks.timeout), device_of(config.device)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    with _explaining_errors():
        store, rank, size = next(rendezvous("env://", timeout=timeout))
        backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
        store = _new_namespace(store, rank, size, config.ranks.timeout)
        dist.init_process_group(backend, None, timeout, size, rank, store)
    with only_warnings(rank) if rank else contextlib.nullcontext():
        yield _ProcessGroup(rank, size)
    dist.destroy_process_group()


def _new_namespace(store: Store, rank: int, size: int, timeout: float) -> Store:
    """A prefix of the rendezvous store that no earlier start has used. The leader picks it, and tells the others.

    torchrun keeps its store over restarts, so gloo would dial the addresses of ranks that have died. The count of
    restarts cannot serve as the prefix, as each node keeps its own.
    """
    name, deadline = secrets.token_hex(8), time.monotonic() + timeout
    if rank:
        store.set(f"hello/{rank}", name)
        name = store.get(f"reply/{name}").decode()
        store.add(name, 1)
    while not rank and store.add(name, 0) < size - 1:
        if time.monotonic() > deadline:
            raise RuntimeError("not all have started")
        for other in range(1, size):
            store.set(f"reply/{store.get(f'hello/{other}').decode()}", name)
        time.sleep(0.05)
    return PrefixStore(f"{name}/", store)


@contextlib.contextmanager
def _explaining_errors() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).splitlines()[0]
        raise NextwatchError(f"lost touch with another rank; the last checkpoint stands ({cause})") from None


class _ProcessGroup(Team):
    """The collectives of `Team`, over torch.distributed's default process group."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank, self.size = rank, size

    def all_gather[T](self, value: T) -> list[T]:
        text = np.frombuffer(json.dumps(value).encode(), np.uint8)
        return [json.loads(one["text"].tobytes()) for one in self.all_gather_arrays({"text": text})]

    def all_gather_arrays(self, arrays: State) -> list[State]:
        sizes = self._all_gather(np.array([array.nbytes for array in arrays.values()]))
        spans = -(-sizes // _ALIGNMENT) * _ALIGNMENT
        starts, own = spans.cumsum(axis=1) - spans, np.zeros(spans.sum(axis=1).max(), np.uint8)

        def unpacked(block: Any, rank: int) -> State:
            return {
                name: block[start : start + size].view(array.dtype).reshape(-1, *array.shape[1:])
                for (name, array), start, size in zip(arrays.items(), starts[rank], sizes[rank], strict=True)
            }

        for name, place in unpacked(own, self.rank).items():
            place[:] = arrays[name]
        return [unpacked(block, rank) for rank, block in enumerate(self._all_gather(own))]

    def _all_gather(self, own: Any) -> Any:
        gathered = np.empty((self.size, len(own)), own.dtype)
        with _explaining_errors():
            dist.all_gather(list(torch.from_numpy(gathered)), torch.from_numpy(own))
        return gathered

    def all_to_all(self, messages: Sequence[bytes]) -> list[bytes]:
        outgoing = [len(message) for message in messages]
        incoming = self._all_gather(np.array(outgoing))[:, self.rank]
        received, sent = np.empty(incoming.sum(), np.uint8), np.frombuffer(bytearray().join(messages), np.uint8)
        with _explaining_errors():
            dist.all_to_all_single(torch.from_numpy(received), torch.from_numpy(sent), incoming.tolist(), outgoing)
        return [part.tobytes() for part in np.split(received, incoming.cumsum()[:-1])]

    def all_reduce(self, tensor: Any) -> None:
        with _explaining_errors():
            dist.all_reduce(tensor)
