"""Reads other tools' logs and dumps.

Nothing in a file is ever evaluated as code, and `training_args.bin`, a pickle, is never opened. A log goes this way:

1. `sources.py` finds the log and the dump that a path stands for.
2. A reader in `formats.py` yields rows under the file's own names, and `row_store.py` keeps every number whose name
   may be a metric's.
3. `choice.py` picks one name for each metric over the whole log, by its words and its values.
4. `runs.py` splits the rows at restarts and resumes, and `steps.py` merges the rows of each step.
5. `foreign.py` joins those steps with the rounds that `dumps/` makes of a dump.

`metadata.py` has the limits of size, and `frameworks.py` what is known of each trainer.
"""
