"""Makes a `Server` check presigned requests as S3 does, by Signature Version 4."""

import hashlib
import hmac
from urllib.parse import parse_qsl, quote


def error(status, code, more="", headers=None):
    return status, headers or {}, f"<Error><Code>{code}</Code>{more}</Error>".encode()


class Bucket:
    """The server's folder as s3://bucket. Tests change its attributes while it runs."""

    def __init__(self, server, region="us-east-1"):
        (server.folder / "bucket").symlink_to(".")
        server.answers = self.answer
        self.server, self.region = server, region
        self.secrets, self.expired = {"dummy": "dummy"}, set()  # by access key
        self.requester_pays = False
        self.elsewhere = lambda seen: error(301, "PermanentRedirect", headers=self.header)

    @property
    def header(self):
        return {"x-amz-bucket-region": self.region}

    def answer(self, seen):
        query = dict(parse_qsl(seen.query, keep_blank_values=True))
        if "X-Amz-Signature" not in query:
            return error(403, "AccessDenied")
        key, _, scope = query["X-Amz-Credential"].partition("/")
        if key in self.expired:
            return error(400, "ExpiredToken")
        if scope.split("/")[1] != self.region:
            return self.elsewhere(seen)
        if query.pop("X-Amz-Signature") != _signature(seen, query, self.secrets.get(key), scope):
            return error(403, "SignatureDoesNotMatch")
        signed = query["X-Amz-SignedHeaders"].split(";")
        if self.requester_pays and "x-amz-request-payer" not in signed:
            return error(403, "AccessDenied")
        if "list-type" in query:
            names = (path.name for path in self.server.folder.glob("*.*"))
            entries = "".join(f"<Contents><Key>{name}</Key></Contents>" for name in names)
            return 200, {}, f"<ListBucketResult>{entries}</ListBucketResult>".encode()
        return None


def _signature(seen, query, secret, scope):
    names = query["X-Amz-SignedHeaders"]
    pairs = "&".join(f"{quote(name, '')}={quote(query[name], '')}" for name in sorted(query))
    headers = "".join(f"{name}:{seen.headers[name]}\n" for name in names.split(";"))
    request = "\n".join((seen.method, seen.path, pairs, headers, names, "UNSIGNED-PAYLOAD"))
    digest = hashlib.sha256(request.encode()).hexdigest()
    key = f"AWS4{secret}".encode()
    for part in *scope.split("/"), f"AWS4-HMAC-SHA256\n{query['X-Amz-Date']}\n{scope}\n{digest}":
        key = hmac.digest(key, part.encode(), "sha256")
    return key.hex()
