"""One HTTP request and its redirects, with no secret in a log, an error or another host's hands.

Every store is read through urllib3, which works after a fork and leaves signed queries alone.
"""

import logging
import os
import re
import ssl
import threading
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from email.utils import parsedate_to_datetime
from functools import cache, lru_cache
from http.client import HTTPException
from typing import BinaryIO, NamedTuple
from urllib.parse import unquote, urljoin, urlsplit

import urllib3
from urllib3 import BaseHTTPResponse as Response
from urllib3 import exceptions

from shardpipe.storage.retry import RateLimited, TransientError

MAX_REDIRECTS = 10
_REDIRECTS = (301, 302, 303, 307, 308)
TRANSIENT_STATUSES = (
    408,
    425,
    429,
    *(status for status in range(500, 600) if status not in (501, 505)),
)
_ALWAYS = {"User-Agent": "shardpipe", "Accept-Encoding": "identity"}
_making = threading.Lock()

# These log whole URLs, signatures or tokens, so they are silenced within our own calls.
_TALKATIVE = (
    *("urllib3.connection", "urllib3.connectionpool", "httpx", "httpx2"),
    *("botocore.auth", "botocore.endpoint", "botocore.parsers"),
)
_ours = ContextVar("ours", default=False)
for _name in _TALKATIVE:
    logging.getLogger(_name).addFilter(lambda _: not _ours.get())


class Request(NamedTuple):
    """A URL, and what is needed to be let in there."""

    url: str
    credentials: Mapping[str, str] = {}  # headers for this URL's origin alone
    signer: int = 0  # changes with the key that signed the URL
    ca_bundle: str | None = None  # authorities that the store's own settings trust


class Refused(Exception):
    """A failure that trying again would not mend. Its headers and body may hold secrets."""

    def __init__(
        self, cause: str, status: int = 0, headers: Mapping[str, str] = {}, body: str = ""
    ) -> None:
        super().__init__(cause)
        self.status, self.headers, self.body = status, headers, body
        self.redirect: Refused | None = None  # the first answer, if that led on to this one


@contextmanager
def silence_logs() -> Iterator[None]:
    token = _ours.set(True)
    try:
        yield
    finally:
        _ours.reset(token)


@contextmanager
def translate_errors() -> Iterator[None]:
    """Failures of the network in our own words, since a library's may quote the URL."""
    try:
        yield
    except exceptions.NameResolutionError:
        raise TransientError("the host name is not known") from None
    except (exceptions.NewConnectionError, exceptions.ProxyError) as error:
        who = "proxy" if isinstance(error, exceptions.ProxyError) else "host"
        raise TransientError(f"the {who} takes no connection") from None
    except (exceptions.TimeoutError, TimeoutError):
        raise TransientError("the request stalled") from None
    except ValueError:
        raise Refused("the URL or its credentials hold characters that HTTP forbids") from None
    except (exceptions.HTTPError, HTTPException, OSError) as error:
        if error.args and isinstance(reason := error.args[0], ssl.SSLCertVerificationError):
            cause = f"its certificate is not trusted: {reason.verify_message.rstrip('.')}"
            raise Refused(
                f"{cause} (REQUESTS_CA_BUNDLE names the authorities to trust: a file, or a folder "
                "that `openssl rehash` has prepared)"
            ) from None
        raise TransientError("the connection broke") from None


def send(
    method: str,
    request: Request,
    headers: Mapping[str, str],
    timeout: float,
    body: BinaryIO | None = None,
    follows: Callable[[str], bool] = lambda _: True,
) -> tuple[Response, Request]:
    """A successful response with its body unread, and the request that the redirects led to.

    A redirect to a URL that `follows` declines is returned, with the request that it asks for.
    """
    redirect = None
    for _ in range(MAX_REDIRECTS):
        if body:
            body.seek(0)
        with silence_logs(), translate_errors():
            response = _pool_for(request).urlopen(
                method,
                request.url,
                headers={**_ALWAYS, **headers, **request.credentials},
                body=body,
                timeout=timeout,
                retries=False,
                redirect=False,
                preload_content=False,
                decode_content=False,
            )
            if response.status < 300:
                return response, request
            try:
                start = response.read(4096).decode("latin-1")
            finally:
                release(response)
            if response.status not in _REDIRECTS or "Location" not in response.headers:
                raise _failure(response, start, redirect)
            redirect = redirect or Refused("a redirect", response.status, response.headers, start)
            url = urljoin(request.url, response.headers["Location"])
            credentials = request.credentials if same_origin(url, request.url) else {}
            request = request._replace(url=url, credentials=credentials)
            if not follows(url):
                return response, request
    raise Refused(f"it redirects more than {MAX_REDIRECTS} times")


