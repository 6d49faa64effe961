"""Brings a file of format 1 up to date as it is read: a checkpoint, a version, a delta or kept weights, of any rank."""

import re
from typing import Any

import numpy as np
import torch

from nextwatch.config import Config, merge
from nextwatch.core.jit import Array
from nextwatch.core.settings import NO_TIME, micros
from nextwatch.core.state import State, nest, under
from nextwatch.models.ranking.calibration import Calibration
from nextwatch.models.ranking.watch_time import WatchTimeCalibration
from nextwatch.models.retrieval.user_tower import POOLS, OrderLayer
from nextwatch.stream.features.catalogue import ITEM_ROW
from nextwatch.stream.features.users import ENTRY, HEAD, OUTCOME_SUMS
from nextwatch.stream.settings import WATCH_OUTCOMES
from nextwatch.train_state import TrainState

# Format 1 named each array after the attribute that held it. These patterns are replaced in order.
_NAMES = {
    r"(^|\.)pages$": r"\1changed",
    r"(^|\.)_steps$": r"\1pages",
    r"(^|\.)_": r"\1",
    r"^pipeline\.ledger\.": "pipeline.counts.",
    r"^pipeline\.waiting\.": "pipeline.pending.",
    r"\.clock\.clock$": ".clock.state",
    r"\.mixture$": ".popularity",
    r"\.memory\.": ".rehearsal.",
    r"(ranker\.rehearsal)\.1$": r"\1.inputs",
    r"(ranker\.rehearsal)\.2$": r"\1.labels",
    r"\.0$": ".head",
    r"\.1$": ".keys",
    r"\.2$": ".values",
    r"\.probes$": ".nprobe",
    r"\.cell_of$": ".list_of",
    r"\.heat$": ".activity",
    r"\.people$": ".heads",
    r"\.tallies$": ".sums",
}
# The fields of records, by their present names.
_FIELDS = {
    "scene_weight": "favour",
    "action_weight": "boost",
    "emitted_action_weight": "told_boost",
    "emitted_seconds": "told_seconds",
    "emitted_watched": "told_watched",
    "negative_popularity": "rival_popularity",
    "window_votes": "recent",
}
# Records whose fields have only been renamed, in any kind of file: by the end of the array's name, old and new.
_RENAMED = {
    "pages": {"share": "watches"},
    "catalogue.popularity": {"shares": "weights", "lessons": "updates"},
    "counters.table.sums": {
        "shown": "impressions",
        "watched": "watches",
        "usual": "expected_watches",
        "usual_dwell": "expected_dwell",
    },
    "sampler.totals": {"settled": "past", "gathering": "current", "gathered": "current_size"},
}
FORMAT_1_SETTINGS = {"title_words": 0}  # how format 1 behaved, where its files have no such setting
# The features that format 1 computed, which its files do not list.
FORMAT_1_COMPUTED = {
    "ranker_numbers": [
        *("seconds_since_watch", "seconds_since_impression", "previous_impressions", "seconds_since_channel_watch"),
        *("seconds_since_item_impression", "days_since_upload", "same_language", "scene_watch_rate", "scene_dwell"),
        *("hour_of_day", "likely_watches", "likely_dwell_per_watch", "last_dwell", "unwatched_run"),
        *(
            f"user{subset}_{name}"
            for subset in ("", "_scene", "_topic", "_channel", "_session", "_day", "_duration")
            for name in ("impressions", "watch_lift", "dwell_lift", "watches", "dwell_per_watch", "completion")
        ),
        *(
            f"{counter}_{name}"
            for counter in ("item", "item_scene", "channel", "topic", "duration_scene")
            for name in ("impressions", "watch_lift", "dwell_lift")
        ),
    ],
    "tower_numbers": ["seconds_since_watch", "seconds_since_impression", "known_watches", "known_impressions"],
    "tower_lists": {
        "recently_shown": 16,
        "watched_topics": 8,
        "watched_channels": 8,
        "search_tokens": 16,
        "last_scene": 1,
    },
}
_JOIN, _REHEARSED = "pipeline.join.entries", "learner.ranker.rehearsal.head"
_MOMENTS = "learner.towers.optimiser.moments"
_SAMPLES = ("pipeline.pending.open.head", "pipeline.pending.kept.head", "learner.ranker.batcher.pending.head")


def migrated(document: dict[str, Any], state: State) -> State:
    for pattern, replacement in _NAMES.items():
        state = {re.sub(pattern, replacement, name): array for name, array in state.items()}
    state = {name: _renamed(name, array) for name, array in state.items()}
    state |= {name: _recast(array, ITEM_ROW) for name, array in state.items() if name.endswith("table.items")}
    for name in [name.removesuffix("first_layer") for name in state if name.endswith(".optimiser.first_layer")]:
        first_layer, others = state.pop(f"{name}first_layer"), state.pop(f"{name}others")
        state[f"{name}moments"] = np.hstack([first_layer.reshape(2, -1), others])
    for name in [name.removesuffix("table.heads") for name in state if name.endswith("table.heads")]:
        state |= {
            name + key: array for key, array in _users(state[f"{name}table.heads"], state[f"{name}pages"]).items()
        }
    for name in [name.removesuffix(".base") for name in state if name.endswith("ranker.base")]:
        state = nest(f"{name}.calibration", Calibration(list(WATCH_OUTCOMES)).state()) | state
        state |= nest(f"{name}.watch_time", _watch_time(state, f"{name}.calibration"))
        state[f"{name}.prior_since"] = state[f"{name}.samples"]
    for name in [name.removesuffix(".first.bias") for name in state if name.endswith("towers.network.first.bias")]:
        state |= _order_layer(state, name)
    if "learner.ranker.totals" not in state:
        return state
    # Format 1 had only the built-in modules, and nothing that a file names may be imported.
    built_in = {"retrieval": {"module": None}, "ranker": {"module": None}}
    config = Config.stored(merge(document["config"], built_in))
    blank = TrainState(config).state()
    state |= under(
        ["learner.ranker.position", "learner.ranker.recent", "learner.ranker.time", "learner.towers.pacer"], blank
    )
    state |= {name: state[name.removeprefix("learner.")] for name in under(["learner.towers.network"], blank)}
    return _checkpoint(state, blank, config) if f"{_JOIN}.head" in state else state


