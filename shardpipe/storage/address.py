"""Where a file is: a path, or a remote `Address`.

An address has a name that may be shown and stored, and perhaps a secret that may not.
"""

import hashlib
import os
import posixpath
import re
from collections.abc import Callable, Iterable
from urllib.parse import quote, unquote, urlsplit

from shardpipe.errors import ShardpipeError, printable

Location = str | os.PathLike[str]
Locations = Location | Iterable[Location]

_SCHEMES = ("http", "https", "s3", "gs", "az", "hf")

# Parameters that say which object is meant. Any other may be a signature or a token.
_PUBLIC = re.compile(
    r"(alt|dl|download|file|filename|generation|name|path|raw|shard|snapshot|versionid)(=|$)", re.I
)
_REMOTE = re.compile(r"pipe:|(?!file:)[a-z][a-z0-9+]*://", re.I)
_PIPE_NAME = re.compile(r"pipe:[\w.-]*#[0-9a-f]{12}")


class Address(str):
    """A remote location, with its secret if it has one.

    As a string it is the public name, so no message, manifest or state can hold the secret.
    """

    # What the caller gave, where that is more than the name: a URL with a password or a signed
    # query, a function that signs the name, or a command that the caller allows to run.
    secret: str | Callable[[str], str] | None = None

    @classmethod
    def of(cls, name: str, secret: str | Callable[[str], str] | None) -> "Address":
        made = cls(name)
        made.secret = secret
        return made

    @property
    def scheme(self) -> str:
        return self.partition(":")[0]

    @property
    def is_web(self) -> bool:
        return self.scheme in ("http", "https")

    @property
    def root(self) -> str:
        """The host or the bucket."""
        return re.split(r"[/?]", self.partition("://")[2])[0]

    @property
    def key(self) -> str:
        """The object's path below the root, as its owner would write it."""
        if self.is_web:
            return unquote(urlsplit(self).path[1:], errors="surrogateescape")
        return self.partition("://")[2].partition("/")[2]

    def beside(self, path: str) -> "Address":
        """A relative path, from this object's folder. It shares this object's password or query."""
        key = posixpath.normpath(posixpath.join("/", posixpath.dirname(self.key), path))
        key = quote(key, "/~@=+,:", errors="surrogateescape") if self.is_web else key
        name = f"{self.scheme}://{self.root}{key}"
        if isinstance(self.secret, str):
            return parse_address(urlsplit(self.secret)._replace(path=key).geturl())
        return Address.of(name, self.secret)

    def relative(self, url: str) -> str:
        """The path that `beside` turns into `url` if that lies in this folder, or else `url`."""
        if is_remote(url):
            path = posixpath.relpath(f"/{Address(url).key}", posixpath.dirname(f"/{self.key}"))
            if not (path.startswith("..") or is_remote(path)) and self.beside(path) == url:
                return path
        return str(url)


def is_remote(location: object) -> bool:
    return isinstance(location, str) and bool(_REMOTE.match(location))


def parse_address(url: str, allow_pipe: bool = False) -> Address:
    """Split a remote location, as a user typed it, into its name and its secret."""
    if hasattr(url, "secret"):  # an address, or a string that carries one's secret on
        return Address.of(url, url.secret)
    scheme, _, rest = url.partition(":")
    scheme = scheme.lower()
    if scheme == "pipe":
        if _PIPE_NAME.fullmatch(url):
            return Address(url)
        return Address.of(_pipe_name(rest), rest if allow_pipe else None)
    if scheme not in _SCHEMES:
        known = ", ".join(f"{known}://" for known in _SCHEMES)
        raise ShardpipeError(f"Shards can be read from {known} and pipe:, not {scheme}://.")
    if scheme in ("http", "https") or (scheme == "az" and re.search(r"\?.*=", rest)):
        return _split_url(f"{scheme}:{rest}")
    if re.search(r"^//[^/]*[:@]|\?.*=", rest):
        raise ShardpipeError(
            f"A {scheme}:// location holds no password or query. Credentials are read from the "
            "provider's usual places, and a signed URL starts with https://."
        )
    return Address(f"{scheme}:{rest}")


def has_suffix(location: str, *suffixes: str) -> bool:
    """Whether the file's name ends so, whatever query follows it."""
    if is_remote(location):
        location = re.sub(r"^pipe:.*|\?.*", "", location, flags=re.S | re.I)
    return location.lower().endswith(suffixes)


def as_path(name: str, value: object, what: str = "a path") -> str:
    """Check an argument that must be a path or a URL."""
    path = os.fspath(value) if isinstance(value, os.PathLike) else value
    if not isinstance(path, str) or "\0" in path:
        raise ShardpipeError(f"{name} must be {what}, not {safe_repr(value)}.")
    return path


def safe_repr(value: object) -> str:
    """A wrong argument, fit for a message: it may be long, or hold a signed URL."""
    text = redact(repr(value))
    return text if len(text) <= 100 else f"{text[:100]}..."


def redact(text: str) -> str:
    """Free text that may hold locations, made fit for a message."""
    text = re.sub(r"pipe:.*", "pipe:...", text, flags=re.S)
    return printable(re.sub(r"(?<=://)\S*@|\?\S*=\S*", "", text))


def _split_url(url: str) -> Address:
    try:
        parts = urlsplit(url)
        if not parts.hostname or parts.port == 0:
            raise ValueError
    except ValueError:
        raise ShardpipeError(
            f"{redact(url)} has no valid host and port. In a password, write / ? # as %2F %3F %23."
        ) from None
    public = "&".join(filter(_PUBLIC.match, parts.query.split("&")))
    host = parts.netloc.rpartition("@")[2]
    name = parts._replace(netloc=host, query=public, fragment="").geturl()
    return Address.of(name, url if (host, public) != (parts.netloc, parts.query) else None)


def _pipe_name(command: str) -> str:
    """A command may hold a token, so it goes by the tar that it mentions and a digest."""
    tar = re.search(r"[\w.-]+\.t(ar|gz|xz|zst)\b(\.(gz|xz|zst|bz2)\b)?", command)
    digest = hashlib.sha256(command.strip().encode(errors="surrogateescape")).hexdigest()
    return f"pipe:{tar[0] if tar else ''}#{digest[:12]}"
