"""Anomaly detection for network traffic, learned from normal traffic alone."""
