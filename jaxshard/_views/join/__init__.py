"""`join`: hashing keys, matching them in kept passes, and the view that adds the other source's fields."""