def release(response: Response) -> None:
    """The connection is kept for the next request only if the body was read to its end."""
    with silence_logs():
        response.close()
        response.release_conn()


def same_origin(first: str, second: str) -> bool:
    return urlsplit(first)[:2] == urlsplit(second)[:2]


def parse_date(date: str | None) -> float | None:
    """An HTTP date, in seconds since 1970."""
    try:
        return parsedate_to_datetime(date or "").timestamp()
    except ValueError:
        return None


def _failure(response: Response, body: str, redirect: Refused | None) -> Exception:
    # Of the server's own text only the error's code is kept: S3's quotes the signature.
    headers, cause = response.headers, f"HTTP {response.status}"
    stated = re.search(r"<Code>(\w+)</Code>", body)
    code = stated[1] if stated else headers.get("X-Error-Code", "")
    if re.fullmatch(r"[A-Za-z]{1,50}", code):
        cause += f" {code}"
    if response.status not in TRANSIENT_STATUSES and code != "RequestTimeout":
        refusal = Refused(cause, response.status, headers, body)
        refusal.redirect = redirect
        return refusal
    if response.status == 429:
        cause = f"its rate limit is reached, {cause}"
        if (window := _window(headers)) is not None:
            return RateLimited(cause, max(window, _retry_after(headers)))
    return TransientError(cause, _retry_after(headers))


def _retry_after(headers: Mapping[str, str]) -> float:
    after = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", after):
        return float(after)
    now = parse_date(headers.get("Date")) or time.time()
    return max(0, (parse_date(after) or now) - now)


def _window(headers: Mapping[str, str]) -> float | None:
    """Seconds until every quota that is used up starts anew: `RateLimit: "resolvers";r=0;t=55`."""
    quotas = headers.get("RateLimit", "").replace(" ", "").split(",")
    used_up = (quota for quota in quotas if re.search(r";r=0\b", quota))
    return max(map(float, re.findall(r";t=([0-9]+)", ",".join(used_up))), default=None)


def _pool_for(request: Request) -> urllib3.PoolManager:
    parts = urlsplit(request.url)
    if parts.scheme not in ("http", "https"):
        raise Refused("it leads to a URL that is not HTTP")
    bundles = map(os.environ.get, ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "AWS_CA_BUNDLE"))
    trusted = (
        tuple(filter(None, (*bundles, request.ca_bundle))) if parts.scheme == "https" else None
    )
    with _making:  # or every thread would load the certificates, which is slow
        return _pool(_proxy(parts.scheme, parts.netloc), trusted)


@lru_cache(1024)
def _proxy(scheme: str, host: str) -> str | None:
    return None if urllib.request.proxy_bypass(host) else urllib.request.getproxies().get(scheme)


@cache
def _pool(proxy: str | None, bundles: tuple[str, ...] | None) -> urllib3.PoolManager:
    context = None if bundles is None else _context(bundles)
    if proxy is None:
        return urllib3.PoolManager(32, maxsize=64, ssl_context=context)
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    login = urlsplit(proxy).netloc.rpartition("@")[0]
    headers = urllib3.make_headers(proxy_basic_auth=unquote(login) or None)
    return urllib3.ProxyManager(proxy, 32, proxy_headers=headers, maxsize=64, ssl_context=context)


def _context(bundles: tuple[str, ...]) -> ssl.SSLContext:
    context = ssl.create_default_context()
    for bundle in set(map(os.path.expanduser, bundles)):
        try:
            if os.path.isdir(bundle):
                context.load_verify_locations(capath=bundle)
            else:
                context.load_verify_locations(bundle)
        except OSError as error:
            raise Refused(f"the certificates in {bundle} cannot be read: {error}") from None
    return context


def _start_afresh() -> None:
    """In a forked child, whose sockets and lock are the parent's."""
    global _making
    _making = threading.Lock()
    _pool.cache_clear()


os.register_at_fork(after_in_child=_start_afresh)
