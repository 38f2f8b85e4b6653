"""Beta control, and the rules that veto, stop or roll back a run."""
