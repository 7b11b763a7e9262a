"""Running a batch on a device. `protocol.py` says what the core may ask of an executor."""
