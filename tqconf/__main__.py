import sys

from tqconf.cli import main

if __name__ == "__main__":
    sys.exit(main())
