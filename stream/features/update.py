"""Walks through the outputs: takes each sample's features at its moment, then lets the output change what is known."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, Record, inner, kernel, prefetch
from nextwatch.core.keyed import find, prefetch_slot, release
from nextwatch.core.rows import Rows
from nextwatch.core.settings import SECOND
from nextwatch.stream.features import popularity
from nextwatch.stream.features.catalogue import stock
from nextwatch.stream.features.counters import Usual, count, dwell_of
from nextwatch.stream.features.featurise import (
    SITE,
    FeatureState,
    counter_keys,
    describe_item,
    describe_pair,
    describe_query,
    overlay,
    overlay_numbers,
    recall,
    scene_key,
    usual_in,
)
from nextwatch.stream.features.users import (
    IMPRESSIONS,
    SEARCHES,
    WATCHES,
    add_step,
    enrol,
    erase,
    prefetch_histories,
    set_dwell,
)
from nextwatch.stream.join.join import Contexts
from nextwatch.stream.join.output import CLOSED, CORRECTED, FORGOTTEN, NOTED, PLAYED, PROGRESSED, REWEIGHTED, SHOWN
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, NO, UNSAID
from nextwatch.stream.screening.clock import supersedes


class Buffers(NamedTuple):
    impressions: Rows  # one for each SHOWN
    watches: Rows  # one for each PLAYED, REWEIGHTED and forgotten user; watches with no emphasis are to be dropped
    silence: Rows  # one event that says nothing
    parts: Array  # scratch space for the popularity mixture


class _Page(NamedTuple):
    """What was last recalled. The impressions of one page follow each other, and all have the same past."""

    user: int
    ts: int
    playback: int
    shown: int  # the length that the user's trail of impressions has, unless some of it has been dropped since


_NO_PAGE = _Page(0, 0, 0, 0)


@kernel
def record_outputs(
    state: FeatureState, outputs: Array, events: Rows, contexts: Contexts, out: Buffers, seed: int
) -> None:
    impressions = watches = 0
    page = _NO_PAGE
    for n, output in enumerate(outputs):
        _foresee(state, outputs, n)
        popularity.advance(state.catalogue.mixture[0], events.head[output.event].now)
        if output.kind == SHOWN:
            page = _shown(state, output, events, out.impressions, impressions, page)
            impressions += 1
        elif output.kind in (PLAYED, REWEIGHTED):
            _watched(state, output, events, contexts, out, watches, seed)
            watches, page = watches + 1, _NO_PAGE
        elif output.kind == PROGRESSED:
            set_dwell(state.users, enrol(state.users, output.user), output.playback, dwell_of(output.seconds))
            page = _NO_PAGE
        elif output.kind in (CLOSED, CORRECTED) and not output.unheard:
            _count_outcome(state, output, events.head[output.event].now)
        elif output.kind == NOTED:
            _note_item(state, events, output.event)
            _note_user(state, events, output.event)
        elif output.kind == FORGOTTEN:
            user = find(state.users.keys, output.user)
            if user >= 0:
                erase(state.users, user)
                release(state.users.keys, user)
            notice = out.watches.head[watches]
            notice.forget, notice.user, notice.at = True, output.user, events.head[output.event].now
            watches, page = watches + 1, _NO_PAGE


@inner
def _foresee(state: FeatureState, outputs: Array, n: int) -> None:
    """Start to load what the next outputs will need: first the slots, then the rows, then the user's trails."""
    far, near, following = (
        outputs[min(n + 6, len(outputs) - 1)],
        outputs[min(n + 4, len(outputs) - 1)],
        outputs[min(n + 2, len(outputs) - 1)],
    )
    if far.kind != NOTED:
        prefetch_slot(state.users.keys, far.user)
        prefetch_slot(state.catalogue.keys, far.item)
        prefetch_slot(state.counters.keys, far.item)
        prefetch_slot(state.counters.keys, mix(far.item, far.scene))
    if near.kind != NOTED:
        item = find(state.catalogue.keys, near.item)
        prefetch(state.catalogue.tokens, item)
        prefetch(state.catalogue.heat, item)
        prefetch(state.users.people, find(state.users.keys, near.user))
        prefetch(state.counters.tallies, find(state.counters.keys, near.item))
        prefetch(state.counters.tallies, find(state.counters.keys, mix(near.item, near.scene)))
    if following.kind in (SHOWN, PLAYED) and following.user != outputs[n].user:
        prefetch_histories(state.users, find(state.users.keys, following.user))


