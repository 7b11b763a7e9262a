"""The engine folder: building it, opening it, and caching the TensorRT plans that are built for it.

docs/contributing/engine-format.md describes its files.
"""
