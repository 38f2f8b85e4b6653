"""The local web app of `grpo-guard view`.

1. The page, which is in `report/templates/page/`, draws the view that its address names, and asks the server.
2. `api.py` answers from a run's summary, which `folder_run.py` or `foreign_run.py` keeps up to date on a thread.
3. Whatever takes a reader's pattern or condition runs in a process of its own (`worker.py`), at a lower priority.

It follows a run only while a visible tab shows it, never talks to the trainer, and does not verify a pack. It shows
only what lies under its path, and writes only labels there. `server.py` keeps other users and web sites out.
"""
