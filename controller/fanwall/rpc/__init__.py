"""gRPC, for P4Runtime between the controller and a switch.

Each new session costs a packet-in, two writes and a packet-out. grpcio hands every message from
thread to thread, and the h2 library's frames took longer than all else that a first packet waits
for. Here, the messages that are ready together share one HTTP/2 frame and one system call.
"""
