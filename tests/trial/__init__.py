"""The long trial: `make trial`. Start reading at `play.py`, which plays one round."""
