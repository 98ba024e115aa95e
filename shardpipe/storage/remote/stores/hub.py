"""hf://datasets/ORG/NAME[@REVISION]/PATH and hf://buckets/ORG/NAME/PATH. Reading needs no extra."""

import json
import os
import re
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

from shardpipe.storage.address import Address
from shardpipe.storage.remote.http import Refused, Request, same_origin
from shardpipe.storage.remote.stores import missing_extra
from shardpipe.storage.remote.stores.base import Fetch, Store

_HUB_PATH = re.compile(
    r"hf://(?:(?P<kind>dataset|space|model|bucket)s/)?(?!datasets/|buckets/)"
    r"(?P<repository>[^/@]+/[^/@]+)"
    r"(?:@(?P<revision>refs/(?:convert|pr)/[^/]+|[^/]+))?/(?P<path>.*)"
)


class _HubPath(NamedTuple):
    """An hf:// location, taken apart."""

    kind: str
    repository: str
    revision: str
    path: str

    @classmethod
    def of(cls, address: Address) -> "_HubPath":
        if not (match := _HUB_PATH.fullmatch(address)):
            raise Refused(
                "a file on the Hub is named hf://datasets/ORG/NAME[@REVISION]/PATH or "
                "hf://buckets/ORG/NAME/PATH"
            )
        kind, repository, revision, path = match.groups()
        if kind == "bucket" and revision:
            raise Refused(f"a bucket has no revisions: leave out @{revision}")
        return cls(kind or "model", repository, unquote(revision or "main"), path)

    @property
    def tail(self) -> str:
        if self.kind == "bucket":
            return quote(self.path.rstrip("/"), "")
        return f"{quote(self.revision, '')}/{quote(self.path)}".rstrip("/")


class Hub(Store):
    """The Hugging Face Hub, for hf:// locations."""

    advice = "A private or gated repository needs a token: set HF_TOKEN, or run `hf auth login`."
    denials = (*Store.denials, 404)  # the answer for a private repository

    def __init__(self) -> None:
        super().__init__()
        self._endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
        self._token = _given_token() or _stored_token()

    @property
    def _credentials(self) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if self._token else {}

    def request(self, method: str, address: Address) -> Request:
        file = _HubPath.of(address)
        kind = "" if file.kind == "model" else f"{file.kind}s/"
        url = f"{self._endpoint}/{kind}{file.repository}/resolve/{file.tail}"
        return Request(url, self._credentials)

    def keys(self, folder: Address, fetch: Fetch) -> Iterator[str]:
        file = _HubPath.of(folder)
        top = folder.key.removesuffix(file.path)
        url = f"{self._endpoint}/api/{file.kind}s/{file.repository}/tree/{file.tail}"
        url = f"{url.rstrip('/')}?recursive=true"

        def page() -> Request:
            return Request(url, self._credentials if same_origin(url, self._endpoint) else {})

        while True:
            body, headers = fetch(page)
            try:
                paths = (entry["path"] for entry in json.loads(body) if entry["type"] == "file")
                # A bucket lists by prefix, so "train" finds "train2/" too.
                yield from (top + path for path in paths if path.startswith(file.path))
            except (ValueError, KeyError, TypeError, AttributeError):
                raise Refused("its listing is not the Hub's") from None
            if not (more := re.search(r'<([^>]+)>; *rel="next"', headers.get("Link", ""))):
                return
            url = more[1]

    def commit(self, files: Mapping[Address, Path]) -> bool:
        try:
            from huggingface_hub import CommitOperationAdd, HfApi
        except ImportError as error:
            raise missing_extra("Writes to the Hub", "hub", error) from None
        targets = list(map(_HubPath.of, files))
        paths = zip(targets, files.values(), strict=True)
        self.renew(time.monotonic())  # indexing may have outlasted the token
        api: Any = HfApi(self._endpoint, self._token or False)
        if targets[0].kind == "bucket" and not hasattr(api, "batch_bucket_files"):
            raise Refused("buckets need a newer library: pip install --upgrade huggingface_hub")
        try:
            if (
                targets[0].kind == "bucket"
            ):  # one by one, since a batch is neither whole nor ordered
                for file, path in paths:
                    api.batch_bucket_files(file.repository, add=[(path, file.path)])
            else:
                api.create_commit(
                    targets[0].repository,
                    [CommitOperationAdd(file.path, path) for file, path in paths],
                    commit_message=f"Add {targets[-1].path}",
                    repo_type=targets[0].kind,
                    revision=targets[0].revision,
                )
        except Exception as error:  # its HTTP client, and so its errors, differ between releases
            status = getattr(getattr(error, "response", None), "status_code", 0)
            cause = f"HTTP {status}" if status else type(error).__name__  # its text is the server's
            raise Refused(f"the commit failed with {cause}", status) from None
        return True

    def _forget(self) -> None:
        if not _given_token() and _stored_token():
            # A browser login's token expires. The library, if it is there, stores a new one.
            with suppress(Exception):
                from huggingface_hub import constants, get_token

                if Path(constants.HF_TOKEN_PATH) == _token_path():  # fixed when it was imported
                    get_token()
        self._token = _given_token() or _stored_token()


def _given_token() -> str:
    return (os.environ.get("HF_TOKEN") or os.environ.get("HUGGING_FACE_HUB_TOKEN", "")).strip()


def _stored_token() -> str:
    with suppress(OSError, ValueError):
        return _token_path().read_text("utf-8-sig").strip()
    return ""


def _token_path() -> Path:
    home = (
        os.environ.get("HF_HOME") or f"{os.environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    return Path(os.environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser()
