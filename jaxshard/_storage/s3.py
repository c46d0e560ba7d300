"""S3 and stores like it."""

import contextvars
import os
import re
from collections.abc import Mapping
from typing import Any

from jaxshard._storage.file import File
from jaxshard._storage.http import web_page_error
from jaxshard._storage.object_store import ListReply, ObjectStore
from jaxshard._storage.routes import Route, base_of, split

_SIGNATURE = re.compile(r"AWS4-HMAC-SHA256 Credential=(?P<key>.+)/\d{8}/(?P<region>[^/]+)/s3/aws4_request,")
# The headers that belong to one request, or to botocore.
_OWN_HEADER = re.compile(
    r"authorization|range|if-match|user-agent|accept-encoding|amz-sdk-.*|x-amzn-trace-id"
    r"|x-amz-(date|content-sha256|security-token|checksum-mode)"
)
_sent: contextvars.ContextVar[Any] = contextvars.ContextVar("jaxshard_sent")  # The running task's latest request.


def _note(request: Any, **_: Any) -> None:
    _sent.set(request)


class S3(ObjectStore):
    """Each read names the ETag that it expects."""

    def _settings(self) -> dict[str, Any]:
        config = {
            "connect_timeout": self._retry.timeout,
            "read_timeout": self._retry.timeout,
            "max_pool_connections": 1024,
            "retries": {"total_max_attempts": 1},  # Ours would multiply botocore's.
        }
        return {**self._options, "config_kwargs": config | self._options.get("config_kwargs", {})}

    def _ask(self, bucket: str, prefix: str, delimiter: str, token: str | None) -> ListReply:
        options = {name: value for name, value in [("Delimiter", delimiter), ("ContinuationToken", token)] if value}

        async def ask() -> Any:
            client = await self._client_for(bucket)
            return await client.list_objects_v2(Bucket=bucket, Prefix=prefix, **options, **self.fs.req_kw)

        reply = self._await(ask())
        if not reply.keys() & {"IsTruncated", "KeyCount", "Name", "Contents", "CommonPrefixes"}:
            raise web_page_error()  # botocore takes any XML for a listing of nothing.
        folders = [entry["Prefix"] for entry in reply.get("CommonPrefixes", [])]
        objects = [{**entry, "name": entry["Key"], "size": entry["Size"]} for entry in reply.get("Contents", [])]
        return ListReply(folders, objects, reply.get("NextContinuationToken"))

    def stat(self, path: str) -> File | None:
        def ask() -> Any:
            self._forget()
            info = self.fs.info(path)
            if _is_html(info) and not info.get("ETag"):
                raise web_page_error()
            return info

        return self._file_or_folder(path, self._retried(path, ask))

    async def _client_for(self, bucket: str) -> Any:
        fs = self.fs
        await fs.set_session()
        return await fs.get_s3(bucket)

    def _fetch(self, file: File, start: int, stop: int) -> bytes:
        async def ask() -> bytes:
            bucket, key, _ = self.fs.split_path(file.path)
            client = await self._client_for(bucket)
            # Only the customer's own key applies to reading; the other additional arguments are for writing.
            options = {k: v for k, v in self.fs.s3_additional_kwargs.items() if k.startswith("SSECustomer")}
            if file.version:
                options["IfMatch"] = file.version
            client.meta.events.register("before-send.s3.GetObject", _note, unique_id=__name__)
            span = f"bytes={start}-{stop - 1}"
            response = await client.get_object(Bucket=bucket, Key=key, Range=span, **self.fs.req_kw, **options)
            async with response["Body"]:
                if "ContentRange" not in response and _is_html(response) and response.get("ContentLength") != file.size:
                    raise web_page_error()
                if file.version and response.get("ETag", "").strip('"') != file.version.strip('"'):
                    raise file.changed()
                data = await response["Body"].read()
            self._learn(file, await self._route(client, _sent.get(), split(file.path)[1]))
            return data

        return self._await(ask())

    async def _route(self, client: Any, request: Any, key: str) -> Route | None:
        """Returns the route that repeats botocore's request, which has gone to the bucket's own region."""
        fs, config = self.fs, client.meta.config
        base = base_of(request.url, key)
        if not base or "?" in request.url or config.proxies or config.client_cert:
            return None
        headers = {name.lower(): os.fsdecode(value) for name, value in request.headers.items()}
        credentials, region = {}, "unknown"
        if "authorization" in headers:
            key_id, secret = await _keys(fs)
            signature = _SIGNATURE.match(headers["authorization"])
            if not signature or signature["key"] != key_id:
                return None
            token = headers.get("x-amz-security-token")
            credentials, region = {"access_key_id": key_id, "secret_access_key": secret, "token": token}, signature[2]
        verify = fs.client_kwargs.get("verify")
        if verify is None:
            verify = fs.session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE", True)
        return Route(
            "S3Store",
            base,
            config.read_timeout or self._retry.timeout,
            frozenset(header for header in headers.items() if not _OWN_HEADER.fullmatch(header[0])),
            frozenset(credentials.items()),
            region,
            verify if isinstance(verify, bool) else str(verify),
        )


async def _keys(fs: Any) -> tuple[str, str]:
    """Returns the access key and the secret that the client signs with: those it was given, or those it has found."""
    if key := fs.key or fs.client_kwargs.get("aws_access_key_id"):
        return key, fs.secret or fs.client_kwargs.get("aws_secret_access_key")
    found = await (await fs.session.get_credentials()).get_frozen_credentials()
    return found.access_key, found.secret_key


def _is_html(reply: Mapping[str, Any]) -> bool:
    return "html" in (reply.get("ContentType") or "")
