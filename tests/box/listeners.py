"""Answers TCP and UDP on [::], at the ports that it is given, and prints each visit."""

import select
import socket
import sys

listeners = []
for port in map(int, sys.argv[1:]):
    listeners.append(
        socket.create_server(("::", port), family=socket.AF_INET6, dualstack_ipv6=True)
    )
    listeners.append(socket.socket(socket.AF_INET6, socket.SOCK_DGRAM))
    listeners[-1].bind(("::", port))
print("listening", flush=True)
while True:
    for listener in select.select(listeners, [], [])[0]:
        try:
            if listener.type == socket.SOCK_STREAM:
                print("visit by TCP", listener.getsockname()[1], flush=True)
                listener.accept()[0].close()
            else:
                print("visit by UDP", listener.getsockname()[1], flush=True)
                listener.sendto(b"here", listener.recvfrom(2048)[1])
        except OSError as error:
            print(error, flush=True)
