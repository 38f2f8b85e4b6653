"""Optional outputs: a stream, alerts, metric files and a terminal line."""
