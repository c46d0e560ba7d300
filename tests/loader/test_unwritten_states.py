"""The states that wait for Orbax to finalize them, which it never does on a host that is not primary."""

import json

import jaxshard as js
from support import numbers


def test_only_the_latest_states_wait(tmp_path, monkeypatch):
    monkeypatch.setattr(js.checkpoint, "_unwritten", waiting := {})
    handler = js.checkpoint._Handler()
    with iter(js.Loader(numbers(8), batch_size=4)) as batches:
        for step in [*range(3000), 1976, 3000]:  # The oldest that waits is saved again.
            handler.save(tmp_path / str(step), js.checkpoint.Save(batches))
        assert list(waiting) == [str(tmp_path / str(step)) for step in [*range(1978, 3000), 1976, 3000]]
        (tmp_path / "1976").mkdir()
        handler.finalize(tmp_path / "1976")
        assert json.loads((tmp_path / "1976/jaxshard_state.json").read_text()) == batches.get_state()
