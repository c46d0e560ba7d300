"""`join`: `opening.py` has the keys hashed and matched, and gives the view in `joined.py`."""
