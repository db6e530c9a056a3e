"""Files in a repository on the Hugging Face Hub, whose API allows only a few hundred calls in five minutes.

Each folder is listed once. Bytes are then read from the commit of that moment, which never changes, with no such call.
"""

from __future__ import annotations

import functools
from typing import Any

import huggingface_hub  # which loads its parts on first use


def is_in_repository(url: str) -> bool:
    return url.startswith("hf://") and not url.startswith("hf://buckets/")


class Listing:
    """What the Hub holds now."""

    def __init__(self) -> None:
        self._files = huggingface_hub.HfFileSystem(skip_instance_cache=True)
        self._repository = functools.cache(huggingface_hub.HfApi().repo_info)

    def matches(self, pattern: str) -> dict[str, Any]:
        """fsspec's description of each match, by its path."""
        return dict(self._files.glob(pattern, detail=True))  # type: ignore[arg-type]

    def pinned_url(self, path: str) -> str:
        place: Any = self._files.resolve_path(path)
        commit = self._repository(place.repo_id, repo_type=place.repo_type, revision=place.revision).sha
        revision = commit or place.revision  # a mirror may not tell
        return huggingface_hub.hf_hub_url(
            place.repo_id, place.path_in_repo, repo_type=place.repo_type, revision=revision
        )


def read(pinned_url: str, start: int, stop: int) -> bytes:
    from huggingface_hub.constants import HF_HUB_DOWNLOAD_TIMEOUT
    from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

    headers = build_hf_headers() | {"range": f"bytes={start}-{stop - 1}"}
    response = http_backoff("GET", pinned_url, headers=headers, timeout=HF_HUB_DOWNLOAD_TIMEOUT)
    hf_raise_for_status(response)
    return response.content
