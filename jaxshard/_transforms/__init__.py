"""Per-record transforms: how they are called, and the decoding that they share."""
