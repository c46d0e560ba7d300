"""Reads through obstore, held against the files themselves and against each store's own client."""

import base64
import concurrent.futures
import contextlib
import multiprocessing
import os
import random
import re
import signal
import subprocess
import sys
import threading
import time
import types

import aiohttp.connector
import pytest
import s3fs

import jaxshard as js
import servers
from jaxshard._storage import routes
from jaxshard._storage.stores import Stores
from servers import Faulty
from support import eventually, write_files, write_parquet

DATA = random.Random(0).randbytes(300_000)
PROTOCOLS = ["http", "s3", "gs", "az"]
pytestmark = pytest.mark.slow


@pytest.fixture
def server(tmp_path, cache):
    write_files(tmp_path / "bucket", {"a": DATA})
    with Faulty(tmp_path) as server:
        yield server


@pytest.fixture
def taken(monkeypatch):
    """The ranges that obstore has delivered."""
    spans, get = [], routes._get

    def noting(*arguments):
        data = get(*arguments)
        spans.append(arguments[-1])
        return data

    monkeypatch.setattr(routes, "_get", noting)
    return spans


@pytest.fixture
def as_cloud(monkeypatch):
    """Has our servers count as a cloud's own, to which obstore may send secrets."""
    monkeypatch.setattr(routes, "_CLOUD", re.compile(r"https?://127\.0\.0\.1:"))


@pytest.fixture
def clock(monkeypatch):
    """The time as routes see it."""
    clock = types.SimpleNamespace(now=1000.0, monotonic=lambda: clock.now)
    monkeypatch.setattr(routes, "time", clock)
    return clock


def read_once(url, options=None, **network):
    """Returns a file that the store's own client has read from."""
    file = Stores(options, network).store(url).stat(url)
    assert file.read(0, 1) == DATA[:1]
    return file


def opened(server, protocol, name="a", options=(), **network):
    url, ours = server.place(protocol)
    return read_once(f"{url}/{name}", ours | dict(options), **network)


def requests_to(server):
    """The list that will hold each ranged request's path and headers. A listing from the opening may yet arrive."""
    seen = []
    server.intercept = lambda r: seen.append((r.path, r.headers)) if "Range" in r.headers else None
    return seen


def by_obstore(headers):
    """It alone sends the names of headers in lower case."""
    return "range" in list(headers)


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_reads_after_the_first_go_by_obstore(tmp_path, server, protocol):
    write_files(tmp_path / "bucket", {"day=1/é a+b&c": DATA[::-1]})
    file = opened(server, protocol)
    other = file.store.stat(file.path[:-1] + "day=1/é a+b&c")
    seen = requests_to(server)
    for start, stop in [(0, 1), (5, 70_000), (1, 299_999), (299_999, 300_000)]:
        for each, content in [(file, DATA), (other, DATA[::-1])]:
            data = each.read(start, stop - start)
            assert (type(data), data) == (bytes, content[start:stop])
    assert [by_obstore(headers) for _, headers in seen] == [True] * 8


def test_a_real_s3_server_accepts_the_signatures(tmp_path, s3, taken, monkeypatch):
    options, upload = s3
    names = ["a", "day=1/é a+b&c", "100%/%41#?x", "~!*'();:@$,[]^|\\"]
    url = upload(write_files(tmp_path, dict.fromkeys(names, DATA)))
    # obstore reads these too, and they must not win over the options.
    monkeypatch.setenv("AWS_SESSION_TOKEN", "another-token")
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"{options['endpoint_url']}/elsewhere")
    store = read_once(f"{url}/a", options | {"requester_pays": True}).store
    assert [file.read(7, 9) for file in store.walk(url)] == [DATA[7:16]] * 4
    assert len(taken) == 4


def test_a_private_authority_and_a_customers_key(tmp_path, taken, s3, as_cloud):
    with servers.minio(tmp_path, tls=True) as options:
        options["s3_additional_kwargs"] = {"SSECustomerAlgorithm": "AES256", "SSECustomerKey": "k" * 32}
        client = s3fs.S3FileSystem(**options, skip_instance_cache=True)
        client.mkdir("bucket")
        client.pipe_file("bucket/a", DATA)
        assert read_once("s3://bucket/a", options).read(7, 9) == DATA[7:16]
    assert taken == [(7, 16)]


def test_a_bucket_in_another_region(server, taken):
    moved = 301, b"<Error><Code>PermanentRedirect</Code></Error>", {"X-Amz-Bucket-Region": "eu-north-1"}
    server.intercept = lambda request: None if "/eu-north-1/" in request.headers["Authorization"] else moved
    assert opened(server, "s3").read(7, 9) == DATA[7:16]
    assert taken == [(7, 16)]


