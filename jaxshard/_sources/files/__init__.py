"""The sources that read files, one for each format."""
