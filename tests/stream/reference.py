"""The join as the manual states it, with dictionaries and no care for speed.

It takes streams with no gap and no lull, so that the clock and the watermark are the latest timestamp seen,
and in which every playback starts within the horizon.
"""

from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Impression:
    event: dict
    arrived: int
    features: dict
    reports: list = field(default_factory=list)  # (event, playback, whether it came while the window was open)


def join(events, window, lateness, pause, history):
    """The fates, and a row for each impression. All times are in milliseconds."""
    fates, seen, now = Counter(), set(), 0
    impressions, early, playbacks, channels = {}, {}, {}, {}
    for event in events:
        now = max(now, event["ts"])
        user, item, request = event["user_id"], event["item_id"], event.get("request_id")
        identity = (user, item, request or event["ts"])
        fingerprint = identity if event["type"] == "impression" else tuple(event.items())
        if event["ts"] < now - lateness:
            fates["too_late"] += 1
            continue
        if fingerprint in seen:
            fates["duplicate"] += 1
            continue
        seen.add(fingerprint)
        fates["accepted"] += 1
        if event["type"] == "item":
            channels[item] = event["channel"]
        elif event["type"] == "impression":
            features = _features(event, identity, impressions, playbacks, channels, history)
            impressions[identity] = Impression(event, now, features, early.pop(identity, []))
        elif event["type"] == "watch":
            if not request:
                identity = max((key for key in impressions if key[:2] == (user, item)), key=lambda key: key[2])
            impression = impressions.get(identity)
            reports = impression.reports if impression else early.setdefault(identity, [])
            playback = reports[-1][1] if reports else 0
            if reports and not request:
                longest = max(report["watch_seconds"] for report, number, _ in reports if number == playback)
                playback += event["watch_seconds"] < longest and event["ts"] > reports[-1][0]["ts"] + pause
            playbacks.setdefault((identity, playback), event)
            in_time = not impression or (
                now <= impression.arrived + window and event["ts"] <= impression.event["ts"] + window
            )
            reports.append((event, playback, in_time))
    return fates, [_row(impression) for impression in impressions.values()]


def _features(event, identity, impressions, playbacks, channels, history):
    user, item, ts = event["user_id"], event["item_id"], event["ts"]
    watches = [watch for (owner, _), watch in playbacks.items() if owner != identity and watch["user_id"] == user]
    watches = sorted((watch for watch in watches if watch["ts"] < ts), key=lambda watch: watch["ts"])
    same_channel = [watch["ts"] for watch in watches if channels[watch["item_id"]] == channels[item]]
    return {
        "history": [watch["item_id"] for watch in watches][-history:],
        "previous_impressions": sum(
            key[:2] == (user, item) and other.event["ts"] < ts for key, other in impressions.items()
        ),
        "seconds_since_channel_watch": round((ts - same_channel[-1]) / 1000) if same_channel else None,
    }


def _row(impression):
    def seconds(reports):
        numbers = {playback for _, playback, _ in reports}
        return sum(max(event["watch_seconds"] for event, playback, _ in reports if playback == n) for n in numbers)

    in_time = [report for report in impression.reports if report[2]]
    return {
        **{name: impression.event[name] for name in ("ts", "user_id", "item_id")},
        **impression.features,
        "watched": bool(in_time),
        "watch_seconds": seconds(in_time),
        "ever_watched": int(bool(impression.reports)),
        "all_seconds": seconds(impression.reports),
    }
