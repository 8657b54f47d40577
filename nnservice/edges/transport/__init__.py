"""Listeners, TLS, authentication, HTTP/1.1, HTTP/2 and gRPC's framing."""
