import sys

from shardpipe.cli import main

if __name__ == "__main__":
    sys.exit(main())
