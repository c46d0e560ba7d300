"""Transforms of one record: how they are called, `js.Decode`, `js.Pad`, and what the image transforms share."""
