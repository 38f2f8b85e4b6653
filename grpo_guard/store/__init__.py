"""The run folder: its layout and format, the background writer, and resuming."""
