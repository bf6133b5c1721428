"""`python -m tilert`."""

from tilert.cli import main

if __name__ == "__main__":
    main()
