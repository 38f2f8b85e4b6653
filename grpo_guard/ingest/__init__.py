"""Readers for foreign logs. Nothing in a file is ever evaluated as code."""
