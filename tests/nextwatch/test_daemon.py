"""`nextwatch run`, in a process of its own, on a real broker."""

import json
import signal
import time
import urllib.error
import urllib.request
from pathlib import Path

import polars as pl
import pytest
from prometheus_client.parser import text_string_to_metric_families

from harness import faults
from harness.helpers import SMALL, START, as_flags, background, nextwatch, send, shown, simulated, wait_for, watch
from nextwatch import Recommender
from tests.conftest import broker_or_skip


def run(broker, topic, *rules):
    return (
        "run",
        "-m",
        "model",
        "--brokers",
        broker.address,
        "--topic",
        topic,
        *as_flags(*SMALL, "metrics.port=0", *rules),
    )


def status():
    result = nextwatch("status", "-m", "model", "--json")
    return result.json if result.status == 0 else {}


def get(url):
    try:
        with urllib.request.urlopen(url) as answer:
            return answer.status, answer.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()


def produce(broker, topic, events):
    events.write_parquet("sent.parquet")
    assert nextwatch("produce", "sent.parquet", "--brokers", broker.address, "--topic", topic, "--json").json[
        "sent"
    ] == len(events)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGINT])
def test_the_daemon_trains_reports_and_stops_cleanly(broker, new_topic, ending):
    topic = new_topic()
    produce(broker, topic, simulated(20_000))
    with background(*run(broker, topic, f"kafka.group={topic}"), "--json") as daemon:
        wait_for(lambda: status().get("events_read") == 20_000 and status()["lag"] == 0)
        assert len(Recommender.open("model").recommend(["u1"], 10)) == 10
        address = status()["metrics"]
        assert address.startswith("http://127.0.0.1:") and get(f"{address}/healthz")[0] == 200
        families = text_string_to_metric_families(get(f"{address}/metrics")[1])
        metrics = {
            (sample.name, *sample.labels.values()): sample.value for family in families for sample in family.samples
        }
        daemon.send_signal(ending)
        assert daemon.wait(10) == 0
    assert metrics["nextwatch_events_total", "duplicate"] == status()["duplicate"] > 0
    assert metrics["nextwatch_lag_messages",] == 0 and metrics["nextwatch_watermark_delay_seconds",] > 0
    assert 0.5 < metrics["nextwatch_quality", "auc"] < 1 and metrics["nextwatch_loss", "retrieval"] > 0
    assert (status()["running"], status()["events_read"]) == (False, 20_000)
    assert all(json.loads(line) for line in Path("log.txt").read_text().splitlines())
    with broker.admin() as admin:
        assert sum(at.offset for at in admin.list_group_offsets(topic)[topic].values()) == 20_000


def test_windows_close_when_the_topic_goes_quiet(broker, new_topic):
    topic, now = new_topic(), int(time.time()) - START
    send(broker, topic, [shown(now), watch(now + 1, watch_seconds=1), shown(now + 1, item="b")])
    with background(*run(broker, topic, "join.window=2s")):
        wait_for(lambda: status().get("events_read") == 3 and status()["open_windows"] == 0)
        wait_for(lambda: Recommender.open("model").recommend(["new"])["watch_probability"].count() == 2, 10)


def test_run_goes_on_where_the_files_ended_and_trains_nothing_twice(broker, new_topic):
    topic, events = new_topic(), simulated(20_000).unique(maintain_order=True).sort("ts", maintain_order=True)
    events[:15_000].write_parquet("month.parquet")
    nextwatch("replay", "month.parquet", "-m", "model", *as_flags(*SMALL))
    produce(broker, topic, events)
    result = nextwatch(*run(broker, topic), "--until-caught-up", "--json")
    assert result.json["accepted"] == len(events) and result.json["too_late"] == 0
    assert 0 < result.json["duplicate"] < 1200 and "gap" not in result.err


def test_a_gap_after_the_files_is_reported(broker, new_topic):
    topic = new_topic()
    pl.DataFrame([watch(n) for n in range(9)]).write_parquet("month.parquet")
    nextwatch("replay", "month.parquet", "-m", "model", *as_flags(*SMALL))
    send(broker, topic, [watch(2 * 86400 + 8)])
    assert "a gap of 2 days" in nextwatch(*run(broker, topic), "--until-caught-up").err


@pytest.mark.parametrize(("start", "count"), [("earliest", 100), ("latest", 0), ("2026-01-01T00:01:00Z", 40)])
def test_from_says_where_a_new_model_begins_and_a_restart_keeps_to_it(broker, new_topic, start, count):
    topic = new_topic()
    send(broker, topic, [watch(n, f"u{n}") for n in range(100)])
    assert nextwatch(*run(broker, topic), "--until-caught-up", "--json", "--from", start).json["events_read"] == count
    send(broker, topic, [watch(100)])
    assert (
        nextwatch(*run(broker, topic), "--until-caught-up", "--json", "--from", start).json["events_read"] == count + 1
    )