def test_s3_credentials_from_a_profile(tmp_path, server, monkeypatch, as_cloud):
    profile = "[work]\naws_access_key_id = found\naws_secret_access_key = secret\naws_session_token = session\n"
    monkeypatch.setenv("AWS_SHARED_CREDENTIALS_FILE", str(write_files(tmp_path, {"aws": profile.encode()}) / "aws"))
    file = opened(server, "s3", options={"key": None, "secret": None, "profile": "work"})
    seen = requests_to(server)
    file.read(7, 9)
    ((_, headers),) = seen
    assert by_obstore(headers)
    assert ("Credential=found/" in headers["Authorization"], headers["X-Amz-Security-Token"]) == (True, "session")


BASIC = f"Basic {base64.b64encode(b'me:word').decode()}"


@pytest.mark.parametrize(
    ("protocol", "options", "expected"),
    [
        ("s3", {"anon": True}, {"Authorization": None}),
        ("s3", {"requester_pays": True}, {"X-Amz-Request-Payer": "requester"}),
        ("gs", {"requester_pays": "payer"}, {"Authorization": None, "X-Goog-User-Project": "payer"}),
        ("http", {"headers": {"X-Key": "1"}}, {"Authorization": BASIC, "X-Key": "1", "Accept-Encoding": "identity"}),
    ],
)
def test_obstore_sends_what_the_options_ask_for(server, netrc, as_cloud, protocol, options, expected):
    file = opened(server, protocol, options=options)
    seen = requests_to(server)
    file.read(7, 9)
    ((_, headers),) = seen
    assert by_obstore(headers)
    assert {name: headers[name] for name in expected} == expected


def test_a_route_is_learnt_again_with_the_new_token(server, clock, as_cloud):
    from google.oauth2.credentials import Credentials

    token = Credentials("old")
    file = opened(server, "gs", options={"token": token})
    seen = requests_to(server)
    file.read(7, 9)
    token.token = "new"
    clock.now += 61
    file.read(7, 9)
    file.read(7, 9)
    sent = [(by_obstore(headers), headers["Authorization"]) for _, headers in seen]
    assert sent == [(True, "Bearer old"), (False, "Bearer new"), (True, "Bearer new")]


@pytest.mark.parametrize("query", ["", "sv=2024-01-01&sig=a%2Bb%3D"])
def test_azure_with_a_shared_access_signature_or_nothing(server, as_cloud, query):
    settings = f"BlobEndpoint={server.url}/azure" + (f";SharedAccessSignature={query}" if query else "")
    file = opened(server, "az", options={"connection_string": settings})
    seen = requests_to(server)
    file.read(7, 9)
    ((path, headers),) = seen
    assert (by_obstore(headers), path.partition("?")[2], headers["Authorization"]) == (True, query, None)


def test_azure_with_a_token(tmp_path, server, monkeypatch, as_cloud):
    from azure.core.credentials import AccessToken

    class Identity:
        async def get_token(self, *_, **__):
            return AccessToken("token", int(time.time()) + 3600)

        async def close(self):
            pass

    monkeypatch.setenv("SSL_CERT_FILE", str(servers.certify(tmp_path / "tls")))
    monkeypatch.setattr(aiohttp.connector, "_SSL_CONTEXT_VERIFIED", aiohttp.connector._make_ssl_context(True))
    with Faulty(tmp_path, tmp_path / "tls") as server:
        host = f"{server.url.removeprefix('https://')}/azure"
        file = read_once("az://bucket/a", {"account_name": "azure", "account_host": host, "credential": Identity()})
        seen = requests_to(server)
        assert file.read(7, 9) == DATA[7:16]
    assert [(by_obstore(headers), headers["Authorization"]) for _, headers in seen] == [(True, "Bearer token")]


def test_a_server_that_gives_only_a_time(server, taken):
    headers = {"Content-Range": "bytes 0-0/300000", "Last-Modified": "Mon, 01 Jan 2001 00:00:42 GMT"}
    server.intercept = lambda _: (206, DATA[:1], headers)
    file = opened(server, "http")
    assert (file.read(0, 1), taken) == (DATA[:1], [(0, 1)])
    headers["Last-Modified"] = "Mon, 01 Jan 2001 00:00:43 GMT"
    with pytest.raises(js.Error, match="was changed"):
        file.read(0, 1)


