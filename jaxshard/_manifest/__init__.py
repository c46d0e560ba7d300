"""Manifests. One file pins a data set, so that opening it lists nothing and opens no index."""
