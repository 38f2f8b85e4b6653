"""Which rollouts a person should read, and why.

A cheat scores high, so neither a reward curve nor a list of low rewards shows it. `auditor.py` spends the reading
budget, `signals.py` has the reasons to read a rollout, and `ranking.py` lets those reasons take turns.
"""
