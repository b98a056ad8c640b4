#!/usr/bin/env python
import sys

from tocsin.cli import main

if __name__ == "__main__":
    main(["manage", *sys.argv[1:]])
