"""Decides which record each row of each step gets. Like `jaxshard.shuffle`, it needs NumPy alone and touches no file.

stream      The steps of a job, and which of their rows each host gets.
mixture     Which source of a mixture each position draws from.
bucketed    A stream whose steps are sorted by length, for `js.Buckets`.
grouped     A stream whose steps each hold one key, for `js.Groups`.

Which blocks a host reads and holds for its rows is decided in `_loader/read_ahead.py`.
"""
