"""The nightly in a checkout, where it starts before anything is installed."""

import sys

from assay_nightly.command import main

if __name__ == "__main__":
    sys.exit(main())
