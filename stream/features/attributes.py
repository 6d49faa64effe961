"""Stores the attributes that events give of items and users. The newest event wins, in whatever order they arrive."""

import numpy as np

from nextwatch.core.jit import Array, inner
from nextwatch.core.rows import Rows
from nextwatch.stream.features.catalogue import claim_item
from nextwatch.stream.features.featurise import FeatureState, overlay, overlay_numbers
from nextwatch.stream.features.users import SEARCHES, add_entry, claim_user
from nextwatch.stream.schema import DELETED, LISTED, UNSET, YES
from nextwatch.stream.screening.clock import supersedes


@inner
def update_item(state: FeatureState, events: Rows, i: int) -> None:
    event, catalogue = events.head[i], state.catalogue
    if event.item:
        row = claim_item(catalogue, event.item)
        item = catalogue.items[row]
        newer = supersedes(event, item.updated)
        if event.published and (newer or not item.published):
            item.published = event.published
        if event.available == LISTED:
            if item.deleted:  # The topic's order says that this came later, whatever its `ts`.
                item.withdrawn, item.deleted, item.decided = False, False, max(event.ts, item.decided)
        # A withdrawal stands even if it is dated in the future: to show what was withdrawn is the worse mistake.
        elif event.available != UNSET and (
            event.ts >= item.decided if item.withdrawn else supersedes(event, item.decided)
        ):
            item.deleted = event.available == DELETED and (item.deleted or not item.withdrawn)
            item.withdrawn, item.decided = event.available != YES, event.ts
        if _merge(state, events, i, 0, 0, catalogue.tokens[row], catalogue.numbers[row], newer):
            item.updated = event.ts


@inner
def update_user(state: FeatureState, events: Rows, i: int) -> None:
    event, users, at = events.head[i], state.users, state.places.event
    if event.user:
        row = claim_user(users, event.user)
        newer = supersedes(event, users.heads[row].updated)
        if _merge(state, events, i, at.user_keys, at.user_values, users.tokens[row], users.numbers[row], newer):
            users.heads[row].updated = event.ts
        for token in events.keys[i, at.query_keys :]:
            if token:
                entry = add_entry(users, row, SEARCHES)
                entry.ts, entry.key = event.ts, token


@inner
def _merge(
    state: FeatureState, events: Rows, i: int, key_start: int, start: int, tokens: Array, numbers: Array, newer: bool
) -> bool:
    """Take in the event's keys from `key_start` on, and its values from `start` on. An older event only fills gaps.

    Returns whether any newer attribute was taken.
    """
    given_tokens = events.keys[i, key_start : key_start + len(tokens)]
    given_numbers = events.values[i, start : start + len(numbers)]
    given = bool(given_tokens.any())
    for number in given_numbers:
        given |= not np.isnan(number)
    if given and newer:
        overlay(tokens, given_tokens, state.first_slots, key_start, tokens)
        overlay_numbers(numbers, given_numbers, numbers)
    elif given:
        overlay(given_tokens, tokens, state.first_slots, key_start, tokens)
        overlay_numbers(given_numbers, numbers, numbers)
    return given and newer
