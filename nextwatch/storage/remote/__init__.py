"""The copy of a model directory in an object store. Begin with manifest.py."""
