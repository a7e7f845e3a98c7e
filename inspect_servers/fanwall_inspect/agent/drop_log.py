"""The pipe on which the home Suricata tells the agent why it dropped each packet.

A pipe loses nothing, unlike Suricata's sockets, and needs no room on a disk.
"""

PIPE_FILE = "drops.pipe"

# An eve-log output. The MAC addresses hold the serial number that names the packet.
EVE_OUTPUT = {
    "enabled": "yes",
    "filetype": "regular",
    "filename": PIPE_FILE,
    "ethernet": "yes",
    "metadata": "no",
    "types.0": "drop",
    "types.0.drop.alerts": "yes",
    "types.0.drop.flows": "all",
}
