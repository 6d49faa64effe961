"""Makes one rank's state from a checkpoint that another number of ranks wrote.

What the ranks share, and what is only a running estimate, comes from one part. What belongs to users is picked from
every part and put together.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from nextwatch.core.jit import Array
from nextwatch.core.merging import joined
from nextwatch.core.state import State
from nextwatch.core.team import HOME_BITS, Team, home_of

_USERS, _SAMPLED = "pipeline.features.users", "pipeline._sampler._users"
_SEEN, _JOIN, _CURSOR = "pipeline._dedup._seen", "pipeline._join._entries", "pipeline._join._cursor"
_OUTAGE, _TRAFFIC = "pipeline.outage._state", "pipeline.waiting._traffic"
_WATCHES = "learner.towers._batcher._pending", "learner.towers._memory"
_WAITING = "pipeline.waiting._open", "pipeline.waiting._kept"
_PENDING, _REHEARSED = "learner.ranker._batcher._pending", "learner.ranker._memory"
_OF_USERS = (_USERS, _SAMPLED, _SEEN, _JOIN, _CURSOR, _OUTAGE, _TRAFFIC, *_WATCHES, *_WAITING, _PENDING, _REHEARSED)


def resharded(parts: Iterable[State], team: Team) -> State:
    """The parts are taken one at a time, so a rank never holds all users."""
    picked, state = [], {}
    for number, part in enumerate(parts):
        picked.append(_pick(part, team, leaders=number == 0))
        if number <= team.rank:
            state = {name: array for name, array in part.items() if not name.startswith(_OF_USERS)}
    _renumber_pages(picked)
    state |= _renumber_impressions(picked, team)
    state |= {name: joined(picked, name) for name in picked[0] if name not in state and picked[0][name].ndim}
    for table in (f"{_USERS}.table", _SAMPLED):
        meta = state[f"{table}.meta"] = state[f"{table}.meta"][[state[f"{table}.meta"]["tick"].argmax()]]
        meta["count"], meta["hand"] = len(state[f"{table}.owners"]), 0
    state[f"{_USERS}._pool"] = pool = state[f"{_USERS}._pool"][:1]
    pool["used"], pool["free"] = len(state[f"{_USERS}._older"]), 0
    orders = {_SEEN: "arrived", _PENDING: "at"} | dict.fromkeys(_WATCHES, "at") | dict.fromkeys(_WAITING, "number")
    for queue, field in orders.items():
        _take(state, queue, np.argsort(state[f"{queue}.0"][field], kind="stable"))
    _take(state, _REHEARSED, np.argsort(state[f"{_REHEARSED}.0"]))
    state |= {f"{queue}.first": np.asarray(1) for queue in (*orders, _REHEARSED)}
    # Calibration follows the growth of these totals, so all its copies of them must start level.
    traffic = np.sum([part[_TRAFFIC] for part in picked], axis=0) / team.size
    state[_TRAFFIC] = state["ranker.calibration._traffic"] = state[f"{_PENDING}.0"]["traffic"] = traffic
    return state


def _take(state: State, table: str, rows: Array) -> None:
    for name, array in state.items():
        if name.startswith(f"{table}.") and not name.endswith((".meta", ".first")):
            state[name] = array[rows]


def _numbers(part: State, queue: str) -> Array:
    """The impression that each sample of a queue is of; a view."""
    return part[f"{queue}.0"] if queue == _REHEARSED else part[f"{queue}.0"]["number"]


def _pick(part: State, team: Team, leaders: bool) -> State:
    """What this rank is to have of a part. Its join entries get a further column: the numbers that they had."""
    own = {name: array for name, array in part.items() if name.startswith(_OF_USERS)}

    def mine(users: Array) -> Array:
        homes: Array = home_of(users, team.size) == team.rank
        return homes

    for table in (f"{_USERS}.table", _SAMPLED):
        _take(own, table, mine(own[f"{table}.owners"]["key"]))
    for queue in _WATCHES:
        _take(own, queue, mine(own[f"{queue}.0"]["user"]))
    fingerprints = own[f"{_SEEN}.0"]["fingerprint"]
    _take(own, _SEEN, np.where(fingerprints >> HOME_BITS == 0, leaders, mine(fingerprints)))  # Item events are for all.
    first, entries = own[f"{_JOIN}.first"], own[f"{_JOIN}.0"]
    for queue in (*_WAITING, _PENDING, _REHEARSED):
        users = own[f"{queue}.3"] if queue == _REHEARSED else own[f"{queue}.0"]["user"]
        _take(own, queue, mine(users))
    own[f"{_JOIN}.numbers"] = first + np.arange(len(entries))
    _take(own, _JOIN, mine(entries["user"]))
    _pick_pages(own)
    return own


def _pick_pages(own: State) -> None:
    """Keep only the pages of the users that are left, and page 0."""
    newest, older = own[f"{_USERS}.table.people"]["newest"], own[f"{_USERS}._older"]
    used, pages = np.arange(len(older)) == 0, newest.ravel()
    while len(pages := pages[pages != 0]):
        used[pages], pages = True, older[pages]
    places = (used.cumsum() - 1).astype(older.dtype)
    newest[:] = places[newest]
    own[f"{_USERS}._older"], own[f"{_USERS}._steps"] = places[older[used]], own[f"{_USERS}._steps"][used]


def _renumber_pages(picked: Sequence[State]) -> None:
    """So that the pools can be put end to end, with one page 0."""
    start = 0
    for number, part in enumerate(picked):
        for pages in (part[f"{_USERS}.table.people"]["newest"], part[f"{_USERS}._older"]):
            pages[pages != 0] += start
        start += len(part[f"{_USERS}._older"]) - 1
        for name in (f"{_USERS}._older", f"{_USERS}._steps") if number else ():
            part[name] = part[name][1:]


def _renumber_impressions(picked: Sequence[State], team: Team) -> State:
    """Number all that refers to an impression anew, in one order. Returns the join and the outage."""
    samples = [[_numbers(part, queue) for queue in (*_WAITING, _PENDING, _REHEARSED)] for part in picked]
    olds, stages, times = [], [], []
    for part, queues in zip(picked, samples, strict=True):
        entries, numbers = part[f"{_JOIN}.0"], part.pop(f"{_JOIN}.numbers")
        queues.append(entries["sample"])
        gone = np.unique(np.concatenate(queues))
        gone = gone[(gone > 0) & (gone < part[f"{_JOIN}.first"])]
        olds.append(np.concatenate([gone, numbers]))
        # Those that have left the join come first, and those that its cursor has yet to reach come last.
        stages.append(np.concatenate([np.zeros(len(gone)), 1 + (numbers >= part[_CURSOR]["closing"])]))
        times.append(np.concatenate([np.zeros(len(gone), np.int64), np.maximum.accumulate(entries["arrived"])]))
    stage = np.concatenate(stages)
    new = np.argsort(np.lexsort((np.concatenate(times), stage))) + 1
    unheard = []
    for part, queues, old, renamed in zip(
        picked, samples, olds, np.split(new, np.cumsum(list(map(len, olds)))[:-1]), strict=True
    ):
        for numbers in queues:
            numbers[numbers > 0] = renamed[np.searchsorted(old, numbers[numbers > 0])]
        unheard.append(renamed[(part[_OUTAGE]["first"] <= old) & (old <= part[_OUTAGE]["last"])])

    cursor, outages, span = joined(picked, _CURSOR), joined(picked, _OUTAGE), np.concatenate(unheard)
    outage = outages[[outages["active"].argmax()]]
    outage["latest"], outage["last"], outage["first"] = len(new), span.max(initial=0), span.min(initial=len(new) + 1)
    outage["unheard"], cursor["closing"] = outages["unheard"].sum() * team.leads, 1 + np.count_nonzero(stage < 2)
    for name in ("conflicts", "unmatched"):
        cursor[name] = cursor[name].sum() * team.leads
    columns = {f"{_JOIN}.{n}": joined(picked, f"{_JOIN}.{n}")[np.argsort(new[stage > 0])] for n in range(3)}
    first = np.asarray(1 + np.count_nonzero(stage == 0))
    return columns | {f"{_JOIN}.first": first, _CURSOR: cursor[:1], _OUTAGE: outage}
