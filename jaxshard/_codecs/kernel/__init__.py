"""The optional compiled kernel for JPEGs: its C, how it is built, and how it is called. Start at kernel.h."""
