"""`python -m nnservice`."""

import sys

from nnservice.cli import main

sys.exit(main())
