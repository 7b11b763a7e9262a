"""The `trtgen` command."""
