"""`grpo-guard run`, which guards the trainers of a command that was not edited.

1. `config_file.py` reads the settings, and `keywords.py` proves that `guard()` will take them.
2. `command.py` puts them into the environment, and replaces its own process by the command.
3. Each Python that the command starts runs `startup/sitecustomize.py`, which waits for transformers' Trainer.
4. `interception.py` then catches each call of `train()`, and `guarding.py` guards the trainer.
5. `notes.py` tells the user at the end if nothing was guarded.

The command's Python may lack grpo-guard, and must still say so. So `interception.py` and `notes.py` are loaded by
their path, and need only the standard library.

The guard reaches other processes through `PYTHONPATH` and the variables `GRPO_GUARD_*`. So a job script must add to
`PYTHONPATH` and not overwrite it, and `python -I`, `-E` and `-S` escape it. For other machines and containers,
`grpo-guard run` goes inside the launcher.
"""
