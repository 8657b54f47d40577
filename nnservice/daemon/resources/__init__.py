"""What callers hold in the daemon: leases, pools, buffers and regions."""
