"""The four steps from requests to pages: filter, retrieve, score and shape. None changes the model."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.index_updater.search import Found
from nextwatch.models.ranking.first_pass import FirstPass
from nextwatch.serving.exploration import Explorer
from nextwatch.serving.filters import Eligible, Filters
from nextwatch.serving.follower import Servable
from nextwatch.serving.objectives import weighed
from nextwatch.serving.plan import Plan
from nextwatch.serving.shaping import Page, Scored, boosted, is_long, shortlisted
from nextwatch.stream.features.store import GivenWatches


class Batch(NamedTuple):
    """Requests that are answered together. Each is one user with a plan, and their plans may differ."""

    plans: Sequence[Plan]
    events: Rows  # each one's user and context
    watches: GivenWatches
    vectors: Array  # `Towers.query_vectors`

    def one(self, i: int) -> Batch:
        which = np.array([i])
        return Batch([self.plans[i]], self.events.take(which), self.watches.take(which), self.vectors[which])


class Steps:
    """Each step takes and gives a list with an entry for each request of a batch.

    The filter comes first, and the index applies it as it searches, so a narrow one still leaves a full page.
    """

    def __init__(self, served: Servable, filters: Filters) -> None:
        self._features, self._model, self._filters = served.features, served.model, filters
        self.explorer = Explorer(served.features, served.model.towers, served.config.seed)
        self._first_pass = FirstPass(served.model.ranker)

    def batch(self, users: Array, plans: Sequence[Plan]) -> Batch:
        contexts = [self._features.schema.blank_events(0), *(plan.context for plan in plans)]
        events = Rows(*(np.concatenate(x, dtype=x[0].dtype, casting="no") for x in zip(*contexts, strict=True)))
        events.head["user"] = users
        watches = GivenWatches.of([plan.watches for plan in plans], [plan.replaces_watches for plan in plans])
        return Batch(plans, events, watches, self._model.towers.query_vectors(self._features.queries(events, watches)))

    def recommend(self, batch: Batch) -> list[Scored]:
        eligible = self.filter(batch)
        found = self.retrieve(batch, eligible)
        scored = self.score(batch, found)
        return self._rescored(batch, self.shape(batch, eligible, scored))

    def candidates(self, batch: Batch) -> list[Found]:
        """The first two steps alone."""
        found = self._rescored(batch, self.retrieve(batch, self.filter(batch)))
        return [Found(*(x[np.argsort(-one.scores, kind="stable")] for x in one)) for one in found]

    def _rescored[T: (Found, Scored)](self, batch: Batch, lists: Sequence[T]) -> list[T]:
        """The index only nominates. The scores that are given come from the version that answers."""
        rows, request_of, spans = _joined(lists)
        scores = self._model.indexer.scores(batch.vectors[request_of, 0], rows)
        return [one._replace(scores=scores[span]) for one, span in zip(lists, spans, strict=True)]

    def filter(self, batch: Batch) -> list[Eligible]:
        """What each plan allows, less what its user has hidden or watched."""
        watched = np.array([not plan.include_watched for plan in batch.plans], bool)
        excluded = self._features.excluded(batch.events.head["user"], watched)
        return [plan.eligible.without(rows) for plan, rows in zip(batch.plans, excluded, strict=True)]

    def retrieve(self, batch: Batch, eligible: Sequence[Eligible]) -> list[Found]:
        """The best eligible items by the towers, then the best of each boost, then some to explore."""
        searches, found = defaultdict(list), dict[int, Found]()
        for i, (plan, one) in enumerate(zip(batch.plans, eligible, strict=True)):
            searches[id(plan), id(one.allowed), i if one.excludes_many else None, _spare(one)].append(i)
        for which in searches.values():  # These differ only in a few excluded items, so they share their searches.
            plan, queries, users = batch.plans[which[0]], batch.vectors[which, 0], batch.events.head["user"][which]
            sets = [eligible[i].masked(len(self._features.catalogue)) for i in which]
            best = self._search(queries, plan.candidates, sets)
            for mask, factor in plan.boosts:
                if factor > 1:
                    allowed = sets[0].among(mask).allowed
                    more = self._search(queries, plan.candidates, [one._replace(allowed=allowed) for one in sets])
                    best = list(map(_extended, best, more, strict=True))
            if plan.exploration:
                others = [one.without(taken.rows) for one, taken in zip(sets, best, strict=True)]
                more = self.explorer.candidates(queries, users, others, plan.exploration)
                best = [Found(*map(np.concatenate, zip(*pair, strict=True))) for pair in zip(best, more, strict=True)]
            found.update(zip(which, best, strict=True))
        return [found[i] for i in range(len(eligible))]

    def _search(self, queries: Array, k: int, eligible: Sequence[Eligible]) -> list[Found]:
        """All of `eligible` have the same mask and `_spare`."""
        depth, results = k + _spare(eligible[0]), []
        found = self._model.indexer.index.search(queries, depth, eligible[0].allowed)
        for scores, rows, one in zip(*found, eligible, strict=True):
            kept = np.flatnonzero(one.has(rows))[:k]
            results.append(Found(scores[kept], rows[kept]))
        return results

    def score(self, batch: Batch, found: Sequence[Found]) -> list[Scored]:
        """The ranker's predictions, and what they are worth with boosts and with the bonus of exploration."""
        trained = self._model.ranker.samples
        found = found if trained else self._rescored(batch, found)
        rows, request_of, spans = _joined(found)
        scores = np.concatenate([np.zeros(0, np.float32), *(one.scores for one in found)])
        events = batch.events.take(request_of)
        events.head["item"] = self._features.catalogue.table.owners[rows]
        pairs = self._featurised(events, batch.vectors, request_of, batch.watches.take(request_of))
        worths = np.array([plan.objectives.worths for plan in batch.plans], np.float32)
        factors, bonuses = np.ones(len(rows)), np.array([x.exploration for x in batch.plans], np.float32)[request_of]
        if bonuses.any():
            bonuses = self.explorer.bonuses(events.head["user"].copy(), rows, bonuses)
        for plan, span in zip(batch.plans, spans, strict=True):
            for mask, factor in plan.boosts:
                factors[span][mask[rows[span]]] *= factor

        def valued(which: Array, predictions: Array) -> Scored:
            each = worths.reshape(-1, len(predictions))[request_of[which]].T
            values = boosted(weighed(each, predictions), factors[which])
            priorities = np.nan_to_num(values) if trained else scores[which] + np.log(factors[which])
            optimistic = priorities + np.abs(priorities) * bonuses[which]
            return Scored(rows[which], scores[which], predictions.T, values, priorities, optimistic)

        which = self._shortlist(batch.plans, spans, pairs, valued)
        scored = valued(which, self._predicted(pairs.take(which)))
        return [scored.take(slice(*which.searchsorted([span.start, span.stop]))) for span in spans]

    def _shortlist(
        self, plans: Sequence[Plan], spans: list[slice], pairs: Rows, valued: Callable[[Array, Array], Scored]
    ) -> Array:
        """Which pairs to rank in full: of a request that has many, those that do best in a first pass."""
        ranker, kept = self._model.ranker, np.ones(pairs.size, bool)
        long = [(plan, span) for plan, span in zip(plans, spans, strict=True) if is_long(plan, span.stop - span.start)]
        if long and ranker.samples and not ranker.settings.module:
            predictions = self._first_pass.predict(pairs, np.array([[span.start, span.stop] for _, span in long]))
            rough = valued(np.arange(pairs.size), predictions)
            for plan, span in long:
                kept[span] = shortlisted(plan.k, rough.priorities[span], rough.optimistic[span])
        return np.flatnonzero(kept)

    def predict(self, events: Rows, vectors: Array, query_of: Array) -> Array:
        """For pairs of a user and an item, whose `Towers.query_vectors` are `vectors[query_of]`."""
        return self._predicted(self._featurised(events, vectors, query_of))

    def _featurised(self, events: Rows, vectors: Array, query_of: Array, watches: GivenWatches | None = None) -> Rows:
        return self._model.with_tower_scores(self._features.pairs(events, watches), vectors, query_of)

    def _predicted(self, pairs: Rows) -> Array:
        """`Ranker.predict`, or NaN if the ranker is untrained."""
        ranker = self._model.ranker
        return ranker.predict(pairs) if ranker.samples else np.full((ranker.settings.outputs, pairs.size), np.nan, "f")

    def shape(self, batch: Batch, eligible: Sequence[Eligible], scored: Sequence[Scored]) -> list[Scored]:
        """Each request's page. While `max_per` leaves one short, more is retrieved from the values that have room."""
        pages = []
        for i, (plan, left, candidates) in enumerate(zip(batch.plans, eligible, scored, strict=True)):
            page = Page(plan, self._features.catalogue)
            page.fill(candidates)
            while page.size < plan.k and len(candidates.rows) >= plan.candidates:
                left, request = left.without(candidates.rows), batch.one(i)
                for name, values in page.exhausted().items():
                    left = left.among(~self._filters.having(name, values))
                [candidates] = self.score(request, self.retrieve(request, [left]))
                page.fill(candidates)
            pages.append(page.items())
        return pages


def _joined(lists: Sequence[Found | Scored]) -> tuple[Array, Array, list[slice]]:
    """The rows of all these lists, the list of each row, and where each list is among the rows."""
    sizes = [len(one.rows) for one in lists]
    spans = itertools.starmap(slice, itertools.pairwise(itertools.accumulate(sizes, initial=0)))
    rows = np.concatenate([np.zeros(0, np.int64), *(one.rows for one in lists)])
    return rows, np.repeat(np.arange(len(lists)), sizes), list(spans)


def _spare(eligible: Eligible) -> int:
    """How many more items to search for, as some may be excluded. It is rounded up, so that requests share searches."""
    return 32 * max(math.ceil(len(eligible.excluded) / 32), 1)


def _extended(found: Found, more: Found) -> Found:
    new = Eligible(None, found.rows).has(more.rows)
    return Found(np.concatenate([found.scores, more.scores[new]]), np.concatenate([found.rows, more.rows[new]]))
