"""`python -m jaxshard` is the `jaxshard` command."""

from jaxshard._cli import main

main()
