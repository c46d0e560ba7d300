"""File systems that take their server from the URL, as HDFS, SFTP and Azure do."""

import pickle
from typing import ClassVar

import fsspec
import pytest
from fsspec.utils import infer_storage_options

import jaxshard as js
from support import write_parquet, write_tars


class Cluster(fsspec.AbstractFileSystem):
    """Has the URL rules of fsspec's HDFS. Each host is a local folder."""

    protocol = "cluster"
    cachable = False
    folders: ClassVar = {}

    def __init__(self, host="default", password=None, **options):
        super().__init__()
        if password:
            raise ValueError(f"{password} is not the password")
        self.folder = self.folders[host]

    @classmethod
    def _strip_protocol(cls, path):
        return infer_storage_options(path)["path"].rstrip("/")

    @staticmethod
    def _get_kwargs_from_urls(path):
        return {key: value for key, value in infer_storage_options(path).items() if key in ("host", "password")}

    def ls(self, path, detail=True, **options):
        path = self._strip_protocol(path)
        return [
            {
                "name": f"{path}/{child.name}",
                "size": child.stat().st_size,
                "type": "file" if child.is_file() else "directory",
            }
            for child in (self.folder / path.lstrip("/")).iterdir()
        ]

    def cat_file(self, path, start=None, end=None, **options):
        return (self.folder / self._strip_protocol(path).lstrip("/")).read_bytes()[start:end]


@pytest.fixture(autouse=True)
def hosts(tmp_path, cache):
    fsspec.register_implementation("cluster", Cluster)
    for host, count in {"default": 1, "a": 2, "b": 3}.items():
        Cluster.folders[host] = write_tars(tmp_path / host / "data", [count]).parent


@pytest.mark.parametrize("path", ["data/000.tar", "data", "*/*.tar", "**/*.tar"])
def test_each_url_reaches_its_own_host(path):
    source = js.open([f"cluster://b:8020/{path}", f"cluster://a/{path}", f"cluster:///{path}"])
    source = pickle.loads(pickle.dumps(source))
    assert [int(record["cls"]) for record in source] == [0, 1, 2, 0, 1, 0]
    assert source.locate(0).file == "cluster://b:8020/data/000.tar"


def test_an_option_overrides_the_url():
    assert len(js.open("cluster://a/data", storage_options={"host": "b"})) == 3


def test_options_do_not_reach_a_store_of_another_protocol(tmp_path):
    fsspec.register_implementation("other", Cluster, clobber=True)
    source = js.open(["cluster://a/data", "other://a/data/000.tar"], storage_options={"host": "b"})
    assert [int(record["cls"]) for record in source] == [0, 1, 2, 0, 1]


def test_partitions_below_a_host(tmp_path):
    write_parquet(tmp_path / "a/table/day=7", [2])
    assert js.open("cluster://a/table")[0]["day"] == 7


def test_a_password_in_the_url_appears_in_no_message():
    with pytest.raises(js.Error, match="is not the password") as caught:
        js.open("cluster://me:hunter2@a/data")
    assert "hunter2" not in str(caught.value)
