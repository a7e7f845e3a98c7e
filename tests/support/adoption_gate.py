"""Runs `fanwall` so that it adopts a session of its ledger only when a packet needs that one.

python adoption_gate.py FILE ARGUMENTS... adopts the others once FILE exists.
"""

import asyncio
import sys
from pathlib import Path

if __name__ == "__main__":
    gate = Path(sys.argv.pop(1))
    del sys.path[0]

    from fanwall_cli import main
    from fanwall_controller import adopting

    async def pause():
        await asyncio.sleep(0.01)
        adopting._QUANTUM = 50 if gate.exists() else 0

    adopting._QUANTUM, adopting._pause = 0, pause
    main()
