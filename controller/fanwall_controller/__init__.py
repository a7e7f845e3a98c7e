"""The controller. `service` starts it, `daemon` connects it to the switch, `controller` runs it.

A first packet is judged in `slow_path.first_packets`, NAT ports are chosen in `sessions.nat`, and
homes and helpers are picked in `inspection.homes_and_helpers`.
"""
