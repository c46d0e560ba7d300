"""The state: a place in a job, as plain JSON. docs/formats.md gives its layout.

`resuming` makes a state and continues from one. `saved` and `buckets` read and check its sections, `steering` fits it
to a mixture that has changed, and `file` finds it in a checkpoint.
"""

from jaxshard._loader.state.file import STATE_FILE, read_state_file
from jaxshard._loader.state.resuming import Start, State, resume, seek, state_at
from jaxshard._loader.state.steering import restart_names

__all__ = ["STATE_FILE", "Start", "State", "read_state_file", "restart_names", "resume", "seek", "state_at"]