@pytest.mark.parametrize("protocol", PROTOCOLS)
@pytest.mark.parametrize("fault", ["less", "cut", "reset", 503])
def test_the_stores_own_client_repeats_a_read_that_fails(server, taken, waits, protocol, fault):
    file = opened(server, protocol)
    server.requests = 0
    server.fault = lambda number: fault if number == 1 else None
    assert [file.read(7, 9), file.read(8, 9)] == [DATA[7:16], DATA[8:17]]
    assert (taken, waits) == ([(8, 17)], [])


def test_a_route_that_never_works_is_tried_ever_less_often(server, clock):
    file = opened(server, "http")
    tries = []
    server.intercept = lambda request: by_obstore(request.headers) and (tries.append(clock.now) or (400,))
    for _ in range(50):
        clock.now += 1
        assert file.read(7, 9) == DATA[7:16]
    assert [now - tries[0] for now in tries] == [0, 1, 2, 4, 8, 16, 32]


@pytest.mark.parametrize("name", ["b//a", "b/./a", "b/%61", "b/a?signature=1"])
def test_urls_that_obstore_would_change_are_sent_as_given(tmp_path, server, name):
    write_files(tmp_path / "bucket", {"b/a": DATA})
    file = opened(server, "http").store.stat(f"{server.url}/bucket/{name}")
    seen = requests_to(server)
    assert [file.read(7, 9), file.read(7, 9)] == [DATA[7:16]] * 2
    assert [(path, by_obstore(headers)) for path, headers in seen] == [(f"/bucket/{name}", False)] * 2


@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_obstore_follows_no_redirect_to_another_host(tmp_path, server, protocol):
    """It would send on a session token, and after a second hop the Authorization header too."""
    file = opened(server, protocol)
    with Faulty(tmp_path) as other:
        elsewhere = {"Location": f"{other.url.replace('127.0.0.1', 'localhost')}/bucket/a"}
        server.intercept = lambda request: by_obstore(request.headers) and (307, b"", elsewhere)
        assert file.read(7, 9) == DATA[7:16]
    assert not other.log


def with_a_secret(server, case):
    """Returns a protocol, and options with which each request carries the word `hush`."""
    from google.oauth2.credentials import Credentials

    signed = f"BlobEndpoint={server.url}/azure;SharedAccessSignature=sv=2024-01-01&sig=hush"
    return {
        "bearer": ("http", {"headers": {"Authorization": "Bearer hush"}}),
        "cookie": ("http", {"headers": {"Cookie": "id=hush"}}),
        "session": ("s3", {"token": "hush"}),
        "oauth": ("gs", {"token": Credentials("hush")}),
        "sas": ("az", {"connection_string": signed}),
    }[case]


@pytest.mark.parametrize("case", ["bearer", "cookie", "session", "oauth", "sas"])
def test_no_secret_follows_a_late_redirect_to_another_port(tmp_path, server, waits, case):
    """The other server redirects once more, to itself, after which obstore sends all the first request's headers."""
    protocol, options = with_a_secret(server, case)
    file = opened(server, protocol, options=options, retries=0)
    ours, theirs = [], []
    with Faulty(tmp_path) as other:

        def redirect(seen, target, request):
            seen.append(f"{request.path} {request.headers}")
            return None if request.path == target else (307, b"", {"Location": other.url + target})

        server.intercept = lambda request: redirect(ours, "/hop", request)
        other.intercept = lambda request: redirect(theirs, "/bucket/a", request)
        with contextlib.suppress(js.Error):  # Not every client follows.
            assert file.read(7, 9) == DATA[7:16]
    assert "hush" in ours[0]
    assert [each for each in theirs if "hush" in each] == []


@pytest.mark.parametrize(
    ("url", "gets_secrets"),
    [
        ("https://bucket.s3.amazonaws.com", True),
        ("https://bucket.s3.us-gov-west-1.amazonaws.com", True),
        ("https://s3.dualstack.eu-north-1.amazonaws.com/a.bucket", True),
        ("https://bucket.s3.cn-north-1.amazonaws.com.cn", True),
        ("https://bucket.vpce-1a-2b.s3.us-east-1.vpce.amazonaws.com", True),
        ("https://storage.googleapis.com/bucket", True),
        ("https://account.blob.core.windows.net/container", True),
        ("http://bucket.s3.amazonaws.com", False),
        ("https://ec2-1-2-3-4.compute-1.amazonaws.com/bucket", False),
        ("https://s3-store-1.us-east-1.elb.amazonaws.com/bucket", False),
        ("https://storage.googleapis.com.example.org/bucket", False),
        ("https://example.org/storage.googleapis.com", False),
    ],
)
def test_only_the_clouds_own_hosts_get_secrets_by_obstore(url, gets_secrets):
    """These are only names: nothing is sent."""
    route = routes.Route("S3Store", url, 1, credentials=frozenset([("token", "hush")]))
    assert routes._may_leak(route) != gets_secrets


