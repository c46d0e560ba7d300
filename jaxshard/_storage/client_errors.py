"""What the errors of aiohttp, botocore and the other clients mean: a status, a wait, or a lack of credentials."""

import contextlib
import email.utils
import re
import time
from collections.abc import Mapping

_RATE_LIMIT = re.compile(r"\br=0\s*;\s*t=(\d+)")  # No requests remain, for so many seconds.
# The names of botocore's and google-auth's errors, and S3's codes, for credentials that are not to be had or are old.
_CREDENTIAL_ERROR = re.compile(r"Credential|(Metadata|Token)RetrievalError|RefreshError")
_EXPIRED_CODES = ("ExpiredToken", "TokenRefreshRequired")


class Status(Exception):
    """An HTTP status that is not a success."""

    def __init__(self, status: int, headers: Mapping[str, str]) -> None:
        super().__init__(f"HTTP {status}")
        self.status = status
        self.headers = headers


def requested_wait(error: BaseException) -> float:
    """Returns the seconds that the server asks for, in `Retry-After` or in the hub's `RateLimit`."""
    headers = {name.lower(): value for name, value in _headers(error).items()}
    retry_after = headers.get("retry-after", "")
    if retry_after.isdecimal():
        return float(retry_after)
    if then := _moment(retry_after):
        now = _moment(headers.get("date", "")) or time.time()  # The server's clock may differ from ours.
        return then - now
    return max(map(float, _RATE_LIMIT.findall(headers.get("ratelimit", ""))), default=0)


def _moment(date: str) -> float | None:
    with contextlib.suppress(ValueError, OverflowError):
        if parsed := email.utils.parsedate_tz(date):
            return email.utils.mktime_tz(parsed)
    return None


def _headers(error: BaseException) -> Mapping[str, str]:
    response = getattr(error, "response", error)
    if isinstance(response, dict):  # botocore
        return response.get("ResponseMetadata", {}).get("HTTPHeaders", {})
    return getattr(response, "headers", None) or (_headers(error.__cause__) if error.__cause__ else {})


def lacks_credentials(error: BaseException) -> bool:
    """Tells whether the client could not get credentials, or has ones that have expired. Both can pass."""
    response = getattr(error, "response", None)
    if isinstance(response, dict) and response.get("Error", {}).get("Code") in _EXPIRED_CODES:
        return True
    if _CREDENTIAL_ERROR.search(type(error).__name__):
        return True
    return error.__cause__ is not None and lacks_credentials(error.__cause__)


def status_of(error: BaseException) -> int | None:
    """Returns the HTTP status that an error stands for, in each client's way of saying it."""
    if "aiohttp.http_exceptions" in (type(error).__module__, type(error.__cause__).__module__):
        return None  # aiohttp calls a garbled or cut response a 400.
    if isinstance(error, FileNotFoundError):
        return 404
    if isinstance(error, PermissionError) or str(error).startswith("Forbidden"):
        return 403
    response = getattr(error, "response", None)
    if isinstance(response, dict):
        status = response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return 408 if response.get("Error", {}).get("Code") == "RequestTimeout" else status
    for status in (getattr(response, "status_code", None), getattr(error, "status", None), getattr(error, "code", 0)):
        if isinstance(status, int) and 400 <= status < 600:
            return status
    return status_of(error.__cause__) if error.__cause__ else None
