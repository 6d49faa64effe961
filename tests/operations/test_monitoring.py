"""The alert rules and the dashboard in docker/monitoring/, on a real Prometheus."""

import json
import re
import time

import polars as pl
import pytest

from harness.broker import free_port
from harness.helpers import SMALL, as_flags, background, nextwatch, send, simulated, wait_for
from harness.operations import Client, get, needs
from harness.prometheus import MONITORING, alert_rules, check_rules, prometheus
from nextwatch.stream.formats.json_lines import to_json
from tests.conftest import broker_or_skip

pytestmark = [pytest.mark.operations, pytest.mark.timeout(1200), needs("prometheus", "promtool")]

TRAINER, SERVER, TOKEN = "nextwatch-trainer", "nextwatch-server", "test-token"
WELL = {
    f'up{{job="{TRAINER}"}}': "1x1500",
    f'up{{job="{SERVER}"}}': "1x1500",
    f'process_start_time_seconds{{job="{TRAINER}"}}': "1x9 2x1490",
    'nextwatch_alert{name="kafka"}': "0x1500",
    'nextwatch_alert{name="drift"}': "0x1500",
    "nextwatch_lag_messages": "5000x1500",
    "nextwatch_events_per_second": "100x1500",
    'nextwatch_events_total{fate="accepted"}': "0+6000x9 0+6000x1490",
    'nextwatch_events_total{fate="rejected"}': "0+60x9 0+60x1490",
    "nextwatch_checkpoint_age_seconds": "60x1500",
    'nextwatch_occupancy{table="users"}': "0.5x1500",
    'nextwatch_occupancy{table="item_embeddings"}': "1x1500",
    "nextwatch_version": "100+120x1500",
    'nextwatch_serving_version{instance="a"}': "98+120x1500",
    'nextwatch_serving_following{instance="a"}': "1x1500",
    'nextwatch_request_seconds_count{route="/recommend", status="200"}': "0+600x1500",
    'nextwatch_request_seconds_count{route="/healthz", status="503"}': "0+12x1500",
}
# The series that differ from WELL, the minute by which the alert fires, and its name.
TROUBLES = [
    ({f'up{{job="{TRAINER}"}}': "0x30"}, 5, "TrainerDown"),
    ({f'up{{job="{TRAINER}"}}': "1 stale"}, 6, "TrainerDown"),
    ({f'process_start_time_seconds{{job="{TRAINER}"}}': "1x6 2x6 3x6 4x6"}, 21, "TrainerRestarting"),
    ({'nextwatch_alert{name="kafka"}': "1x30"}, 2, "TrainerBlocked"),
    ({'nextwatch_alert{name="drift"}': "1x30"}, 5, "TrainerWarning"),
    ({"nextwatch_lag_messages": "7000x30"}, 10, "TrainerBehind"),
    ({'nextwatch_events_total{fate="rejected"}': "0+600x30"}, 11, "BadEvents"),
    ({"nextwatch_checkpoint_age_seconds": "2000+60x30"}, 10, "NoCheckpoint"),
    ({'nextwatch_occupancy{table="users"}': "0.95x30"}, 10, "TableFull"),
    ({"nextwatch_pinned_version": "7x1500"}, 1440, "StillPinned"),
    ({f'up{{job="{SERVER}"}}': "0x30"}, 2, "ServerDown"),
    ({'nextwatch_serving_following{instance="a"}': "0x30"}, 5, "ServerStale"),
    ({'nextwatch_serving_version{instance="a"}': "98x30"}, 6, "ServerStale"),
    ({'nextwatch_request_seconds_count{route="/recommend", status="503"}': "0+60x30"}, 6, "ServerErrors"),
]


def test_each_rule_fires_for_its_own_trouble_and_no_sooner_than_it_should():
    assert {f"Nextwatch{name}" for *_, name in TROUBLES} == {rule["alert"] for rule in alert_rules()}
    idle = {"nextwatch_events_per_second": "0x60", "nextwatch_lag_messages": "0x60"}
    cases = [(WELL, 60, []), (WELL | idle | {"nextwatch_checkpoint_age_seconds": "0+60x60"}, 60, [])]
    for series, minute, name in TROUBLES:
        cases += [(WELL | series, minute - 1, []), (WELL | series, minute, [f"Nextwatch{name}"])]
    check_rules(cases)


def dashboard_queries():
    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    return [query.replace("$site", "main").replace("$__rate_interval", "10m") for query in queries]


def test_the_rules_and_the_dashboard_across_a_crash(monkeypatch):
    monkeypatch.setenv("NEXTWATCH_SERVING__TOKEN", TOKEN)
    ports, events = {TRAINER: free_port(), SERVER: free_port()}, to_json(simulated(30_000)).cast(pl.Binary)

    def total(expression):
        return sum(value for _, value in query(expression))

    def wait_for_alerts(*names):
        # The quality of so small a model may well drift.
        wait_for(lambda: {one["alertname"] for one, _ in query('ALERTS{name!="drift"}')} == set(names))

    def check_dashboard():
        for expression in dashboard_queries():
            wait_for(lambda expression=expression: any(value >= 0 for _, value in query(expression)))

    with broker_or_skip() as broker, prometheus(ports, TOKEN) as query:
        send(broker, "events", events[:1])
        run = "run", "-m", "model", "--brokers", broker.address, "--topic", "events"
        run += (*as_flags(*SMALL, "threads=1", f"metrics.port={ports[TRAINER]}", "checkpoint.every=1d"),)
        with background("serve", "-m", "model", "--port", ports[SERVER], "--set", "threads=1") as server:
            wait_for_alerts("NextwatchTrainerDown", "NextwatchServerStale")
            with background(*run) as trainer:
                wait_for(lambda: total("nextwatch_events_total") == 1 and get(ports[SERVER], "/healthz"), 600)
                send(broker, "events", events[1:20_000])
                wait_for(lambda: total("nextwatch_events_total") == 20_000, 600)
                trainer.terminate()  # It leaves the checkpoint that the crash goes back to.
                assert trainer.wait(60) == 0
            with Client(ports[SERVER], TOKEN):
                with background(*run):
                    send(broker, "events", events[20_000:])
                    wait_for(lambda: total("nextwatch_events_total") == 10_000, 600)
                    wait_for_alerts()
                    check_dashboard()
                    crashed_at = time.time()
                wait_for_alerts("NextwatchTrainerDown")
                with background(*run):
                    wait_for(lambda: total("nextwatch_events_total") == 10_000, 600)
                    wait_for_alerts()
                    check_dashboard()
                    # It has read 10,000 again. Counters that went on from the checkpoint would add its 20,000.
                    assert total(f"increase(nextwatch_events_total[{time.time() - crashed_at + 1:.0f}s])") < 15_000

                    assert nextwatch("rollback", "-m", "model").status == 0
                    wait_for_alerts("NextwatchStillPinned")
                    for name in set(re.findall(r"\b(?:nextwatch|process)_\w+", str(alert_rules()))):
                        assert query(name), f"no process gives {name}"
                    assert nextwatch("rollback", "-m", "model", "--release").status == 0

                    send(broker, "events", [b"broken"] * 4000)
                    wait_for_alerts("NextwatchBadEvents")
                    broker.stop()
                    wait_for_alerts("NextwatchBadEvents", "NextwatchTrainerBlocked")
                    assert get(ports[TRAINER], "/livez") and not get(ports[TRAINER], "/healthz")
            server.kill()
            wait_for(lambda: query('ALERTS{alertname="NextwatchServerDown"}'))
