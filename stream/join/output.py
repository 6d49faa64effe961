"""The join's output: a record for each thing that happens to an impression or a playback, in order.

The sampler, the feature store and the pending samples each walk through these records.
"""

import numpy as np

from nextwatch.core.state import record

(
    SHOWN,  # a new impression
    REPEATED,  # another row of an impression whose window is open
    PLAYED,  # a new playback
    PROGRESSED,  # a playback's total grew
    REWEIGHTED,  # an action changed the weight of a playback that retrieval has had, or hid its item
    CLOSED,  # an impression's window closed
    DROPPED,  # likewise, but it gives no sample: `sampling.conflict` drops it, or its user has been forgotten
    CORRECTED,  # a closed impression's outcome changed
    HIDDEN,  # the user took an action of `serving.hide_after`
    NOTED,  # the event's attributes, query or withdrawal take effect
    FORGOTTEN,  # the user is to be forgotten
) = range(11)

OUTPUT = record(
    event=np.int64,  # the row of the event that brought it about
    sample=np.int64,  # the impression's number, rising in order of arrival; 0 for a watch without one
    entry=np.int64,  # its row in `Join.entries` and `Join.contexts`
    identity=np.int64,
    user=np.int64,
    item=np.int64,
    scene=np.int64,
    ts=np.int64,  # when the impression was shown, or else when the playback began
    playback=np.int32,
    scene_weight=np.float32,
    seconds=np.float32,  # the outcome as it now stands; for PLAYED and PROGRESSED, of this playback alone
    action_weight=np.float32,
    acted=np.uint32,  # a bit for each of `Schema.actions` that the user took
    earlier_seconds=np.float32,  # the outcome as it was last emitted
    earlier_action_weight=np.float32,
    earlier_acted=np.uint32,
    hidden=np.bool_,  # the user took an action of `serving.hide_after`, so a watch is no sign of a liking
    earlier_hidden=np.bool_,  # for REWEIGHTED
    position=np.uint8,
    watched=np.bool_,
    earlier_watched=np.bool_,
    stated=np.bool_,  # the impression's own rows say whether it was watched
    kind=np.uint8,
    unheard=np.bool_,  # see outage.py
    long=np.bool_,  # Its video lasts for LONG_VIDEO or more. The feature store notes this for CLOSED and CORRECTED.
    # The sampler fills in the rest.
    weight=np.float32,  # 1 / the chance that it is trained on; 0 if it is not
    audit=np.float32,  # 1 / the chance that it is trained on or drawn for calibration; 0 if neither
    damping=np.float32,  # below 1 for an abnormally active user
    busy=np.bool_,  # its model gets so many watches that it need not make the most of each
    thinning=np.float32,  # for SHOWN on a busy stream, the chance that the ranker passes over its whole request
    thinned=np.bool_,  # and whether it does
)
