"""Applies the join's outputs to the feature store, in order.

Each sample is featurised before its own output changes the state, so its features are correct for that point in time.
"""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import mix
from nextwatch.core.jit import Array, Record, inner, kernel, prefetch
from nextwatch.core.keyed import find, prefetch_slot
from nextwatch.core.rows import Rows
from nextwatch.core.settings import LONG_VIDEO
from nextwatch.stream.features import attributes, counters, factors, outcomes, popularity, users
from nextwatch.stream.features.catalogue import claim_item
from nextwatch.stream.features.counters import Engagement, dwell_of
from nextwatch.stream.features.featurise import FeatureState, load_history
from nextwatch.stream.features.item_features import counter_keys
from nextwatch.stream.features.ranker_features import featurise_pair
from nextwatch.stream.features.tower_features import featurise_query
from nextwatch.stream.features.watches import WatchBuffers, record_watch
from nextwatch.stream.join.output import (
    CLOSED,
    CORRECTED,
    FORGOTTEN,
    HIDDEN,
    NOTED,
    PLAYED,
    PROGRESSED,
    REWEIGHTED,
    SHOWN,
)
from nextwatch.stream.sampling.sampler import action_factor
from nextwatch.stream.schema import DURATION


class Shown(NamedTuple):
    """The features of new impressions."""

    samples: Rows  # one for each SHOWN
    queries: Rows  # the user tower's inputs. The impressions of one request share a row.
    query_of: Array  # for each sample, its row of `queries`


class _Loaded(NamedTuple):
    """Whose history was loaded last. The impressions of one request follow each other, and can share it."""

    user: int
    ts: int
    playback: int
    impressions: int  # the length of the user's history of impressions; it differs if entries have been dropped since


_NOBODY = _Loaded(0, 0, 0, 0)


@kernel
def record_outputs(
    state: FeatureState, outputs: Array, events: Rows, shown: Shown, buffers: WatchBuffers, notes: Array
) -> None:
    impressions, watches, last = 0, 0, _NOBODY
    for n, output in enumerate(outputs):
        now = events.head[output.event].now
        _prefetch(state, outputs, n)
        popularity.advance(state.catalogue.mixture[0], now)
        if state.mixture[0].clock != now:
            state.mixture[0] = state.catalogue.mixture[0]
        if output.kind == SHOWN:
            last = _record_impression(state, output, events, shown, impressions, last, notes)
            impressions += 1
        elif output.kind in (PLAYED, REWEIGHTED):
            attributes.update_item(state, events, output.event)
            record_watch(state, output, events, buffers, watches)
            watches, last = watches + 1, _NOBODY
        elif output.kind == PROGRESSED:
            user, last = users.claim_user(state.users, output.user), _NOBODY
            users.set_dwell(state.users, user, output.playback, dwell_of(output.seconds))
        elif output.kind in (CLOSED, CORRECTED) and not output.unheard:
            _count_outcome(state, output, notes[output.entry], now)
        elif output.kind == HIDDEN:
            users.hide(state.users, users.claim_user(state.users, output.user), output.item)
            last = _NOBODY
        elif output.kind == NOTED:
            attributes.update_item(state, events, output.event)
            attributes.update_user(state, events, output.event)
            event = events.head[output.event]
            if event.merge_from:
                users.merge(state.users, event.merge_from, state.users, event.merge_into, state.histories)
            if event.merge_from or events.keys[output.event, state.places.event.query_keys]:
                last = _NOBODY
        elif output.kind == FORGOTTEN:
            users.forget(state.users, output.user)
            notice = buffers.samples.head[watches]
            notice.forget, notice.user, notice.at, notice.event = True, output.user, now, output.event
            watches, last = watches + 1, _NOBODY


@inner
def _prefetch(state: FeatureState, outputs: Array, n: int) -> None:
    """Start to load what the next outputs will need: first the hash slots, then the rows, then the user's history."""
    end = len(outputs) - 1
    far, near, following = outputs[min(n + 6, end)], outputs[min(n + 4, end)], outputs[min(n + 2, end)]
    if far.kind != NOTED:
        prefetch_slot(state.users.keys, far.user)
        prefetch_slot(state.catalogue.keys, far.item)
        prefetch_slot(state.counters.keys, far.item)
        prefetch_slot(state.counters.keys, mix(far.item, far.scene))
    if near.kind != NOTED:
        item = find(state.catalogue.keys, near.item)
        prefetch(state.catalogue.tokens, item)
        prefetch(state.catalogue.activity, item)
        prefetch(state.users.heads, find(state.users.keys, near.user))
        prefetch(state.counters.sums, find(state.counters.keys, near.item))
        prefetch(state.counters.sums, find(state.counters.keys, mix(near.item, near.scene)))
    if following.kind in (SHOWN, PLAYED) and following.user != outputs[n].user:
        users.prefetch_histories(state.users, find(state.users.keys, following.user))


