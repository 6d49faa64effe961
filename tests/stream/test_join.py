import pytest

from harness.helpers import KEEP_ALL, event, sample, shown, time_passes, watch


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


def test_a_watch_after_the_horizon_is_counted_and_kept_aside():
    samples, counts, letters = sample([shown(0), *time_passes(10, 4000), watch(5, watch_seconds=5)])
    assert (samples["watched"].to_list(), counts["too_late"]) == ([False], 1)
    assert letters[0]["reason"].startswith("too late") and '"watch_seconds":5.0' in letters[0]["event"]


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


def test_a_full_dedup_says_so_too(caplog):
    sample([watch(at / 10, watch_seconds=at) for at in range(2000)], "memory.join=100000")
    assert "memory.join is full" in caplog.text


def test_a_full_join_shortens_its_horizon_and_says_so(caplog):
    samples, _, _ = sample([shown(at / 10, item=f"i{at}") for at in range(2000)], KEEP_ALL, "memory.join=100000")
    assert len(samples) == 2000
    assert "memory.join is full" in caplog.text
