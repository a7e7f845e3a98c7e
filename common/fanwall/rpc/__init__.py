"""gRPC on the h2 library, for P4Runtime between the controller and a switch.

Each new session costs a packet-in and a packet-out. grpcio hands every message from thread to
thread, which takes longer than opening the session; here, the messages that are ready together
share one HTTP/2 frame and one system call.
"""
