"""The analysis process, which masks, stores and reads a run's text, and writes its audits, plot and report.

`link.py`, `remote_judge.py`, `remote_monitor.py` and `launch.py` run in the training process. `messages.py` is what
passes between the two. The rest runs in the analysis process, from `process.py` on.
"""
