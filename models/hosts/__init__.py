"""Scans, floods and beacons: what hosts do with flows that each look normal."""
