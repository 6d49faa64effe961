"""From the trainer to its servers, through the model directory.

Versions are numbered. Each is a delta on the one before, and now and then also a full snapshot. A lineage is a chain
of versions that one trainer wrote. Weights are also kept apart for a day, to go back to.
"""
