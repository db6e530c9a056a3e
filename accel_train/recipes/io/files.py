"""Opening files to read."""

import contextlib
import zipfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from tokenize import TokenError

from accel_train.errors import InputError

MAX_BYTES = 2**31


def check_size(path: Path, size: int, max_bytes: float) -> None:
    if size > max_bytes:
        raise InputError(
            f"{path} holds {_in_units(size)}, and the limit is {_in_units(max_bytes)}. "
            "Thin it out or, if it is text, use a binary format."
        )


def _in_units(size: float) -> str:
    return f"{size / 2**30:.4g} GiB" if size >= 2**30 else f"{size / 2**20:.4g} MiB"


@contextlib.contextmanager
def reading(path: Path, max_bytes: float = MAX_BYTES) -> Iterator[None]:
    """Refuse a file that is missing or too large, and add its path to what a parser raises."""
    try:
        check_size(path, path.stat().st_size, max_bytes)
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (zipfile.BadZipFile, zlib.error, EOFError, TokenError) as error:
        raise InputError(f"{path} is truncated or damaged ({error}). Copy or make it again.") from error
    except (ValueError, OverflowError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
