"""Puts a short note in the place of each image, sound or video in a prompt, a completion or a dataset row.

A note such as `<image 640x480 1c291ca3>` ends in a checksum, so that one question about two pictures is two prompts.
"""

import zlib
from collections.abc import Mapping
from typing import Any

_COLUMNS = ("image", "images", "video", "videos", "audio")
_PART_TYPES = ("image", "image_url", "input_image", "video", "video_url", "audio", "audio_url", "input_audio")
# A path or an address this short says where to look. A longer string is the data itself.
MAX_ADDRESS_CHARACTERS = 200
# The same question about two pictures is two prompts. A grid of pixels tells them apart, at any size of picture.
FINGERPRINT_GRID = (32, 32)


def noted_messages(chat: object) -> object:
    """Chat messages with notes for their media. Anything but a list of messages stays as it is."""
    if not isinstance(chat, list):
        return chat
    return list(map(_noted_message, chat))


def noted_prompt(prompt: object, columns: Mapping[str, object]) -> object:
    """A prompt with notes for its media, given the noted columns of its row.

    Older TRL gives a prompt without its images, so they are put back in, before the user's first words.
    """
    chat = noted_messages(prompt)
    images = columns.get("images") or columns.get("image")
    if not images or not isinstance(chat, list):
        return chat
    notes = images if isinstance(images, list) else [images]
    if str(notes[0]) in str(chat):
        return chat
    for place, message in enumerate(chat):
        if isinstance(message, dict) and message.get("role") == "user":
            parts = message.get("content")
            if not isinstance(parts, list):
                parts = [{"type": "text", "text": parts}]
            image_parts = [{"type": "image", "image": note} for note in notes]
            chat[place] = message | {"content": image_parts + parts}
            break
    return chat


def noted_columns(row: Mapping[str, object]) -> dict[str, object]:
    """A dataset's row without its prompt, and with notes in its columns of media."""
    columns = dict(row)
    columns.pop("prompt", None)
    for name in columns.keys() & _COLUMNS:
        value = columns[name]
        if name.endswith("s") and isinstance(value, list):
            columns[name] = [_note(item, name.removesuffix("s")) for item in value]
        else:
            columns[name] = _note(value, name)
    return columns


def _noted_message(message: object) -> object:
    if isinstance(message, dict) and isinstance(message.get("content"), list):
        return message | {"content": list(map(_noted_part, message["content"]))}
    return message


def _noted_part(part: object) -> object:
    if isinstance(part, dict) and part.get("type") in _PART_TYPES:
        return {key: _note(value, part["type"]) for key, value in part.items()}
    return part


def _note(value: object, kind: str) -> object:
    if isinstance(value, str):
        if len(value) <= MAX_ADDRESS_CHARACTERS and not value.startswith("data:"):
            return value
        checksum = zlib.crc32(value[-4096:].encode(errors="replace"))
        return f"<{kind} {checksum:08x}>"
    if isinstance(value, dict):
        return {key: _note(item, kind) for key, item in value.items()}
    if hasattr(value, "getpixel"):
        return _picture_note(value)
    if isinstance(value, int | float | None):
        return value
    return f"<{kind}>"


def _picture_note(picture: Any) -> str:
    """For a picture of Pillow's, which need not be installed."""
    try:
        grid = picture.resize(FINGERPRINT_GRID, resample=0).tobytes()
    except (OSError, ValueError):  # closed or damaged
        return "<image>"
    return f"<image {picture.width}x{picture.height} {zlib.crc32(grid):08x}>"
