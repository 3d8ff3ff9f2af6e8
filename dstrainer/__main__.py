import sys

from dstrainer.cli import program

if __name__ == "__main__":
    sys.exit(program())
