"""Fuzzing of the engine loader and the importers. From `tests/`: `python -m fuzz engines --seconds 600`."""
