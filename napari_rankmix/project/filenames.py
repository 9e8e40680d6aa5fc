"""Safe file names for user-supplied text."""

import hashlib
import re


def make_file_stem(text: str) -> str:
    """Return a readable stem that is valid on every file system and distinguishes `a` from `A`."""
    prefix = re.sub(r"[^A-Za-z0-9_-]", "_", text)[:48]
    return f"{prefix}-{hashlib.sha256(text.encode()).hexdigest()[:10]}"
