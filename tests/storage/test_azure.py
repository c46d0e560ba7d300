"""Azure's blobs, from a server on loopback. test_routes.py has its credentials and its faults."""

import jaxshard as js
from servers import Faulty
from support import write_tars


def test_a_blob_gives_the_records_of_its_file(tmp_path, cache):
    local = js.open(write_tars(tmp_path / "bucket", [5]))
    with Faulty(tmp_path) as server:
        url, options = server.place("az")
        assert list(js.open(f"{url}/000.tar", storage_options=options)) == list(local)
