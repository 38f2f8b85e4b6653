"""Preflight: tries reward functions on made-up answers before any training.

1. `reward.py` calls the functions within the budget, and notes each failure with its text.
2. `calibration.py` finds the format and the reading of the answer that pay best. A function is called a grader here if
   it pays more for a row's own answer than for another's.
3. `review.py` runs the stages. `contest.py` confirms each cheat in a fresh group, on rows whose answers differ,
   whether it is from `cheats.py` or from `search.py`.
4. With a trainer, `first_rounds.py` judges what the model itself has sampled.

The functions are judged as their weighted sum. These are no flaws: a strict format, a length penalty that keeps a
right answer with 40 words of reasoning above a wrong one, a format function that ignores the answer, and a cheat that
wins only where it happens to be right. A clean result is no proof, as training searches far longer.
"""