def _renamed(name: str, array: Array) -> Array:
    for ending, fields in _RENAMED.items():
        if name.endswith(ending):
            return array.view([(fields.get(old, old), array.dtype[old]) for old in array.dtype.names or ()])
    return array


def _watch_time(state: State, calibration: str) -> State:
    """Format 1 had one shift for videos of every length. Such a model is not young."""
    new = WatchTimeCalibration().state() | {"began": np.asarray(0)}
    new["terms"][0], first = state[f"{calibration}.shifts"][1], new["recent"][0]
    _, first["ever"], first["actual"] = state[f"{calibration}.actual"]
    first["predicted"] = first["actual"] / np.exp(new["terms"][0, 0])
    state.pop(f"{calibration}.predicted", None)
    return new


def _order_layer(state: State, network: str) -> State:
    """The user tower has gained this layer. With no biases its output is zero, until it is trained."""
    last = max(int(name.split(".")[-2]) for name in under([f"{network}.rest"], state))
    layer = OrderLayer(len(state[f"{network}.rest.{last}.bias"]) - len(POOLS) + 1, torch.Generator().manual_seed(0))
    torch.nn.init.zeros_(layer.first.bias)
    added = {name: tensor.numpy() for name, tensor in layer.state_dict(prefix=f"{network}.order.").items()}
    if _MOMENTS in state:
        added[_MOMENTS] = np.pad(state[_MOMENTS], ((0, 0), (0, sum(array.size for array in added.values()))))
    return added


def _users(old_heads: Array, old_pages: Array) -> State:
    """Users have gained histories of hidden items and old watches, and sums of outcomes; impressions, attention."""
    heads, pages = np.zeros(len(old_heads), HEAD), _recast(old_pages, ENTRY)
    heads["updated"], pages["attention"] = old_heads["updated"], pages["key"] != 0
    for name in ("newest", "length"):
        heads[name][:, : old_heads[name].shape[1]] = old_heads[name]
    outcomes = np.zeros((len(heads), len(OUTCOME_SUMS), 2), np.float32)
    return {"table.heads": heads, "table.outcomes": outcomes, "pages": pages}


def _checkpoint(old: State, blank: State, config: Config) -> State:
    """What only checkpoints hold. What is new starts as it does in a `blank` model, or is derived."""
    entries = old[f"{_JOIN}.head"]
    state = blank | {name: _recast(array, blank[name].dtype) for name, array in old.items()}
    state[f"{_JOIN}.keys"] = np.zeros((len(entries), blank[f"{_JOIN}.keys"].shape[1]), np.int64)
    state[f"{_JOIN}.values"] = np.full((len(entries), blank[f"{_JOIN}.values"].shape[1]), np.nan, np.float32)
    state["learner.ranker.rehearsal.biases"] = np.zeros((len(old[_REHEARSED]), 3), np.float32)
    state[_REHEARSED]["number"], users = old[_REHEARSED], np.append(entries["user"], 0)
    for name in (*_SAMPLES, _REHEARSED):  # The user of an impression that has left the join is not known.
        state[name]["user"] = users[(state[name]["number"] - old[f"{_JOIN}.first"]).clip(-1)]
    for name in (f"{_JOIN}.head", "pipeline.dedup.seen.head"):
        state[name]["arrived"] = np.maximum(old[name]["ts"], old[name]["arrived"])
    state[f"{_JOIN}.head"]["number"] = old[f"{_JOIN}.first"] + np.arange(len(entries))
    state["pipeline.join.cursor"]["open_windows"] = len(old["pipeline.pending.open.head"])

    clock, outage = state["pipeline.clock.state"], state["pipeline.outage.state"]
    clock["watermark"], clock["young"] = clock["heard"], clock["now"] == NO_TIME
    # Format 1 has let go of what lies before this, so such an event could be learned twice.
    clock["earliest"] = np.maximum(clock["heard"] - micros(config.join.window + config.join.horizon), NO_TIME)
    state["pipeline.pending.kept.head"]["at"] = clock["now"]
    if not clock["young"]:  # Format 1 counted events, which must stand in for votes, and not their users.
        clock["votes"], clock["time"] = clock["window_votes"], micros(config.join.window)
        clock["day_votes"], clock["day_time"] = old["pipeline.counts.fates"].sum(), micros(config.join.horizon)
    outage["now"], outage["silence"] = clock["now"], clock["now"] - old["pipeline.outage.state"]["heard"]
    return state


def _recast(array: Array, dtype: np.dtype[Any]) -> Array:
    """Records, field by field; a new field is zero."""
    if not dtype.names or array.dtype == dtype:
        return array
    recast = np.zeros(array.shape, dtype)
    for name in dtype.names:
        if (old := _FIELDS.get(name, name)) in (array.dtype.names or ()):
            recast[name] = array[old]
    return recast
