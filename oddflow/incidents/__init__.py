"""Detections -> incidents -> alerts, on packet time and with no I/O."""
