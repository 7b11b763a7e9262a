"""Which tokens run in which step, and who gets the results. Plain Python, with no device."""
