"""Reads other tools' dumps of rollouts into the same rounds as a live run has.

Known are the dumps of TRL (`log_completions=True`, also through W&B or trackio), verl (`rollout_data_dir` and
`validation_data_dir`), ms-swift, NeMo-RL and tinker-cookbook, and the debug log of R1-V. A home-made dump may be JSON
Lines, JSON, CSV, Parquet or text under headings, in one file or in one for each step, rank, group or rollout. A record
may be:

    one rollout                 {"step": 3, "question": "...", "response": "...", "reward": 1.0}
    lists side by side          {"step": 3, "prompt": "...", "completions": ["...", "..."], "rewards": [1, 0]}
    nested                      {"step": 3, "groups": [{"prompt": "...", "samples": [{"text": "...", "score": 1}]}]}
    numbered columns            step,prompt,response_0,reward_0,response_1,reward_1
    a conversation              {"step": 3, "messages": [...], "reward": 1}
    one function's score        {"step": 3, "completion": "...", "func": "format", "reward": 0.5}
    one message of an episode   {"role": "assistant", "content": "..."}, and then a line with the episode's reward

Not read are prime-rl's newest traces, slime's pickles, and a dump that has only token ids. No length in tokens is
guessed from the text, so without such a column, or a log beside the dump, the checks of length are not made.

`layout.py` and `scores.py` say what each column is, `reader.py` finds the steps, and `groups.py` the groups.
"""
