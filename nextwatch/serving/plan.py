"""Resolves a request's options against one version of the model."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from nextwatch.core.errors import ConfigError, InputError
from nextwatch.core.jit import Array
from nextwatch.core.rows import Rows
from nextwatch.options import Feed, Form, RecommendOptions
from nextwatch.serving.exploration import strength_of
from nextwatch.serving.filters import Eligible, Filters, check_names
from nextwatch.serving.follower import Servable
from nextwatch.serving.objectives import Objectives
from nextwatch.stream.normalise.requests import RequestReader

PAGE_SIZE = 10
_PLANS_KEPT = 8  # Each may hold masks of the catalogue.
_NO_FEED, _NO_OPTIONS = Feed(), RecommendOptions()


class Plan(NamedTuple):
    """A request's options, with its feed's, in the terms of the catalogue. It holds for one version."""

    k: int
    candidates: int  # how many are retrieved
    context: Rows  # one event
    watches: Array  # the keys of `after` and `history`, newest first
    replaces_watches: bool  # they stand in for the user's own, and not before them
    eligible: Eligible
    include_watched: bool
    objectives: Objectives
    exploration: float
    boosts: list[tuple[Array, float]]  # a mask of the catalogue, and its factor
    max_per: dict[str, int]
    fields: list[str]
    explain: bool


class Planner:
    """Makes plans, and refuses options that name what the model does not have."""

    def __init__(self, served: Servable, reader: RequestReader) -> None:
        self._served, self._reader, self.filters = served, reader, Filters(served.features, reader)
        self._categories = [name for name, x in served.features.catalogue.kinds.items() if x in ("category", "list")]
        self.fields = [name for name, kind in served.features.catalogue.kinds.items() if kind != "vector"]
        self._plans: dict[str, Plan] = {}
        self._planned_at: tuple[int, ...] = ()

    def check_feeds(self) -> None:
        """It also indexes the attributes that they filter by, so that no request waits for that."""
        for name in self._served.config.feeds:
            try:
                self.plan(RecommendOptions(feed=name))
            except InputError as error:
                raise ConfigError(f"feeds.{name}: {error}") from None

    def page_size(self, options: RecommendOptions) -> int:
        return options.k or self._feed(options).k or PAGE_SIZE

    def plans(self, options: Sequence[Form]) -> list[Plan]:
        """Equal options get the same plan, also in the next calls while the model is the same."""
        served, distinct = self._served, {id(one): one for one in options}
        state = served.version, served.features.now, served.features.catalogue.table.tick, served.model.ranker.samples
        if state != self._planned_at or len(self._plans) > _PLANS_KEPT:
            self._planned_at, self._plans = state, {}
        names = {key: repr(one) for key, one in distinct.items()}  # 1 equals True, but they are different ids.
        for key, name in names.items():
            self._plans[name] = self._plans.get(name) or self.plan(distinct[key])
        return [self._plans[names[id(one)]] for one in options]

    def plan(self, options: Form) -> Plan:
        """Where both a feed and a call restrict the items, both hold. Otherwise the call adds to the feed, or wins."""
        call = _NO_OPTIONS.model_copy(update=dict(options))
        feed, config, catalogue = self._feed(call), self._served.config, self._served.features.catalogue

        def chosen(name: str) -> Any:
            return getattr(feed if getattr(call, name) is None else call, name)

        after, history = chosen("after"), chosen("history")
        playing, earlier = (self._reader.item_keys(ids) for ids in ([] if after is None else [after], history or []))
        if len(playing) and len(earlier) and earlier[-1] == playing[0]:
            earlier = earlier[:-1]
        include_watched = bool(chosen("include_watched")) and feed.include_watched is not False
        watches = np.concatenate([playing, earlier[::-1]])
        excluded = self._reader.item_keys(feed.exclude + call.exclude)
        eligible = Eligible(None, catalogue.rows(np.concatenate([excluded, playing if include_watched else watches])))
        for only in filter(None, (feed.only, call.only)):
            eligible = eligible.among(self.filters.mask(only))
        max_per = feed.max_per | {name: min(most, feed.max_per.get(name, most)) for name, most in call.max_per.items()}
        check_names("max_per", max_per, self._categories)
        fields = list(dict.fromkeys(feed.fields + call.fields))
        check_names("fields", fields, self.fields)
        exploration = config.serving.exploration * (chosen("explore") is not False)
        return Plan(
            k=(k := self.page_size(call)),
            candidates=max(k, config.serving.candidates),
            context=self._reader.context(feed.context | call.context),
            watches=watches,
            replaces_watches=history is not None,
            eligible=eligible.masked(len(catalogue)),
            include_watched=include_watched,
            objectives=Objectives(config, feed.objectives | call.objectives),
            exploration=strength_of(exploration, self._served.model.ranker.samples),
            boosts=[(self.filters.mask(boost.only, "boost.only"), boost.by) for boost in feed.boost + call.boost],
            max_per=max_per,
            fields=fields,
            explain=bool(chosen("explain")),
        )

    def _feed(self, options: RecommendOptions) -> Feed:
        if options.feed is None:
            return _NO_FEED
        check_names("feed", [options.feed], self._served.config.feeds)
        return self._served.config.feeds[options.feed]
