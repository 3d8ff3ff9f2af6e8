"""`python -m dstrainer.hostfile`, which the launch scripts and users' copies of them run."""

import sys

from dstrainer.distributed.hostfile import main

if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
