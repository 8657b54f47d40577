"""The daemon's whole behaviour, with no transport. Start reading at service.py."""
