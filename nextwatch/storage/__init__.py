"""The model directory: its files, their format, and opening what other settings or an older release wrote."""
