"""What to read, when, and on which host. Like `jaxshard.shuffle`, it needs NumPy alone and touches no file."""
