"""`js.Buckets`: its arguments, the records' lengths and a step's padding.

Its order is in `_plan/bucketed.py`, and its section of the state in `_loader/state/buckets.py`.
"""

from jaxshard._loader.buckets.argument import Buckets

__all__ = ["Buckets"]
