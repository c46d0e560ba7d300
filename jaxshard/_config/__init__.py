"""Loaders from YAML files. docs/configs.md lists the keys."""
