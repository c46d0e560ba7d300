"""Bytes from disks and object stores, and what is kept of them: the disk cache and unpacked copies."""
