"""The ranker's features that come from what all users have done. ranker_features.py says how to add one."""

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner
from nextwatch.core.keyed import find
from nextwatch.stream.features import counters, factors, popularity
from nextwatch.stream.features.featurise import FeatureState, bucket
from nextwatch.stream.features.offsets import declare, declare_each
from nextwatch.stream.features.pair import Pair
from nextwatch.stream.features.popularity import SHOWN, WATCHED
from nextwatch.stream.schema import CHANNEL, FIRST_TAG

NUMBERS: list[str] = []


@inner
def featurise(state: FeatureState, item: int, pair: Pair, affinity: float, attention: float, out: Array) -> float:
    """Returns an average user's chance of a watch. `item` is a row or -1, and the user's history gives the numbers."""
    _counters(pair, state.counters, out)
    _popularity(state, item, pair.own_watch, out)
    return _factors(pair, state.counters, affinity, attention, out)


COUNTERS = "item", "item_scene", "channel", "topic", "duration_scene"


@inner
def counter_keys(item: int, tokens: Array, duration: float, scene: int) -> tuple[int, ...]:
    """The key of each of COUNTERS. The keys are stored, so their salts must not change. 5 and 6 are taken too."""
    band = bucket(4, duration)
    duration_scene = mix(band, scene) if band or scene else mix(4, 0)  # mix(0, 0) is SITE.
    return item, mix(item, scene), mix(2, tokens[CHANNEL]), mix(3, tokens[FIRST_TAG]), duration_scene


COUNTED = declare_each(NUMBERS, COUNTERS, "impressions", "watch_lift", "dwell_lift")


@inner
def _counters(pair: Pair, table: counters.CounterArrays, out: Array) -> None:
    """How all users have engaged with this item, and with items like it."""
    for n, key in enumerate(counter_keys(pair.item, pair.tokens, pair.duration, pair.scene)):
        at = COUNTED[n]
        out[at.impressions], (out[at.watch_lift], out[at.dwell_lift]) = counters.read(table, key, pair.baseline)


_POPULARITY = declare(NUMBERS, "popularity_lift", "trend_lift", "lately_watch_lift", "today_watch_lift")
_HOURS, _DAY = 4, 2  # the scales of popularity whose half-lives are 2 hours and 34 hours


@inner
def _popularity(state: FeatureState, item: int, own_watch: float, out: Array) -> None:
    """The item's popularity over an average item's, and its recent watches over those that were to be expected."""
    if item >= 0:
        mixture, activity, items = state.mixture[0], state.catalogue.activity[item], state.catalogue.keys.meta[0].count
        out[_POPULARITY.popularity_lift] = popularity.probability(mixture, activity, items, own_watch) * items
        out[_POPULARITY.trend_lift] = _watch_lift(mixture, activity, own_watch, _HOURS, _DAY, WATCHED)
        out[_POPULARITY.lately_watch_lift] = _watch_lift(mixture, activity, own_watch, _HOURS, _HOURS, SHOWN)
        out[_POPULARITY.today_watch_lift] = _watch_lift(mixture, activity, own_watch, _DAY, _DAY, SHOWN)


@inner
def _watch_lift(mixture: Record, activity: Record, own_watch: float, scale: int, by_scale: int, by: int) -> float:
    """The item's watches at `scale`, over those that its share of another count leads one to expect."""
    share = popularity.count_at(mixture, activity, by_scale, by, own_watch) / (mixture.counts[by_scale, by] + 1)
    watches = popularity.count_at(mixture, activity, scale, WATCHED, own_watch)
    expected = share * mixture.counts[scale, WATCHED]
    return (watches + counters.PRIOR_WATCHES) / (expected + counters.PRIOR_WATCHES)  # type: ignore[no-any-return]


_FACTORS = declare(
    NUMBERS,
    "age_factor",
    "channel_factor",
    "item_factor",
    "fatigue_factor",
    "all_factors",
    "item_factor_watches",
)


@inner
def _factors(pair: Pair, table: counters.CounterArrays, affinity: float, attention: float, out: Array) -> float:
    """The shared part of the model in factors.py. Returns an average user's chance of a watch.

    Until the scene has a factor, as after an upgrade, that is the baseline.
    """
    cells = factors.cells(pair.scene, 0, pair.age, pair.item, pair.tokens, attention)
    of = factors.lifts(table, cells)
    out[_FACTORS.age_factor], out[_FACTORS.channel_factor] = of.age, of.topic * of.channel
    out[_FACTORS.item_factor], out[_FACTORS.item_factor_watches] = of.item, factors.item_watches(table, pair.item)
    out[_FACTORS.fatigue_factor], out[_FACTORS.all_factors] = of.fatigue, factors.appeal(of) * of.fatigue * affinity
    return factors.chance(of) if find(table.keys, cells[0]) >= 0 else pair.baseline.watches
