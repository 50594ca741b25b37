"""Bytes to packets to flows. Nothing here touches a file, a socket or a clock."""
