"""What Parquet and Arrow files share: the types of their columns, and the values that those give."""