def test_a_signature_that_a_redirect_passes_on_fits_one_range(server):
    file = opened(server, "s3")
    seen = requests_to(server)
    file.read(7, 9)
    ((_, headers),) = seen
    assert by_obstore(headers)
    assert {"host", "if-match", "range"} <= set(
        re.search("SignedHeaders=([^,]*)", headers["Authorization"])[1].split(";")
    )


def test_a_server_that_redirects_is_left_to_aiohttp(tmp_path, server, as_cloud):
    with Faulty(tmp_path) as other:
        hop = 302, b"", {"Location": f"{other.url}/bucket/a"}
        server.intercept = lambda request: hop if request.path == "/bucket/hop" else None
        store = opened(server, "http", options={"headers": {"Authorization": "secret"}}).store
        seen = requests_to(other)
        assert store.stat(f"{server.url}/bucket/hop").read(7, 9) == DATA[7:16]
    assert [(by_obstore(headers), headers["Authorization"]) for _, headers in seen] == [(False, None)] * 2


@pytest.mark.parametrize(
    ("protocol", "named_by"), [("http", "env"), ("http", "option"), ("s3", "env"), ("s3", "option")]
)
def test_no_read_goes_round_a_proxy(tmp_path, server, monkeypatch, protocol, named_by):
    with Faulty(tmp_path) as proxy:  # It has the same files, so it need not pass anything on.
        options = {"http": {"proxy": proxy.url}, "s3": {"config_kwargs": {"proxies": {"http": proxy.url}}}}[protocol]
        if named_by == "env":
            monkeypatch.setenv("http_proxy", proxy.url)
            monkeypatch.setenv("no_proxy", "")
            options = {}
        assert opened(server, protocol, options=options).read(7, 9) == DATA[7:16]
    assert not server.log


@pytest.mark.parametrize("name", ["a", "a?signature=1"])
def test_hundreds_of_requests_are_in_flight(server, name):
    file = opened(server, "http", name, retries=0)
    everyone = threading.Barrier(200, timeout=60)
    server.lock = contextlib.nullcontext()
    server.intercept = lambda _: everyone.wait() and None
    with concurrent.futures.ThreadPoolExecutor(everyone.parties) as pool:
        assert b"".join(pool.map(lambda start: file.read(start, 1), range(200))) == DATA[:200]


def read_twice(file):
    assert [file.read(7, 9), file.read(7, 9)] == [DATA[7:16]] * 2


@pytest.mark.filterwarnings("ignore:.*fork")
@pytest.mark.parametrize("protocol", PROTOCOLS)
def test_a_forked_child_reads_without_obstores_threads(server, taken, protocol):
    file = opened(server, protocol)
    file.read(0, 1)
    child = multiprocessing.get_context("fork").Process(target=read_twice, args=[file], daemon=True)
    child.start()
    child.join(60)
    child.kill()
    assert (child.exitcode, file.read(7, 9), taken) == (0, DATA[7:16], [(0, 1), (7, 16)])


@contextlib.contextmanager
def hanging(server):
    """Leaves obstore's requests without an answer until the block ends. Gives a list of them."""
    waiting, ended = [], threading.Event()
    server.lock = contextlib.nullcontext()
    server.intercept = lambda request: by_obstore(request.headers) and (waiting.append(1), ended.wait(), None)[2]
    try:
        yield waiting
    finally:
        ended.set()


def test_close_does_not_wait_for_an_answer(tmp_path, server):
    write_parquet(tmp_path / "bucket", [100])
    source = js.open(f"{server.url}/bucket/000.parquet", timeout=1000)
    with hanging(server) as waiting, concurrent.futures.ThreadPoolExecutor(1) as side:
        batches = iter(js.Loader(source, batch_size=10))
        side.submit(next, batches)
        eventually(lambda: waiting)
        batches.close()


STUCK = """
import sys
from jaxshard._storage.stores import Stores

file = Stores(None, {"timeout": 1000}).store(sys.argv[1]).stat(sys.argv[1])
file.read(0, 1)
try:
    file.read(0, 1)
except KeyboardInterrupt:
    sys.exit(7)
"""


def test_ctrl_c_does_not_wait_for_an_answer(server):
    command = [sys.executable, "-c", STUCK, f"{server.url}/bucket/a"]
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)  # A child would go on ignoring it.
    with hanging(server) as waiting, subprocess.Popen(command) as child:
        signal.signal(signal.SIGINT, handler)
        try:
            eventually(lambda: waiting)
            os.kill(child.pid, signal.SIGINT)
            assert child.wait(60) == 7
        finally:
            child.kill()
