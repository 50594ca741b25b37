"""Flow heads to the token grids that the detectors read."""
