"""Channels between processes: packets, burst channels, staging, polling, the doorbell and workers' counters."""
