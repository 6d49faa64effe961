"""How torch is run: on which device, with how many threads, at what precision, and from which random seed."""

import contextlib
import os
import threading
from collections.abc import Iterator

import torch

from nextwatch.core.errors import ConfigError
from nextwatch.core.jit import Array

CPU = torch.device("cpu")
ROWS_PER_THREAD = 1024
_HAS_BFLOAT16 = bool(torch.cpu.get_capabilities().get("avx512_bf16"))
_GENERATOR_LOCK = threading.Lock()


def device_of(name: str) -> torch.device:
    """Under torchrun, "cuda" is each rank's own GPU."""
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)
    if device.type == "cuda" and device.index >= torch.cuda.device_count():
        raise ConfigError(f"device: there is no {device}; torch finds {torch.cuda.device_count()} GPUs")
    return device


def to_host(tensor: torch.Tensor) -> Array:
    """The tensor as a numpy array. If it is on the CPU, the two share their memory."""
    return tensor.detach().cpu().numpy()


def mixed_precision(wanted: bool) -> torch.autocast:
    """Matrix products in bfloat16, where the processor has it: three to four times as fast. Weights stay float32.

    Each new shape is compiled, which takes milliseconds, so it is for full batches only. A GPU stays in float32.
    """
    return torch.autocast("cpu", torch.bfloat16, enabled=wanted and _HAS_BFLOAT16, cache_enabled=False)


def threads_for(rows: int) -> contextlib.AbstractContextManager[None]:
    """Small products gain nothing from a second thread, and take many times longer if its core is busy."""
    return threads_at(min(max(rows // ROWS_PER_THREAD, 1), torch.get_num_threads()))


@contextlib.contextmanager
def threads_at(wanted: int) -> Iterator[None]:
    usual = torch.get_num_threads()
    if wanted != usual:  # Each change empties torch's caches.
        torch.set_num_threads(wanted)
    try:
        yield
    finally:
        if wanted != usual:
            torch.set_num_threads(usual)


@contextlib.contextmanager
def seeded(seed: int, device: torch.device) -> Iterator[None]:
    """Seed torch's global generator for a while, and then put it back as it was.

    Dropout and initialisers draw from that generator. All threads share it, so they take turns here.
    """
    on_gpu = device.type == "cuda"
    with _GENERATOR_LOCK, torch.random.fork_rng([device] if on_gpu else []):
        (torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator).manual_seed(seed)
        yield
