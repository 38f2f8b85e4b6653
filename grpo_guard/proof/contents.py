"""The names that the frozen code of format 1 imports from here. All other code takes them from `store/`."""

from grpo_guard.store.pack_contents import MANIFEST, Contents, Unreadable, own_folder

__all__ = ["MANIFEST", "Contents", "Unreadable", "own_folder"]
