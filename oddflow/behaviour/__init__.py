"""Profiles of what is usual, and the detectors that compare flow records with them."""