@inner
def weight_of(action_weight: float) -> float:
    return 1.0 if action_weight < 0 else action_weight


@inner
def _shown(state: FeatureState, output: Record, events: Rows, out: Rows, n: int, page: _Page) -> _Page:
    user, item = enrol(state.users, output.user), stock(state.catalogue, output.item)
    shown = state.users.people[user].length[IMPRESSIONS]
    if page != _Page(output.user, output.ts, np.int64(output.playback), np.int64(shown)):  # type: ignore[arg-type]
        recall(state, user, output.ts, output.playback)
    usual = describe_pair(state, user, item, events, output.event, output.ts, out.keys[n], out.values[n])
    sample = out.head[n]
    sample.number, sample.event, sample.user, sample.ts = output.sample, output.event, output.user, output.ts
    usual = Usual(0.0, 0.0) if output.unheard else usual
    _fill(add_step(state.users, user, IMPRESSIONS), output, output.ts, 0, out.keys[n, 1:], out.values[n], usual)
    popularity.warm(state.catalogue.mixture[0], state.catalogue.heat[item], popularity.SHOWN, _exposure(output))
    return _Page(output.user, output.ts, np.int64(output.playback), shown + 1)  # type: ignore[arg-type]


@inner
def _exposure(output: Record) -> float:
    return output.scene_weight * output.damping  # type: ignore[no-any-return]


@inner
def _watched(
    state: FeatureState, output: Record, events: Rows, contexts: Contexts, out: Buffers, n: int, seed: int
) -> None:
    catalogue, event = state.catalogue, events.head[output.event]
    mixture, sample, keys = catalogue.mixture[0], out.watches.head[n], out.watches.keys[n]
    _note_item(state, events, output.event)
    user, item = enrol(state.users, output.user), stock(catalogue, output.item)
    items, heat = catalogue.keys.meta[0].count, catalogue.heat[item]
    # Features are those of the moment of choice: the impression's, if there is one.
    ts = output.ts if output.sample or output.kind == REWEIGHTED else event.ts
    recall(state, user, ts, output.playback)
    # A request may come with or without its context, so half the samples go without.
    lot = mix(seed, mix(output.identity, event.ts))
    if lot & 1:
        describe_query(state, user, events, output.event, ts, keys, out.watches.values[n])
        _put_context(state, output, contexts, keys, out.watches.values[n])
    else:
        describe_query(state, user, out.silence, 0, ts, keys, out.watches.values[n])
    negative = int(draw(seed, lot) * items)
    describe_item(state, output.item, catalogue.tokens[item], catalogue.numbers[item], keys)
    negative_key = catalogue.keys.owners[negative].key
    describe_item(
        state, negative_key, catalogue.tokens[negative], catalogue.numbers[negative], keys[state.places.negative :]
    )

    gain = weight_of(output.action_weight) - (
        weight_of(output.earlier_action_weight) if output.kind == REWEIGHTED else 0
    )
    sample.ts, sample.at, sample.user, sample.catalogue = event.ts, event.now, output.user, items
    born = catalogue.items[item].published or catalogue.items[item].arrived
    sample.chosen, sample.repeat, sample.item_age = ts, output.kind == REWEIGHTED, (ts - born) / SECOND
    sample.emphasis = gain * _exposure(output) * output.weight
    sample.negative_popularity = popularity.chance(mixture, catalogue.heat[negative], items)
    if output.kind == PLAYED:
        usual = Usual(np.float64(output.sample != 0), dwell_of(output.seconds))
        step = add_step(state.users, user, WATCHES)
        _fill(step, output, event.ts, output.playback, keys[1:], catalogue.numbers[item], usual)
    if output.kind == PLAYED and output.damping == 1:
        sample.popularity = popularity.learn(
            mixture, heat, items, output.scene_weight * (output.sample != 0), output.ts, out.parts
        )
    else:
        sample.popularity = popularity.chance(mixture, heat, items)
    if sample.emphasis < 0:
        popularity.take_back(mixture, heat, -np.float64(sample.emphasis), output.ts)
    else:
        popularity.warm(mixture, heat, popularity.WATCHED, np.float64(sample.emphasis))


