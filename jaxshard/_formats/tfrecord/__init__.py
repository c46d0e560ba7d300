"""TFRecord files. A *shard* is one of them, and a *feature* is a named list of values in a record."""
