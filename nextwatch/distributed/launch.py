"""torchrun, with an orderly stop.

On a signal, torchrun gives its workers 30 s, kills them, and fails with a traceback even if they all ended well.
A worker can change none of that, so it takes a launcher of our own.
"""

import signal
import socket
import time
from collections.abc import Sequence
from typing import Any

from torch.distributed import DistError, TCPStore, run  # type: ignore[attr-defined]
from torch.distributed.elastic.agent.server.api import WorkerState
from torch.distributed.elastic.agent.server.local_elastic_agent import LocalElasticAgent
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.elastic.rendezvous import RendezvousError
from torch.distributed.launcher import api

from nextwatch.console import on_signals
from nextwatch.core.errors import ConfigError, NextwatchError


class _Stop(BaseException):
    """Breaks off whatever the agent waits for, as KeyboardInterrupt would."""


def _stop() -> None:
    raise _Stop


class _Agent(LocalElasticAgent):
    def _invoke_run(self, role: str = "default") -> Any:
        try:
            on_signals(_stop, lambda: self._signal_ranks(signal.SIGKILL))
            return super()._invoke_run(role)
        except _Stop:
            if self._pcontext is None:
                raise
        self._signal_ranks(signal.SIGTERM)
        while (result := self._monitor_workers(self._worker_group)).state == WorkerState.HEALTHY:
            time.sleep(0.1)
        if not result.is_failed():
            self._exit_barrier()  # type: ignore[no-untyped-call]  # The other nodes' agents wait for this one.
        return result

    def _signal_ranks(self, number: int) -> None:
        for rank in getattr(self._pcontext, "subprocess_handlers", {}).values():
            rank.proc.send_signal(number)


def _store_on_loopback(options: Any) -> TCPStore:
    """torchrun's store would listen on every interface, with no login. It takes over this one, by its port."""
    listener = socket.create_server(("127.0.0.1", options.master_port or 0))
    options.standalone, options.rdzv_backend = False, "static"
    host, port = options.master_addr, options.master_port = listener.getsockname()
    return TCPStore(host, port, is_master=True, multi_tenant=True, master_listen_fd=listener.detach())


def launch(words: Sequence[str]) -> int:
    """`words` are torchrun's options and then a command. Returns the status of the first rank that failed, or 0."""
    parser = run.get_args_parser()
    parser.prog = "nextwatch launch"
    options: Any = parser.parse_args(["--signals-to-handle", "SIGHUP,SIGQUIT", "--module", *words])
    if options.training_script not in ("run", "replay"):
        raise ConfigError(f"launch starts run or replay, not {options.training_script!r}")
    options.training_script_args.insert(0, options.training_script)
    options.training_script = "nextwatch"
    vars(api)["LocalElasticAgent"] = _Agent  # torchrun has no option for the class of its agent.
    alone = options.nnodes in ("1", "1:1") and not options.rdzv_endpoint
    try:
        _store = alone and _store_on_loopback(options)  # It listens for as long as it is held.
        run.run(options)  # type: ignore[no-untyped-call]
    except _Stop:
        pass  # No rank had started.
    except ChildFailedError as error:  # The rank has said why.
        status = error.get_first_failure()[1].exitcode
        return status if status > 0 else 1
    except (RendezvousError, DistError) as error:
        raise NextwatchError(f"lost touch with the other nodes: {error}") from None
    return 0
