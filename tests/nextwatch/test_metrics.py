import json
import re
import socket
from urllib.request import ProxyHandler, build_opener

import pytest

from nextwatch.config import MetricsSettings
from nextwatch.training.metrics import serving_metrics


def test_an_ipv6_host_is_served_and_named_in_brackets():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with serving_metrics(MetricsSettings(host="::1", port=0), lambda: {"alerts": {}}) as address:
        assert re.fullmatch(r"http://\[::1\]:\d+", address)
        assert json.load(build_opener(ProxyHandler({})).open(f"{address}/healthz"))["healthy"] is True
