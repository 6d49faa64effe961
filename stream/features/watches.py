"""What a watch does: it yields a sample for the towers, then enters the user's history and the item's popularity."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, Record, inner
from nextwatch.core.rows import Rows
from nextwatch.core.settings import SECOND
from nextwatch.stream.features import factors, featurise, popularity, users
from nextwatch.stream.features.catalogue import claim_item, popularity_of
from nextwatch.stream.features.counters import dwell_of
from nextwatch.stream.features.featurise import FeatureState
from nextwatch.stream.features.tower_features import featurise_query
from nextwatch.stream.join.entries import Contexts
from nextwatch.stream.join.output import PLAYED, REWEIGHTED
from nextwatch.stream.sampling.sampler import action_factor


class WatchBuffers(NamedTuple):
    samples: Rows  # one for each PLAYED, REWEIGHTED and FORGOTTEN; a watch with no emphasis is dropped afterwards
    contexts: Contexts  # of the impressions in the join
    blank_event: Rows  # one event with no attributes
    parts: Array  # scratch space for `popularity.learn`
    seed: int


@inner
def record_watch(state: FeatureState, output: Record, events: Rows, buffers: WatchBuffers, n: int) -> None:
    """Fill sample `n` from a PLAYED or REWEIGHTED output, and only then let the watch change the state."""
    catalogue, event = state.catalogue, events.head[output.event]
    sample, keys, values = buffers.samples.head[n], buffers.samples.keys[n], buffers.samples.values[n]
    user, item = users.claim_user(state.users, output.user), claim_item(catalogue, output.item)
    _fill_head(sample, output, event, catalogue.items[item])
    featurise.load_history(state, user, sample.chosen, output.playback)
    random = mix(buffers.seed, mix(output.identity, event.ts))
    if random & 1:  # A request may come with or without its context, so half of the samples go without.
        featurise_query(state, user, events, output.event, sample.chosen, keys, values)
        _put_context(state, output, buffers.contexts, keys, values)
    else:
        featurise_query(state, user, buffers.blank_event, 0, sample.chosen, keys, values)
    featurise.featurise_stored_item(state, item, keys)
    _put_negative(state, draw(buffers.seed, random), sample, keys[state.places.negative :])

    if output.kind == PLAYED and not output.hidden:
        entry = users.add_entry(state.users, user, users.WATCHES)
        users.set_item(entry, output.item, output.scene, catalogue.tokens[item], catalogue.numbers[item])
        entry.ts, entry.playback = event.ts, output.playback
        entry.watches, entry.dwell = output.sample != 0, dwell_of(output.seconds)
    sample.popularity = _update_popularity(state, item, output, np.float64(sample.emphasis), buffers.parts)


@inner
def _fill_head(sample: Record, output: Record, event: Record, item: Record) -> None:
    sample.ts, sample.at, sample.user, sample.repeat = event.ts, event.now, output.user, output.kind == REWEIGHTED
    # The features are those of the moment when the user chose, which is that of the impression if there was one.
    sample.chosen = output.ts if output.sample or sample.repeat else event.ts
    sample.item_age = (sample.chosen - (item.published or item.arrived)) / SECOND
    gain = action_factor(output.action_weight) * (not output.hidden)
    gain -= action_factor(output.earlier_action_weight) * (sample.repeat and not output.earlier_hidden)
    sample.event, sample.busy = output.event, output.busy
    sample.emphasis = gain * (output.scene_weight * output.damping) * output.weight


@inner
def _put_context(state: FeatureState, output: Record, contexts: Contexts, keys: Array, values: Array) -> None:
    """A watch has the context of its impression. The watch's own attributes only fill the gaps."""
    at, start = state.places.event, state.places.profile - state.places.event.user_keys
    keys[start + at.context_keys] = output.scene
    tokens = keys[start + at.context_keys + 1 : start + at.query_keys]
    numbers = values[at.context_values - at.user_values : at.values - at.user_values]
    featurise.overlay(tokens, contexts.keys[output.entry], state.first_slots, at.context_keys + 1, tokens)
    featurise.overlay_numbers(numbers, contexts.values[output.entry], numbers)


@inner
def _put_negative(state: FeatureState, random: float, sample: Record, keys: Array) -> None:
    """Draw the uniform negative, by a `random` number in [0, 1)."""
    items = state.catalogue.keys.meta[0].count
    row = int(random * items)
    featurise.featurise_stored_item(state, row, keys)
    sample.catalogue, sample.negative_popularity = items, popularity_of(state.catalogue, row)


@inner
def _update_popularity(state: FeatureState, item: int, output: Record, emphasis: float, parts: Array) -> float:
    """Count the watch. Returns the item's popularity before it."""
    catalogue = state.catalogue
    mixture, activity, items = catalogue.mixture[0], catalogue.activity[item], catalogue.keys.meta[0].count
    if output.kind == PLAYED and output.damping == 1:
        attention = factors.attention(state.counters, output.position, output.scene)
        own_impression = output.scene_weight * attention * (output.sample != 0)
        own_arrival = catalogue.items[item].arrived >= min(output.ts, mixture.clock)
        before = popularity.learn(mixture, activity, items, own_impression, own_arrival, output.ts, parts)
    else:
        before = popularity_of(catalogue, item)
    if emphasis < 0:
        popularity.retract(mixture, activity, -emphasis, output.ts)
    else:
        popularity.add(mixture, activity, popularity.WATCHED, emphasis)
    return before
