"""The analysis process, which masks, stores and reads a run's text, and writes its audits, plot and report.

`link.py`, `remote_judge.py`, `remote_monitor.py` and `workers.py` run in the training process. `messages.py` is what
passes between the two. The rest runs in the analysis process, from `process.py` on.

Only the main rank has one, and it loads no torch. When something goes wrong:

- It dies. It is started again and gets all that it had not finished, and the report lists a fault. A round on which
  three in a row die loses its text.
- It does nothing for five minutes. It is killed, and started again.
- It cannot be started. A thread does its work, which slows training.
- Its findings are late. The step waits 0.25 s, and 10 ms more for each MB of the round. Then the trainer runs those
  detectors itself, for the next 10 s too. Findings and stops come at the same step either way.
- The trainer is killed. It stores what it holds, marks the run `interrupted`, and ends within 30 s.
- A user's audit scorer or environment hangs. That runs in the trainer, on a thread of its own. It misses the later
  rounds and is named as a fault, and no record is lost.
- The run folder is deleted. It is made again, from that step on.
"""
