"""Fields that hold the values of neighbouring records: the views behind `windows`.

A *window* is one field's values at some offsets from a record. It is an array if they are numbers of one shape, and
otherwise a list.
"""
