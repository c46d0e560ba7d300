"""`js.Buckets`: its arguments, the records' lengths, a step's padding and the state. The order is in `_plan`."""

from jaxshard._loader.buckets.argument import Buckets

__all__ = ["Buckets"]
