import polars as pl
import pytest

from harness.helpers import KEEP_ALL, START, event, sample, shown, time_passes, watch

HOUR = 3600


def outcomes(events, *rules):
    return sample(events, KEEP_ALL, *rules).samples.select("item_id", "watched", "watch_seconds", "late").rows()


def test_progress_reports_become_one_watch_and_one_step_of_history():
    reports = [watch(at, watch_seconds=at) for at in (10, 20, 30)]
    samples = sample([shown(0), *reports, shown(40, item="b")]).samples
    assert samples.select("watch_seconds", "history").rows() == [(30, []), (0, ["a"])]


def test_a_total_that_restarts_after_a_pause_is_a_second_playback():
    events = [
        shown(0),
        watch(25, watch_seconds=25),
        *time_passes(30, 90),
        watch(95, watch_seconds=5),
        shown(99, item="b"),
    ]
    assert sample(events).samples.select("watch_seconds", "history").rows() == [(30, []), (0, ["a", "a"])]


def test_a_watch_may_arrive_before_its_impression_and_does_not_leak_into_it():
    samples = sample([watch(-1, watch_seconds=9), shown(0)]).samples
    assert samples.select("watched", "watch_seconds", "history").rows() == [(True, 9, [])]


def test_a_late_row_holds_only_what_is_new():
    events = [shown(0), watch(20, watch_seconds=20), *time_passes(30, 590), watch(600, watch_seconds=600)]
    assert outcomes(events) == [("a", True, 20, False), ("a", False, 580, True)]


def test_a_watch_over_a_day_late_is_counted_and_kept_aside():
    samples, counts, letters = sample([shown(0), *time_passes(10, 25 * HOUR), watch(5, watch_seconds=5)])
    assert (samples["watched"].to_list(), counts["too_late"]) == ([False], 1)
    assert letters[0]["reason"].startswith("too late") and '"watch_seconds":5.0' in letters[0]["event"]


