"""Products with packed weights and with experts, and the routing to those."""
