"""The page that the gateway serves, and the data that only it needs."""
