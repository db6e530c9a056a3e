"""The tar format, as far as WebDataset uses it. Nothing is extracted: a member's name is only ever text.

Python's tarfile takes longer over a sample's headers than the rest of reading it does.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

BLOCK = 512
_MAX_NAME_BYTES = 2**20
_END = bytes(BLOCK)
_REGULAR = (b"0", b"\0", b"7")
_COMPRESSIONS = {b"\x1f\x8b": "gunzip", b"BZh": "bunzip2", b"\xfd7zXZ": "unxz", b"\x28\xb5\x2f\xfd": "unzstd"}

Read = Callable[[int, int], bytes]
"""The bytes from one offset up to another, or fewer at the end."""


class NotTar(ValueError):
    """The bytes are no tar file, or end too early."""


class Member(NamedTuple):
    """A regular file that belongs to a sample. `start` is where its headers begin, and `data` where its bytes lie."""

    key: str
    extension: str
    start: int
    data: slice

    @property
    def stop(self) -> int:
        return _padded(self.data.stop)


def decompressor(head: bytes) -> str | None:
    """The program that would turn a file with these first bytes into a tar, if it is compressed."""
    if is_header(head):
        return None
    return next((program for magic, program in _COMPRESSIONS.items() if head.startswith(magic)), None)


def is_header(block: bytes) -> bool:
    digits = block[148:156].strip(b" \0")
    is_octal = digits.isdigit() and not set(digits) & set(b"89")
    return len(block) >= BLOCK and is_octal and int(digits, 8) == sum(block[:148]) + 256 + sum(block[156:BLOCK])


def members(read: Read, size: int, is_entire_file: bool) -> Iterator[Member]:
    """An entire file has its headers checked, and must have its closing block. A sample's bytes are trusted."""
    start = position = 0
    overrides: dict[bytes, bytes] = {}
    while position < size:
        header = read(position, position + BLOCK)
        if header == _END:
            return
        if is_entire_file and not is_header(header):
            raise NotTar("it ends too early" if len(header) < BLOCK else f"there is no header at byte {position:,}")
        kind, length = header[156:157], _number(header[124:136])
        if kind in _REGULAR and b"size" in overrides:
            length = int(overrides[b"size"])
        data = slice(position + BLOCK, position + BLOCK + length)
        if data.stop > size:
            raise NotTar("it ends too early")
        position = _padded(data.stop)
        if kind in (b"x", b"L"):  # more about the member that follows
            overrides |= _extended(kind, read(data.start, min(data.stop, data.start + _MAX_NAME_BYTES)))
            continue
        if kind in _REGULAR and (split := _split_name(overrides.get(b"path") or _name(header))):
            yield Member(*split, start, data)
        start, overrides = position, {}
    if is_entire_file:
        raise NotTar("it ends too early")


def _padded(offset: int) -> int:
    return -(-offset // BLOCK) * BLOCK


def _number(field: bytes) -> int:
    if field[0] & 0x80:  # GNU's form for 8 GiB and more
        return int.from_bytes(field[1:], "big")
    return int(field.strip(b" \0") or b"0", 8)


def _name(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    prefix = header[345:500].partition(b"\0")[0] if header[257:263] == b"ustar\0" else b""
    return prefix + b"/" + name if prefix else name


def _extended(kind: bytes, data: bytes) -> dict[bytes, bytes]:
    """GNU's long name, or pax records of the form `<length> <key>=<value>\\n`."""
    if kind == b"L":
        return {b"path": data.partition(b"\0")[0]}
    records = {}
    while data:
        digits = data.partition(b" ")[0]
        if not digits.isdigit() or int(digits) <= len(digits):
            raise NotTar("an extended header is damaged")
        key, _, value = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        records[key], data = value, data[int(digits) :]
    return records


def _split_name(name: bytes) -> tuple[str, str] | None:
    """The key and the extension, which starts at the first dot of the last segment. Hidden files have neither."""
    folder, slash, last = name.decode(errors="surrogateescape").rpartition("/")
    stem, dot, extension = last.partition(".")
    top = folder.partition("/")[0]
    is_about_the_file = top.startswith("__") and top.endswith("__")  # WebDataset's place for metadata
    return (folder + slash + stem, extension.lower()) if stem and dot and not is_about_the_file else None
