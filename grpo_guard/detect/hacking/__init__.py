"""Reward hacking: high-reward rollouts that fail an independent check.

`detector` samples each round and words the findings. `alarm` follows one check through the run, `evidence` compares
two windows of its scores, and `pattern` says what the failing rollouts have in common. `best_paid` covers failures
with no honest past, and `readiness` says when a check has scored too little to judge. `doubts` speaks while the
evidence is still too weak for any of those.
"""
