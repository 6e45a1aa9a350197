"""One HTTP/2 connection to a gRPC port, with every header in the test's hands."""

import socket
import ssl

import h2.config
import h2.connection
import h2.events

HEALTH = "/grpc.health.v1.Health/Check"
GOAWAY = 7


class Connection:
    def __init__(self, port, sni=None):
        """With `sni`, it speaks TLS."""
        self.socket = socket.create_connection(("127.0.0.1", port), timeout=30)
        if sni:
            context = ssl.create_default_context()
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
            self.socket = context.wrap_socket(self.socket, server_hostname=sni)
        unchecked = h2.config.H2Configuration(
            validate_outbound_headers=False, normalize_outbound_headers=False
        )
        self.h2 = h2.connection.H2Connection(unchecked)
        self.h2.initiate_connection()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def await_event(self, *kinds):
        while True:
            self.socket.sendall(self.h2.data_to_send())
            received = self.socket.recv(65536)
            assert received, "the connection was closed"
            found = [e for e in self.h2.receive_data(received) if isinstance(e, kinds)]
            if found:
                return found[0]

    def await_goaway(self):
        """Its error code. The h2 package would refuse the PING that follows a graceful one."""
        frames = self.socket.makefile("rb")
        while head := frames.read(9):
            payload = frames.read(int.from_bytes(head[:3], "big"))
            if head[3] == GOAWAY:
                return int.from_bytes(payload[4:8], "big")
        return None

    def is_served(self, authority="usher", more_headers=(), path=HEALTH):
        """Makes a health check. False if its stream is reset."""
        stream = self.h2.get_next_available_stream_id()
        start = {":method": "POST", ":scheme": "http", ":authority": authority, ":path": path}
        grpc = [("content-type", "application/grpc"), *more_headers]
        self.h2.send_headers(stream, [*start.items(), *grpc])
        self.h2.send_data(stream, bytes(5), end_stream=True)
        ending = self.await_event(h2.events.TrailersReceived, h2.events.StreamReset)
        return isinstance(ending, h2.events.TrailersReceived)
