"""Zeek and Suricata logs -> flow records."""
