import json
import re
import socket
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness.helpers import SMALL, configured
from nextwatch import Trainer
from nextwatch.config import MetricsSettings
from nextwatch.storage.status import with_ages
from nextwatch.training.metrics import serving_metrics

get = build_opener(ProxyHandler({})).open


@pytest.fixture
def status():
    with Trainer(configured(*SMALL), "model") as trainer:
        return with_ages(trainer.status(), trainer.directory) | {"lag": 0, "events_per_second": 0, "quality": {}}


def test_an_ipv6_host_is_served_and_named_in_brackets(status):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6")
    with serving_metrics(MetricsSettings(host="::1", port=0), lambda: status) as address:
        assert re.fullmatch(r"http://\[::1\]:\d+", address)
        assert json.load(get(f"{address}/healthz"))["healthy"] is True


def test_counters_begin_at_zero_and_never_fall(status):
    def accepted(total):
        status["accepted"] = total
        families = text_string_to_metric_families(get(f"{address}/metrics").read().decode())
        return next(one.value for family in families for one in family.samples if one.labels == {"fate": "accepted"})

    status["accepted"] = 1000  # as after a restart
    with serving_metrics(MetricsSettings(port=0), lambda: status) as address:
        assert [accepted(total) for total in (1000, 1030, 900, 905)] == [0, 30, 30, 35]


@pytest.mark.parametrize(("alert", "codes"), [("drift", [200, 200]), ("kafka", [503, 200]), ("stalled", [503, 503])])
def test_only_what_a_restart_may_mend_fails_livez(status, alert, codes):
    def code(url):
        try:
            return get(url).status
        except HTTPError as error:
            return error.code

    with serving_metrics(MetricsSettings(port=0), lambda: status | {"alerts": {alert: "why"}}) as address:
        assert [code(f"{address}/{probe}") for probe in ("healthz", "livez")] == codes
