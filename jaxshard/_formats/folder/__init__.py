"""A folder whose files are the records. To the seam of formats, the whole folder is one file."""
