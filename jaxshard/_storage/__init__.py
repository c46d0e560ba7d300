"""Bytes from disks and object stores, and what is cached of them: the disk cache and the cache folder."""
