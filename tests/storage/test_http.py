"""Web servers: signed URLs, credentials, and requests to slow down."""

import base64

import fsspec
import pytest

import jaxshard as js
from servers import Faulty
from support import write_tars


@pytest.fixture
def server(tmp_path, cache):
    write_tars(tmp_path, [3])
    with Faulty(tmp_path) as server:
        yield server


def redirect(server, location):
    server.intercept = lambda request: (302, b"", {"Location": location}) if request.path == "/hop.tar" else None


SIGNED = "/day%3D1/a%3Ab%7e.tar?name=attachment%3B%20filename%2A%3DUTF-8%27%27a.tar&key=k%2F1%2Fs3&Signature=a%2Bb+c"


@pytest.mark.parametrize("options", [{}, {"encoded": True}])
@pytest.mark.parametrize("path", [SIGNED, "/hop.tar"])
def test_a_signed_url_arrives_as_it_was_signed(tmp_path, server, path, options):
    (write_tars(tmp_path / "day=1", [3]) / "000.tar").rename(tmp_path / "day=1/a:b~.tar")
    redirect(server, server.url + SIGNED)
    assert list(js.TarSource(server.url + path, storage_options=options)) == list(js.open(tmp_path / "000.tar"))
    assert set(server.log) == {path, SIGNED}


@pytest.mark.parametrize("path", ["/é 100%.tar", "/hop.tar"])
def test_what_a_url_cannot_hold_is_escaped(tmp_path, server, path):
    (tmp_path / "000.tar").rename(tmp_path / "é 100%.tar")
    redirect(server, "/%C3%A9 100%.tar")
    assert len(js.open(server.url + path)) == 3
    assert server.log[-1] == "/%C3%A9%20100%25.tar"


def authorizations(server):
    """The set that will hold each request's Authorization header."""
    seen = set()
    earlier = server.intercept
    server.intercept = lambda request: seen.add(request.headers["Authorization"]) or earlier(request)
    return seen


BEARER = {"headers": {"authorization": "Bearer token"}}


@pytest.mark.parametrize(
    ("options", "sent"),
    [
        (BEARER, "Bearer token"),
        ({"client_kwargs": BEARER}, "Bearer token"),
        ({}, f"Basic {base64.b64encode(b'me:word').decode()}"),
    ],
)
def test_netrc_applies_where_no_header_is_given(server, netrc, options, sent):
    seen = authorizations(server)
    assert len(js.open(f"{server.url}/000.tar", storage_options=options, retries=0)) == 3
    assert seen == {sent}


def test_headers_from_fsspecs_own_config(server, monkeypatch):
    monkeypatch.setitem(fsspec.config.conf, "http", BEARER)
    seen = authorizations(server)
    js.open(f"{server.url}/000.tar")
    assert seen == {"Bearer token"}


@pytest.mark.parametrize(("name", "follows"), [("X-Api-Key", False), ("private-token", False), ("User-Agent", True)])
def test_only_headers_that_hold_no_key_follow_a_redirect_to_another_server(tmp_path, server, name, follows):
    ours, theirs = set(), set()

    def pass_on(request):
        ours.add(request.headers.get(name))
        return 302, b"", {"Location": f"{other.url}/000.tar"}

    with Faulty(tmp_path) as other:
        server.intercept = pass_on
        other.intercept = lambda request: theirs.add(request.headers.get(name))
        assert js.open(f"{server.url}/hop.tar", storage_options={"headers": {name: "word"}})[2]
    assert (ours, theirs) == ({"word"}, {"word" if follows else None})


def test_authorization_does_not_follow_a_redirect_to_another_server(tmp_path, server):
    with Faulty(tmp_path) as other:
        redirect(server, f"{other.url}/000.tar")
        ours, theirs = authorizations(server), authorizations(other)
        assert len(js.open(f"{server.url}/hop.tar", storage_options=BEARER)) == 3
    assert (ours, theirs) == ({"Bearer token"}, {None})


@pytest.mark.slow
@pytest.mark.parametrize("protocol", ["http", "s3"])
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "Mon, 01 Jan 2001 00:00:42 GMT", "Date": "Mon, 01 Jan 2001 00:00:00 GMT"}, 42),
        ({"RateLimit": '"resolvers";r=0;t=250'}, 250),
        ({"Retry-After": "9" * 400}, 330),
        ({"RateLimit": '"resolvers";r=10;t=250'}, 0),
        ({"Retry-After": "Mon, 01 Jan 2001 00:00:42 GMT"}, 0),
        ({"Retry-After": "soon"}, 0),
    ],
)
def test_the_wait_that_a_server_asks_for(tmp_path, server, waits, caplog, protocol, headers, seconds):
    write_tars(tmp_path / "bucket", [3])
    url, options = server.place(protocol)
    source = js.open(f"{url}/000.tar", storage_options=options, retries=1)
    server.intercept = lambda request: None if waits else (429, b"", headers)
    assert source[1]["cls"] == b"1"
    assert waits == [pytest.approx(seconds, abs=0.05)]
    assert ("asks us to wait" in caplog.text) == (seconds > 10)
