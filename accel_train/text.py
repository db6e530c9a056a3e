"""Reading text however it was saved."""

import codecs


def decode_text(data: bytes) -> str:
    """UTF-8 or UTF-16 with any byte order mark taken off, or else what older Windows editors write."""
    try:
        return data.decode("utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeDecodeError:
        return data.decode("cp1252", errors="replace")