def totals(events, *rules):
    """For each impression, its watches and seconds; and the counts. The events come in order, among other traffic."""
    end = max(sent.get("arrives", 0) or sent["ts"] // 1000 - START for sent in events)
    others = [shown(at, f"other{at % 53}", "b") for at in range(0, end + 100, 25)]
    stream = sorted(others + events, key=lambda sent: sent.get("arrives", 0) or sent["ts"] / 1000 - START)
    samples, counts, _ = sample(stream, KEEP_ALL, *rules)
    own = samples.filter(user_id="u").group_by("ts").agg(pl.sum("watched", "watch_seconds")).sort("ts")
    return own.drop("ts").rows(), counts


PLAYBACKS = {
    "at its end": lambda start, length: [(start + length, length)],
    "with the time of its start": lambda start, length: [(start, length)],
    "at its start and its end": lambda start, length: [(start, 0), (start + length, length)],
    "as it goes": lambda start, length: [(start + at, at) for at in range(600, length + 1, 600)],
    "with a pause": lambda start, length: [(start + at + HOUR * (at > 600), at) for at in range(600, length + 1, 600)],
}
either_place = pytest.mark.parametrize("memory", ["memory.join=2GB", "memory.join=1MB"])
either_match = pytest.mark.parametrize("request_id", [None, "r"])


@either_place
@either_match
@pytest.mark.parametrize("reported", PLAYBACKS)
def test_a_playback_that_starts_within_the_horizon_counts_in_full(reported, request_id, memory):
    reports = [watch(at, watch_seconds=s, request_id=request_id) for at, s in PLAYBACKS[reported](HOUR, 3 * HOUR)]
    found, counts = totals([shown(0, request_id=request_id), *reports], memory)
    assert (found, counts["unmatched"]) == ([(1, 3 * HOUR)], 0)


@either_place
@either_match
@pytest.mark.parametrize("arrives", [0, 20 * HOUR])
def test_a_playback_that_starts_after_the_horizon_is_not_the_impressions(arrives, request_id, memory):
    keys = {"request_id": request_id, "arrives": arrives}
    reports = [watch(70 * 60 + at, watch_seconds=at, **keys) for at in (600, 7200)]
    found, counts = totals([shown(0, request_id=request_id), *reports], memory)
    assert (found, counts["unmatched"]) == ([(0, 0)], 1)


def test_the_longest_playback_counts_though_its_report_is_as_late_as_may_be():
    report = watch(25 * HOUR, watch_seconds=24 * HOUR, arrives=49 * HOUR - 60)
    assert totals([shown(0), report], "memory.join=1MB")[0] == [(1, 24 * HOUR)]


@either_place
@either_match
@pytest.mark.parametrize("late", ["the watch", "the impression", "both"])
def test_events_that_are_hours_late_are_joined_once_and_with_their_own_impression(late, request_id, memory):
    pair = {"the impression": shown(10, request_id=request_id), "the watch": watch(40, request_id=request_id)}
    pair["the watch"]["watch_seconds"] = 30
    events = [sent | {"arrives": 5 * HOUR * (late in (name, "both"))} for name, sent in pair.items()]
    events += [shown(4 * HOUR), *(sent | {"arrives": 20 * HOUR} for sent in pair.values())]
    found, counts = totals(events, memory)
    assert found == [(1, 30), (0, 0)] and (counts["duplicate"], counts["too_late"], counts["unmatched"]) == (2, 0, 0)


def test_a_late_watch_is_not_taken_for_a_report_of_a_later_playback():
    events = [watch(10 * HOUR, watch_seconds=50), watch(60, watch_seconds=60, arrives=10 * HOUR + 10)]
    assert totals(events)[1]["unmatched"] == 2


def test_a_horizon_of_over_a_day_is_not_cut_short_by_the_default_lateness():
    events = [shown(0), watch(5, watch_seconds=5, arrives=26 * HOUR)]
    assert totals(events, "join.horizon=2d")[0] == [(1, 5)]


def test_a_watch_without_an_impression_enters_the_history_and_makes_no_sample():
    assert sample([watch(0), shown(10, item="b")]).samples.select("item_id", "history").rows() == [("b", ["a"])]


@pytest.mark.parametrize("wrong_by", [86400, 30 * 86400, -30 * 86400])
@pytest.mark.parametrize("place", [0, 1, 3])
def test_one_wrong_clock_closes_no_other_window(wrong_by, place):
    events = [shown(0), *time_passes(1, 5, 1), watch(10, watch_seconds=10), *time_passes(20, 900)]
    events.insert(place, shown(wrong_by, "broken", "x"))
    assert [row for row in outcomes(events) if row[0] == "a"] == [("a", True, 10, False)]


def test_the_clock_follows_a_real_jump():
    _, counts, _ = sample([*time_passes(0, 50), *time_passes(90000, 90500), watch(40)])
    assert counts["too_late"] == 1


@pytest.mark.parametrize("flags", [(True, False), (False, True)])
@pytest.mark.parametrize(("rule", "expected"), [("keep_positive", [True]), ("drop_both", [])])
def test_rows_that_disagree_follow_the_conflict_rule(flags, rule, expected):
    rows = [shown(at, request_id="r", watched=flag) for at, flag in enumerate(flags)]
    assert sample(rows, f"sampling.conflict={rule}").samples["watched"].to_list() == expected


def test_a_watch_event_is_no_conflict():
    events = [shown(0, watched=False), watch(5, watch_seconds=5)]
    assert outcomes(events, "sampling.conflict=drop_both") == [("a", True, 5, False)]


def test_watched_false_wins_over_seconds_and_seconds_alone_mean_watched():
    rows = [
        shown(0, watched=False, watch_seconds=3),
        shown(1, item="b", watch_seconds=3),
        shown(2, item="c", watch_seconds=0),
    ]
    assert outcomes(rows) == [("a", False, 0, False), ("b", True, 3, False), ("c", False, 0, False)]


def test_a_number_reported_twice_takes_the_larger_value():
    rows = [shown(at, request_id="r", depth=depth) for at, depth in enumerate([2, 7, 4])]
    assert sample(rows, 'features.depth={kind="number", owner="context"}').samples["depth"].to_list() == [7]


def test_no_outcome_leaks_into_the_features_of_its_own_instant():
    def features(watched):
        earlier = [shown(at, item=item, watched=True, watch_seconds=9, channel="c") for at, item in enumerate("xy")]
        page = [shown(5, item=item, watched=watched, watch_seconds=50, channel="c") for item in "abc"]
        return sample(earlier + page, KEEP_ALL).samples.drop("watched", "watch_seconds").rows()

    assert features(True) == features(False)


def test_attributes_are_those_of_the_moment_of_the_impression():
    events = [
        event("item", 0, None, channel="old", language="sv"),
        shown(1),
        event("item", 2, None, channel="new"),
        shown(3),
    ]
    assert sample(events).samples.select("channel", "language").rows() == [("old", "sv"), ("new", "sv")]


def test_forget_erases_history_and_profile():
    events = [watch(0, geo="se"), shown(1, item="b"), *time_passes(10, 400), shown(400, item="still open")]
    events += [event("user", 402, item=None, forget=True), shown(403, item="c")]
    assert sample(events).samples.select("history", "geo").rows() == [(["a"], "se"), ([], None)]


def test_a_full_join_closes_windows_early_and_says_so_but_loses_no_watch(caplog):
    events = [*(shown(at / 10, item=f"i{at}") for at in range(2000)), watch(200, item="i0", watch_seconds=9)]
    samples = sample(events, KEEP_ALL, "memory.join=100000").samples
    assert len(samples) == 2001 and samples.filter("late")["watch_seconds"].to_list() == [9]
    assert "memory.join is full" in caplog.text
