"""The application protocols that oddflow knows. Stored heads hold these indices, so only append."""

APP_PROTOS = (None, "dns", "tls", "http", "quic")
