"""Marks a completion's words where a finding or a reason quotes them. A pack without text cuts at the mark."""

from grpo_guard._core.text import two_ends

MAX_QUOTED_CHARACTERS = 120


def quoted(text: str) -> str:
    """The text on one line between guillemets, which nothing in it can close."""
    text = text.encode(errors="replace").decode().replace("«", '"').replace("»", '"')
    text = " ".join(text.split())
    return f"«{two_ends(text, MAX_QUOTED_CHARACTERS)}»"
