"""Streams and Triton's sequences: state that the daemon keeps from one request to the next."""
