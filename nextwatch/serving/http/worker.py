"""A process that computes answers, and the server's end of the socket to it."""

import asyncio
import gc
import itertools
import operator
import os
import pickle
import signal
import socket
import subprocess
import sys
import traceback
from collections.abc import Callable, Sequence
from typing import Any

from nextwatch.core import shared
from nextwatch.core.errors import NextwatchError
from nextwatch.serving.recommender import Recommender
from nextwatch.serving.replica import Replica

Work = Callable[[Recommender, list[Any]], list[Any]]  # It gives a result for each request, and must pickle.

_LENGTH = 8  # bytes before each reply
_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS", "POLARS_MAX_THREADS"), "1")
# A signal may reach the whole group, and a worker must outlive the requests in hand. It ends when its socket closes.
_PROGRAM = f"""
import signal
for number in ({signal.SIGINT:d}, {signal.SIGTERM:d}):
    signal.signal(number, signal.SIG_IGN)
from {__name__} import main
main()
"""


class Worker:
    """`memory` is the descriptor of the shared arrays. `description` is the version that the process has."""

    def __init__(self, memory: int) -> None:
        self._socket, theirs = socket.socketpair()
        with theirs:
            descriptors = theirs.fileno(), memory
            environment = os.environ | _ONE_THREAD | {"PYTHONPATH": os.pathsep.join(sys.path)}
            command = [sys.executable, "-P", "-c", _PROGRAM, *map(str, descriptors)]
            self.process = subprocess.Popen(command, stdin=subprocess.DEVNULL, env=environment, pass_fds=descriptors)
        self.description: Sequence[bytes] = ()
        self.ready = False

    async def connect(self) -> None:
        """Wait until the process has started."""
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._socket)
        await self._reply()

    async def call(self, description: Sequence[bytes], work: Work | None, requests: list[Any]) -> list[Any]:
        """For each request, its result or its exception."""
        same = sum(itertools.takewhile(bool, map(operator.eq, self.description, description, strict=False)))
        self._writer.write(pickle.dumps((description[same:], work, requests)))
        self.description = description
        return await self._reply()

    async def _reply(self) -> list[Any]:
        size = int.from_bytes(await self._reader.readexactly(_LENGTH))
        return list(pickle.loads(await self._reader.readexactly(size)))

    def close(self) -> None:
        self.process.kill()
        self.process.wait()
        getattr(self, "_writer", self._socket).close()


def main() -> None:
    channel, memory = socket.socket(fileno=int(sys.argv[1])), int(sys.argv[2])
    shared.attach(memory)
    gc.freeze()  # Else the collector would go through all of torch, again and again.
    replica, incoming, results = Replica(), channel.makefile("rb"), list[Any]()
    while True:
        try:
            channel.sendall(len(reply := pickle.dumps(results)).to_bytes(_LENGTH) + reply)
            description, work, requests = pickle.load(incoming)
        except EOFError, ConnectionError, pickle.UnpicklingError:  # The server has gone.
            return
        if description:
            replica.update(description)
        results = answer(work, replica.recommender, requests) if work else []


def answer(work: Work, recommender: Recommender, requests: list[Any]) -> list[Any]:
    """A batch that fails is halved, so that only the request at fault gets the error."""
    try:
        return work(recommender, requests)
    except Exception as error:
        if len(requests) == 1:  # Another's exception may not pickle.
            return [error if isinstance(error, NextwatchError | UnicodeError) else RuntimeError(traceback.format_exc())]
    half = len(requests) // 2
    return answer(work, recommender, requests[:half]) + answer(work, recommender, requests[half:])
