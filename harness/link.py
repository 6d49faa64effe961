"""The network between a client and the S3 server, as a proxy on loopback that counts requests and can fail."""

import contextlib
import http.client
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


class Link:
    """Clients use it when `AWS_ENDPOINT_URL` is its `endpoint`. `requests` lists the method and path of each.

    A test may set the functions `cut`, `delay` and `answer` at any time. Each gets a request's method and path.
    """

    def __init__(self, server):
        self.requests, self._port = [], server.port
        self.mend()
        link = self

        class Handler(BaseHTTPRequestHandler):
            protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

            def relay(self):
                with contextlib.suppress(ConnectionError):
                    if link._relay(self):
                        return
                self.close_connection = True

            do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

            def log_message(self, *_):
                pass

        class Server(ThreadingHTTPServer):
            request_queue_size = 128

            def handle_error(self, *_):
                """A client that is killed resets its connections."""

        self._server = Server(("127.0.0.1", 0), Handler)
        self.endpoint = f"http://127.0.0.1:{self._server.server_port}"

    def mend(self):
        self.cut = lambda method, path: False  # whether the request is lost
        self.delay = lambda method, path: 0  # seconds; a request that waits goes on when the link is mended
        self.answer = lambda method, path, status: status  # the status to pass back, or None to lose the answer

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.02,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.mend()
        self.cut = lambda method, path: True
        self._server.shutdown()
        self._server.server_close()

    def _relay(self, client):
        request, began = (client.command, client.path), time.monotonic()
        body = client.rfile.read(length := int(client.headers.get("Content-Length", 0)))
        self.requests.append(request)
        while time.monotonic() < began + self.delay(*request):
            time.sleep(0.005)
        if self.cut(*request) or len(body) < length:
            return False
        with contextlib.closing(http.client.HTTPConnection("127.0.0.1", self._port)) as server:
            server.request(*request, body, dict(client.headers))
            response = server.getresponse()
            content = response.read()
        if not (status := self.answer(*request, response.status)):
            return False
        headers = {name.lower(): value for name, value in response.getheaders() if name != "Transfer-Encoding"}
        client.send_response_only(status)
        for name, value in ({"content-length": len(content), "etag": '"none"'} | headers).items():
            client.send_header(name, value)
        client.end_headers()
        client.wfile.write(content)
        return True
