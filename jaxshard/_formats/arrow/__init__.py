"""Arrow IPC files and streams, read in place with plain reads: a memory map kills the process if its file is cut.

The words are Arrow's. A *batch* is a record batch or a dictionary batch. It holds an *array* for each column and for
each type inside one, and an array has *buffers*.
"""
