"""`python -m claimcard`."""

from claimcard.cli.main import main

if __name__ == "__main__":
    main()
