"""Where alerts go: eve.json, syslog and webhooks."""
