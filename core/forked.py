"""Background work on a copy-on-write snapshot of the process's memory, as Redis does for its saves."""

import gc
import os
import select
import signal
import threading
import warnings
from collections.abc import Callable

# filelock, which other libraries import, refuses a fork while another thread is forking.
_FORKING = threading.Lock()


class Forked:
    """Runs `work` in a forked child, which sees memory as it was at the fork and costs only the pages that then change.

    `work` must need no other thread, and no file or socket that is open already.
    """

    def __init__(self, work: Callable[[], None]) -> None:
        self._errors, into_errors = os.pipe()
        with _FORKING, warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # about other threads
            self._child = os.fork()
        if not self._child:
            _work_and_exit(work, into_errors)
        os.close(into_errors)

    @property
    def done(self) -> bool:
        poll = select.poll()
        poll.register(self._errors)
        return bool(poll.poll(0))

    def cancel(self) -> None:
        os.kill(self._child, signal.SIGKILL)
        os.close(self._errors)
        os.waitpid(self._child, 0)

    def finish(self) -> None:
        """Wait for the work. Raises OSError if it failed."""
        with os.fdopen(self._errors) as errors:
            message = errors.read()
        if status := os.waitstatus_to_exitcode(os.waitpid(self._child, 0)[1]):
            raise OSError(message or f"the writing process ended with status {status}; memory may have run out")


def _work_and_exit(work: Callable[[], None], errors: int) -> None:
    try:
        gc.disable()  # A collected object might close a file descriptor that has been reused.
        for number in (signal.SIGINT, signal.SIGTERM):  # They reach the whole group, and the parent decides.
            signal.signal(number, signal.SIG_IGN)
        # If the parent is killed, its locks and sockets must not live on here.
        os.closerange(0, errors)
        os.closerange(errors + 1, os.sysconf("SC_OPEN_MAX"))
        work()
        os._exit(0)
    except BaseException as error:
        os.write(errors, (str(error) or type(error).__name__).encode())
    finally:
        os._exit(1)
