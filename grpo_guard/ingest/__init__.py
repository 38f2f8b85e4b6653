"""Reading the metrics that trainers log."""
