"""What `js.Groups` makes of keys that it cannot find, in `batch_sizes` and in a state."""

import pytest

import jaxshard as js
from support import numbers

KINDS = js.ArraySource({"kind": ["short"] * 4 + ["long"] * 4, "x": [[1]] * 4 + [[1, 2, 3]] * 4})


def sizes(by, batch_sizes):
    loader = js.Loader(
        KINDS, batch_size=4, ragged=[] if by != "kind" else "x", buckets=js.Groups(by, batch_sizes=batch_sizes)
    )
    return sorted((batch["kind"][0], len(batch["kind"])) for batch in loader)


def test_a_misspelt_key_is_refused_beside_a_right_one():
    with pytest.raises(js.Error, match=r"has \['lnog'\], which no record has for its key, and lacks \['long'\]"):
        sizes("kind", {"short": 4, "lnog": 2})


@pytest.mark.parametrize(
    ("by", "batch_sizes"),
    [("kind", {"long": 2}), ("kind", {"short": 4, "long": 2, "vast": 1}), (js.Buckets("x", [2, 4, 8]), {4: 2, 8: 1})],
)
def test_keys_may_be_left_out_or_be_unused(by, batch_sizes):
    assert sizes(by, batch_sizes) == [("long", 2), ("long", 2), ("short", 4)]


def test_a_restore_inside_a_round_says_each_thing_once(caplog):
    def batches(name):
        mixture = js.Mixture({name: numbers(12), "b": numbers(20)})
        return iter(js.Loader(mixture, batch_size=4, shuffle=True, buckets=js.Groups("__source__")))

    with batches("a") as before, batches("z") as after:
        next(before)
        after.set_state(before.get_state(), restart=["b"])
        assert [batch["id"].tolist() for batch in after] == [batch["id"].tolist() for batch in before]
    assert caplog.messages == [
        "The source 'z' has the data of the state's 'a', and goes on from there.",
        "The source 'b' is as the state has it, so it goes on. It can be taken out of restart.",
    ]
