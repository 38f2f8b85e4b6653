"""Callbacks for a transformers Trainer. Each works with the guard or alone.

They work on several ranks and across a resume, and their order in the trainer's list does not matter. Wrong settings
and bad data files raise before the first step. After that a failure gives one warning, and training goes on. Under the
guard, the steps that a rollback has undone count for nothing.
"""
