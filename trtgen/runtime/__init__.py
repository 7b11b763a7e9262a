"""The decode loop: options, sampling, the scheduler, and the executors that it drives."""
