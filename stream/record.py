"""Walks through the facts: takes each sample's features at its moment, then lets the fact change what is known."""

from typing import NamedTuple

import numpy as np

from nextwatch.core.hashing import draw, mix
from nextwatch.core.jit import Array, Record, inner, kernel, prefetch
from nextwatch.core.keyed import find, foresee, release
from nextwatch.core.rows import Rows
from nextwatch.core.settings import SECOND
from nextwatch.stream import popularity
from nextwatch.stream.catalogue import stock
from nextwatch.stream.clock import supersedes
from nextwatch.stream.counters import Usual, count, dwell_of
from nextwatch.stream.describe import (
    SITE,
    World,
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
from nextwatch.stream.facts import BOOSTED, CLOSED, CORRECTED, FORGOTTEN, NOTED, PLAYED, PROGRESSED, SHOWN
from nextwatch.stream.join import Contexts
from nextwatch.stream.schema import CHANNEL, DURATION, FIRST_TAG, NO, UNSAID
from nextwatch.stream.users import IMPRESSIONS, SEARCHES, WATCHES, add_step, enrol, erase, foresee_trails, set_dwell


class Output(NamedTuple):
    impressions: Rows  # one for each SHOWN
    watches: Rows  # one for each PLAYED, BOOSTED and forgotten user; watches with no emphasis are to be dropped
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
def record_facts(world: World, facts: Array, events: Rows, contexts: Contexts, out: Output, seed: int) -> None:
    impressions = watches = 0
    page = _NO_PAGE
    for n, fact in enumerate(facts):
        _foresee(world, facts, n)
        popularity.advance(world.catalogue.mixture[0], events.head[fact.event].now)
        if fact.kind == SHOWN:
            page = _shown(world, fact, events, out.impressions, impressions, page)
            impressions += 1
        elif fact.kind in (PLAYED, BOOSTED):
            _watched(world, fact, events, contexts, out, watches, seed)
            watches, page = watches + 1, _NO_PAGE
        elif fact.kind == PROGRESSED:
            set_dwell(world.users, enrol(world.users, fact.user), fact.playback, dwell_of(fact.seconds))
            page = _NO_PAGE
        elif fact.kind in (CLOSED, CORRECTED) and not fact.unheard:
            _count_outcome(world, fact, events.head[fact.event].now)
        elif fact.kind == NOTED:
            _note_item(world, events, fact.event)
            _note_user(world, events, fact.event)
        elif fact.kind == FORGOTTEN:
            user = find(world.users.keys, fact.user)
            if user >= 0:
                erase(world.users, user)
                release(world.users.keys, user)
            notice = out.watches.head[watches]
            notice.forget, notice.user, notice.at = True, fact.user, events.head[fact.event].now
            watches, page = watches + 1, _NO_PAGE


@inner
def _foresee(world: World, facts: Array, n: int) -> None:
    """Start to load what the next facts will need: first the slots, then the rows, then the user's trails."""
    far, near, following = (
        facts[min(n + 6, len(facts) - 1)],
        facts[min(n + 4, len(facts) - 1)],
        facts[min(n + 2, len(facts) - 1)],
    )
    if far.kind != NOTED:
        foresee(world.users.keys, far.user)
        foresee(world.catalogue.keys, far.item)
        foresee(world.counters.keys, far.item)
        foresee(world.counters.keys, mix(far.item, far.scene))
    if near.kind != NOTED:
        item = find(world.catalogue.keys, near.item)
        prefetch(world.catalogue.tokens, item)
        prefetch(world.catalogue.heat, item)
        prefetch(world.users.people, find(world.users.keys, near.user))
        prefetch(world.counters.tallies, find(world.counters.keys, near.item))
        prefetch(world.counters.tallies, find(world.counters.keys, mix(near.item, near.scene)))
    if following.kind in (SHOWN, PLAYED) and following.user != facts[n].user:
        foresee_trails(world.users, find(world.users.keys, following.user))


@inner
def action_weight(boost: float) -> float:
    return 1.0 if boost < 0 else boost


@inner
def _shown(world: World, fact: Record, events: Rows, out: Rows, n: int, page: _Page) -> _Page:
    user, item = enrol(world.users, fact.user), stock(world.catalogue, fact.item)
    shown = world.users.people[user].length[IMPRESSIONS]
    if page != _Page(fact.user, fact.ts, np.int64(fact.playback), np.int64(shown)):  # type: ignore[arg-type]
        recall(world, user, fact.ts, fact.playback)
    usual = describe_pair(world, user, item, events, fact.event, fact.ts, out.keys[n], out.values[n])
    sample = out.head[n]
    sample.number, sample.event, sample.user, sample.ts = fact.sample, fact.event, fact.user, fact.ts
    usual = Usual(0.0, 0.0) if fact.unheard else usual
    _fill(add_step(world.users, user, IMPRESSIONS), fact, fact.ts, 0, out.keys[n, 1:], out.values[n], usual)
    popularity.warm(world.catalogue.mixture[0], world.catalogue.heat[item], popularity.SHOWN, _exposure(fact))
    return _Page(fact.user, fact.ts, np.int64(fact.playback), shown + 1)  # type: ignore[arg-type]


@inner
def _exposure(fact: Record) -> float:
    return fact.favour * fact.damping  # type: ignore[no-any-return]


@inner
def _watched(world: World, fact: Record, events: Rows, contexts: Contexts, out: Output, n: int, seed: int) -> None:
    catalogue, event = world.catalogue, events.head[fact.event]
    mixture, sample, keys = catalogue.mixture[0], out.watches.head[n], out.watches.keys[n]
    _note_item(world, events, fact.event)
    user, item = enrol(world.users, fact.user), stock(catalogue, fact.item)
    items, heat = catalogue.keys.meta[0].count, catalogue.heat[item]
    # Features are those of the moment of choice: the impression's, if there is one.
    ts = fact.ts if fact.sample or fact.kind == BOOSTED else event.ts
    recall(world, user, ts, fact.playback)
    # A request may come with or without its context, so half the samples go without.
    lot = mix(seed, mix(fact.identity, event.ts))
    if lot & 1:
        describe_query(world, user, events, fact.event, ts, keys, out.watches.values[n])
        _put_context(world, fact, contexts, keys, out.watches.values[n])
    else:
        describe_query(world, user, out.silence, 0, ts, keys, out.watches.values[n])
    rival = int(draw(seed, lot) * items)
    describe_item(world, fact.item, catalogue.tokens[item], catalogue.numbers[item], keys)
    rival_key = catalogue.keys.owners[rival].key
    describe_item(world, rival_key, catalogue.tokens[rival], catalogue.numbers[rival], keys[world.places.rival :])

    gain = action_weight(fact.boost) - (action_weight(fact.earlier_boost) if fact.kind == BOOSTED else 0)
    sample.ts, sample.at, sample.user, sample.catalogue = event.ts, event.now, fact.user, items
    born = catalogue.items[item].published or catalogue.items[item].arrived
    sample.chosen, sample.repeat, sample.item_age = ts, fact.kind == BOOSTED, (ts - born) / SECOND
    sample.emphasis = gain * _exposure(fact) * fact.weight
    sample.rival_popularity = popularity.chance(mixture, catalogue.heat[rival], items)
    if fact.kind == PLAYED:
        usual = Usual(np.float64(fact.sample != 0), dwell_of(fact.seconds))
        step = add_step(world.users, user, WATCHES)
        _fill(step, fact, event.ts, fact.playback, keys[1:], catalogue.numbers[item], usual)
    if fact.kind == PLAYED and fact.damping == 1:
        sample.popularity = popularity.learn(mixture, heat, items, fact.favour * (fact.sample != 0), fact.ts, out.parts)
    else:
        sample.popularity = popularity.chance(mixture, heat, items)
    if sample.emphasis < 0:
        popularity.take_back(mixture, heat, -np.float64(sample.emphasis), fact.ts)
    else:
        popularity.warm(mixture, heat, popularity.WATCHED, np.float64(sample.emphasis))


@inner
def _put_context(world: World, fact: Record, contexts: Contexts, keys: Array, values: Array) -> None:
    """A watch has the context of its impression. What the watch itself says only fills the gaps."""
    at, start = world.places.event, world.places.profile - world.places.event.user_keys
    keys[start + at.context_keys] = fact.scene
    tokens = keys[start + at.context_keys + 1 : start + at.query_keys]
    numbers = values[at.context_values - at.user_values : at.values - at.user_values]
    overlay(tokens, contexts.keys[fact.context], world.leads, at.context_keys + 1, tokens)
    overlay_numbers(numbers, contexts.values[fact.context], numbers)


@inner
def _fill(step: Record, fact: Record, ts: int, playback: int, tokens: Array, numbers: Array, worth: Usual) -> None:
    step.ts, step.key, step.playback, step.scene = ts, fact.item, playback, fact.scene
    step.channel, step.topic, step.duration = tokens[CHANNEL], tokens[FIRST_TAG], numbers[DURATION]
    step.share, step.dwell = worth


@inner
def _count_outcome(world: World, fact: Record, now: int) -> None:
    shown, outcome = 1.0, Usual(np.float64(fact.watched), dwell_of(fact.seconds))
    if fact.kind == CORRECTED:
        shown, outcome = (
            0.0,
            Usual(outcome.watches - fact.earlier_watched, outcome.dwell - dwell_of(fact.earlier_seconds)),
        )
    shown, outcome = shown * fact.damping, Usual(outcome.watches * fact.damping, outcome.dwell * fact.damping)
    usual, item = usual_in(world.counters, fact.scene), find(world.catalogue.keys, fact.item)
    if item >= 0:
        for key in counter_keys(
            fact.item, world.catalogue.tokens[item], world.catalogue.numbers[item, DURATION], fact.scene
        ):
            count(world.counters, key, now, shown, outcome, usual)
    for key in (SITE, scene_key(fact.scene)):
        count(world.counters, key, now, shown, outcome, usual)


@inner
def _note_item(world: World, events: Rows, i: int) -> None:
    event, catalogue = events.head[i], world.catalogue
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
        if _merge(world, events, i, 0, 0, catalogue.tokens[row], catalogue.numbers[row], newer):
            item.updated = event.ts


@inner
def _note_user(world: World, events: Rows, i: int) -> None:
    event, users, at = events.head[i], world.users, world.places.event
    if event.user:
        row = enrol(users, event.user)
        newer = supersedes(event, users.people[row].updated)
        if _merge(world, events, i, at.user_keys, at.user_values, users.tokens[row], users.numbers[row], newer):
            users.people[row].updated = event.ts
        for token in events.keys[i, at.query_keys :]:
            if token:
                step = add_step(users, row, SEARCHES)
                step.ts, step.key = event.ts, token


@inner
def _merge(
    world: World, events: Rows, i: int, first_key: int, first_value: int, tokens: Array, numbers: Array, newer: bool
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
        overlay(tokens, said_tokens, world.leads, first_key, tokens)
        overlay_numbers(numbers, said_numbers, numbers)
    elif said:
        overlay(said_tokens, tokens, world.leads, first_key, tokens)
        overlay_numbers(said_numbers, numbers, numbers)
    return said and newer
