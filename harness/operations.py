"""What the tests of a deployment share: a check for their programs, and a client that keeps asking."""

import contextlib
import json
import shutil
import threading
from urllib.request import Request, urlopen

import pytest


def needs(*programs):
    return pytest.mark.skipif(not all(map(shutil.which, programs)), reason=f"this needs {', '.join(programs)}")


def get(port, path, token=""):
    """The body of a 200, or None."""
    request = Request(f"http://127.0.0.1:{port}{path}", headers={"Authorization": f"Bearer {token}"})
    with contextlib.suppress(OSError), urlopen(request, timeout=30) as answer:
        return answer.read()


class Client(contextlib.AbstractContextManager):
    """Asks a server for a page ten times a second, and fails the test unless each answer is a full one."""

    def __init__(self, port, token=""):
        self._port, self._token, self._sizes = port, token, []
        self._asking, self._stop, self._thread = threading.Lock(), threading.Event(), threading.Thread(target=self._ask)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, kind, *_):
        self._stop.set()
        self._thread.join()
        assert kind or set(self._sizes) == {5}, self._sizes

    def move_to(self, port):
        """As a load balancer would, it lets the request under way end first."""
        with self._asking:
            self._port = port

    def _ask(self):
        while not self._stop.wait(0.1):
            with self._asking:
                body = get(self._port, "/recommend?user_id=u1&k=5", self._token)
            self._sizes.append(body and len(json.loads(body)["items"]))
