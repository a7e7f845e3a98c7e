"""Runs `fanwall` with a wall clock that a test can step: python clocks.py FILE ARGUMENTS...

The file holds the seconds to add. The machine's own clock is never touched.
"""

import sys
import time
from pathlib import Path

if __name__ == "__main__":
    step, real = Path(sys.argv.pop(1)), time.time
    time.time = lambda: real() + float(step.read_text())
    del sys.path[0]

    from fanwall_cli import main

    main()
