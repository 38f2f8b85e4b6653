"""The run folder and the checkpoints: one table of streams, one reader, one writer, and a catalogue of runs.

A kill loses only the records that were still waiting, and never one from before the last checkpoint. Records are not
synced to the disk, so a power cut can lose more. While a disk is full its records are dropped, each whole.

Later releases open what earlier ones wrote, and a release refuses a format that is newer than its own. A resume of a
format 1 folder leaves its records alone, adds new ones in format 2, and marks it so. Release 0.1 then refuses it.
"""
