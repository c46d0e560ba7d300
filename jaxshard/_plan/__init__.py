"""What to read, when, and on which host. Like `jaxshard.shuffle`, it needs NumPy alone and touches no file.

Which record each row of each step gets:
  stream      The steps of a job. `bucketed` sorts them by length, and `placement` gives their rows to hosts.
  blend       Which source of a mixture a position draws from, by its `shares` and until its `epoch_end`. The sources
              take turns by `interleave` or `by_source`, which both use the trees in `forks`.

Which blocks a host reads and holds for them:
  host        Cuts a host's future into a `chunk` at a time. `permuted` makes faster chunks for narrow records.
  footprint   The stored blocks under a view's own.
  residency   When each block is fetched and dropped.
"""