def test_from_latest_survives_a_kill_before_the_first_regular_checkpoint(broker, new_topic):
    topic = new_topic()
    send(broker, topic, [watch(n, f"u{n}") for n in range(100)])
    with background(*run(broker, topic, "checkpoint.every=1d"), "--from", "latest"):
        wait_for(lambda: send(broker, topic, [watch(100)]) or status().get("events_read"))
    send(broker, topic, [watch(101, f"u{n}") for n in range(500)])
    assert nextwatch(*run(broker, topic), "--until-caught-up", "--json", "--from", "latest").json["accepted"] == 501


@pytest.mark.parametrize(("stale", "later"), [(3000, 0), (80_000, 100)])
def test_a_stale_batch_in_the_backlog_does_not_stop_a_start(broker, new_topic, stale, later):
    topic = new_topic(1)
    send(broker, topic, [watch(5 * n - 4000, f"u{n}") for n in range(1000)])
    nextwatch(*run(broker, topic), "--until-caught-up")
    send(broker, topic, [watch(n / 10 - 3 * 86400, f"p{n}") for n in range(stale)])
    if later:
        send(broker, topic, [watch(1000 + n, f"u{n}") for n in range(later)])
    counts = nextwatch(*run(broker, topic), "--until-caught-up", "--json").json
    assert (counts["accepted"], counts["too_late"]) == (1000 + later, stale)


def test_a_sound_past_does_not_excuse_a_new_mapping_that_is_wrong(broker, new_topic):
    topic = new_topic(1)
    send(broker, topic, [watch(n, f"u{n}") for n in range(1000)])
    nextwatch(*run(broker, topic), "--until-caught-up")
    send(broker, topic, [watch(1000 + n, f"u{n}") for n in range(100)])
    result = nextwatch(*run(broker, topic), "--until-caught-up", "--map", "item_id=video")
    assert result.status == 1 and "item_id is missing" in result.err and status()["events_read"] == 1000


@pytest.mark.parametrize("count", [50, 3000])
def test_a_topic_of_the_wrong_shape_stops_the_daemon_and_loses_nothing(broker, new_topic, count):
    topic = new_topic(1)
    send(broker, topic, [{"user_id": "u", "video": n, "ts": START + n} for n in range(count)])
    result = nextwatch(*run(broker, topic, "checkpoint.every=0"), "--until-caught-up")
    assert result.status == 1 and "item_id is missing" in result.err
    assert (
        nextwatch(*run(broker, topic), "--until-caught-up", "--json", "--map", "item_id=video").json["accepted"]
        == count
    )


def test_sources_on_separate_topics_are_joined(broker, new_topic):
    pages, plays, videos = new_topic(2), new_topic(2), new_topic(1)
    send(broker, videos, [json.dumps({"id": "a", "owner": "c", "ts": START - 10**7}).encode()])
    send(broker, pages, [{"user_id": f"u{n}", "ts": START + n, "ids": ["a", "b"]} for n in range(500)])
    send(broker, plays, [{"user_id": f"u{n}", "ts": START + n + 5, "video": "a"} for n in range(500)])
    Path("my.toml").write_text(f"""
        sources.pages = {{topic = "{pages}", explode = "ids", map = {{item_id = "ids", type = "'impression'"}}}}
        sources.plays = {{topic = "{plays}", map = {{item_id = "video"}}}}
        sources.videos = {{topic = "{videos}", catalogue = true, map = {{item_id = "id", channel = "owner"}}}}
    """)
    nextwatch("samples", "-c", "my.toml", "--brokers", broker.address, "-o", "out.parquet")
    found = pl.read_parquet("out.parquet").group_by("item_id", "watched", "late", "channel").len().sort("item_id")
    assert found.rows() == [("a", True, False, "c", 500), ("b", False, False, None, 500)]


def test_an_absent_broker_is_waited_for():
    late_broker = broker_or_skip()
    with background(*run(late_broker, "events")):
        wait_for(lambda: "kafka" in status().get("alerts", {}))
        code, body = get(status()["metrics"] + "/healthz")
        assert code == 503 and late_broker.address in body and "waiting" in Path("log.txt").read_text()
        with late_broker:
            send(late_broker, "events", [watch(0)])
            wait_for(lambda: status()["events_read"] == 1 and not status()["alerts"])


def test_kills_lost_disks_and_broker_restarts_lose_and_repeat_nothing(s3):
    with broker_or_skip() as own_broker:
        found, expected = faults.run(own_broker, Path(), kills=4, restarts=1, store=s3, wipes=1, rate=300)
    assert found == expected and expected["accepted"] > 5000


def test_the_daemon_judges_the_served_list(broker, new_topic):
    topic, parts = new_topic(), simulated(100_000).iter_slices(1000)

    def quality_after_more_events():
        produce(broker, topic, next(parts))
        time.sleep(1)
        return status().get("quality", {})

    with background(*run(broker, topic)):
        wait_for(status)
        wait_for(lambda: quality_after_more_events().get("served_recall"))
