"""Capture worker, bus, scoring worker and gateway."""
