"""The state that the device keeps for each running sequence, and the kernels that advance it."""
