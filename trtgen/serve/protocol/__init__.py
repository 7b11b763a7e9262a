"""What the APIs share: the base classes of their bodies and of their responses."""
