"""Reward set-ups with known flaws, and sound ones, written without sight of the probes that they test.

Design on `design.CASES`. `held_out.CASES` is for measuring only, so do not read it while working on the probes.
The split is two thirds to one third, drawn at random (seed 16) within each kind and domain.
"""
