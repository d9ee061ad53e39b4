"""The entry point of ``python -m rotdet``."""

from rotdet.cli import main

main()
