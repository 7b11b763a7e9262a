"""Vision encoders: each family as data, and the pieces of an image that they encode."""