@inner
def _put_context(state: FeatureState, output: Record, contexts: Contexts, keys: Array, values: Array) -> None:
    """A watch has the context of its impression. What the watch itself says only fills the gaps."""
    at, start = state.places.event, state.places.profile - state.places.event.user_keys
    keys[start + at.context_keys] = output.scene
    tokens = keys[start + at.context_keys + 1 : start + at.query_keys]
    numbers = values[at.context_values - at.user_values : at.values - at.user_values]
    overlay(tokens, contexts.keys[output.context], state.leads, at.context_keys + 1, tokens)
    overlay_numbers(numbers, contexts.values[output.context], numbers)


@inner
def _fill(step: Record, output: Record, ts: int, playback: int, tokens: Array, numbers: Array, worth: Usual) -> None:
    step.ts, step.key, step.playback, step.scene = ts, output.item, playback, output.scene
    step.channel, step.topic, step.duration = tokens[CHANNEL], tokens[FIRST_TAG], numbers[DURATION]
    step.share, step.dwell = worth


@inner
def _count_outcome(state: FeatureState, output: Record, now: int) -> None:
    shown, outcome = 1.0, Usual(np.float64(output.watched), dwell_of(output.seconds))
    if output.kind == CORRECTED:
        shown, outcome = (
            0.0,
            Usual(outcome.watches - output.earlier_watched, outcome.dwell - dwell_of(output.earlier_seconds)),
        )
    shown, outcome = shown * output.damping, Usual(outcome.watches * output.damping, outcome.dwell * output.damping)
    usual, item = usual_in(state.counters, output.scene), find(state.catalogue.keys, output.item)
    if item >= 0:
        for key in counter_keys(
            output.item, state.catalogue.tokens[item], state.catalogue.numbers[item, DURATION], output.scene
        ):
            count(state.counters, key, now, shown, outcome, usual)
    for key in (SITE, scene_key(output.scene)):
        count(state.counters, key, now, shown, outcome, usual)


@inner
def _note_item(state: FeatureState, events: Rows, i: int) -> None:
    event, catalogue = events.head[i], state.catalogue
    if event.item:
        row = stock(catalogue, event.item)
        item = catalogue.items[row]
        newer = supersedes(event, item.updated)
        if event.published and (newer or not item.published):
            item.published = event.published
        # A withdrawal stands even if it is dated in the future: to show what was withdrawn is the worse mistake.
        if event.available != UNSAID and (
            event.ts >= item.decided if item.withdrawn else supersedes(event, item.decided)
        ):
            item.withdrawn, item.decided = event.available == NO, event.ts
        if _merge(state, events, i, 0, 0, catalogue.tokens[row], catalogue.numbers[row], newer):
            item.updated = event.ts


@inner
def _note_user(state: FeatureState, events: Rows, i: int) -> None:
    event, users, at = events.head[i], state.users, state.places.event
    if event.user:
        row = enrol(users, event.user)
        newer = supersedes(event, users.people[row].updated)
        if _merge(state, events, i, at.user_keys, at.user_values, users.tokens[row], users.numbers[row], newer):
            users.people[row].updated = event.ts
        for token in events.keys[i, at.query_keys :]:
            if token:
                step = add_step(users, row, SEARCHES)
                step.ts, step.key = event.ts, token


@inner
def _merge(
    state: FeatureState,
    events: Rows,
    i: int,
    first_key: int,
    first_value: int,
    tokens: Array,
    numbers: Array,
    newer: bool,
) -> bool:
    """Take in an event's attributes; an older event only fills gaps. Returns whether newer ones were taken."""
    said_tokens = events.keys[i, first_key : first_key + len(tokens)]
    said_numbers = events.values[i, first_value : first_value + len(numbers)]
    said = False
    for token in said_tokens:
        said |= token != 0
    for number in said_numbers:
        said |= not np.isnan(number)
    if said and newer:
        overlay(tokens, said_tokens, state.leads, first_key, tokens)
        overlay_numbers(numbers, said_numbers, numbers)
    elif said:
        overlay(said_tokens, tokens, state.leads, first_key, tokens)
        overlay_numbers(said_numbers, numbers, numbers)
    return said and newer
