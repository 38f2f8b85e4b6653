"""What the rollouts do, how that changes over a run, and which reward pays for it.

GRPO reinforces a behavior when the rollouts that have it beat the others of their group. That can be measured while it
is still rare, and it splits exactly over the reward functions.

`candidates.py` lists what is tried: the built-in behaviors, the layouts, every phrase of one to three words, and the
user's own. `discovery.py` picks the few that account for the rewards, and `analysis.py` measures and ranks them. Only
the policy's own turns are read.

The results are associations: a phrase is paid if it tends to come with right answers, though no function looks for it.
A behavior in fewer than about 20 of the sampled rollouts is not found, nor one that takes understanding to see.
"""
