"""The instruments behind `trtgen verify`, `doctor` and `profile`."""
