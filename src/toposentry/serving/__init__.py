"""Using a fitted sentry in production: on a stream, on a watched folder, or on a Ray cluster."""