@inner
def _record_impression(
    state: FeatureState, output: Record, events: Rows, to: Shown, n: int, last: _Loaded, notes: Array
) -> _Loaded:
    """Fill sample `n`, then add the impression to the user's history and the item's popularity."""
    catalogue, out, sample = state.catalogue, to.samples, to.samples.head[n]
    user, item = users.claim_user(state.users, output.user), claim_item(catalogue, output.item)
    length = state.users.heads[user].length[users.IMPRESSIONS]
    same_history = last == (output.user, output.ts, output.playback, length)
    if not same_history:
        load_history(state, user, output.ts, output.playback)
    own_watch = 1.0 * (output.watched and not output.hidden) * output.damping * action_factor(output.action_weight)
    own_watch *= output.scene_weight
    keys, values = out.keys[n], out.values[n]
    estimate = featurise_pair(state, user, item, events, output.event, output.ts, own_watch, keys, values)
    sample.number, sample.event, sample.user, sample.ts = output.sample, output.event, output.user, output.ts
    sample.thinning, sample.thinned = output.thinning, output.thinned
    sample.position, attention = output.position, factors.attention(state.counters, output.position, output.scene)
    if same_history and _same_context(state, out, n):
        to.query_of[n] = to.query_of[n - 1]
    else:
        query = to.query_of[n] = to.query_of[n - 1] + 1 if n else 0
        featurise_query(state, user, events, output.event, output.ts, to.queries.keys[query], to.queries.values[query])

    entry = users.add_entry(state.users, user, users.IMPRESSIONS)
    users.set_item(entry, output.item, output.scene, out.keys[n, 1:], out.values[n])
    entry.ts, entry.playback, entry.attention = output.ts, 0, estimate.earlier_attention + attention
    entry.watches = 0.0 if output.unheard else min(estimate.chance * attention, 1.0)
    entry.dwell = entry.watches * estimate.dwell_per_watch
    note = notes[output.entry]
    note.affinity, note.earlier_attention = estimate.affinity, estimate.earlier_attention
    exposure = output.scene_weight * output.damping * attention
    popularity.add(catalogue.mixture[0], catalogue.activity[item], popularity.SHOWN, exposure)
    return _Loaded(output.user, output.ts, np.int64(output.playback), length + 1)  # type: ignore[arg-type]


@inner
def _same_context(state: FeatureState, samples: Rows, n: int) -> bool:
    """Whether sample `n` has the profile and the context of the one before it."""
    for slot in range(state.places.profile, state.places.history):
        if samples.keys[n, slot] != samples.keys[n - 1, slot]:
            return False
    for slot in range(state.places.event.user_values, state.places.event.values):
        value, before = samples.values[n, slot], samples.values[n - 1, slot]
        if value != before and not (np.isnan(value) and np.isnan(before)):
            return False
    return True


@inner
def _count_outcome(state: FeatureState, output: Record, note: Record, now: int) -> None:
    """Add a closed impression to its counters, or the change that a late correction makes."""
    shown, watches, dwell = 1.0 * output.damping, 1.0 * output.watched, dwell_of(output.seconds)
    if output.kind == CORRECTED:
        shown, watches, dwell = 0.0, watches - output.earlier_watched, dwell - dwell_of(output.earlier_seconds)
    actual = Engagement(watches * output.damping, dwell * output.damping)
    baseline, item = counters.baseline_in(state.counters, output.scene), find(state.catalogue.keys, output.item)
    in_position = counters.scaled(baseline, factors.attention(state.counters, output.position, output.scene))
    if item >= 0:
        tokens, duration = state.catalogue.tokens[item], state.catalogue.numbers[item, DURATION]
        output.long = duration >= LONG_VIDEO
        outcomes.count(state, output, tokens, actual, in_position, now)
        for key in counter_keys(output.item, tokens, duration, output.scene):
            counters.count(state.counters, key, now, shown, actual, in_position)
        if note.affinity:  # An impression from before an upgrade has no note.
            age = factors.age_of(output.ts, state.catalogue.items[item].published, state.catalogue.items[item].arrived)
            cells = factors.cells(output.scene, output.position, age, output.item, tokens, note.earlier_attention)
            factors.count(state.counters, cells, note.affinity, now, shown, actual.watches)
    for key in (counters.SITE, counters.scene_key(output.scene)):
        counters.count(state.counters, key, now, shown, actual, baseline)
