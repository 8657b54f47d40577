"""The process that holds one model: bind, convert, run, sync."""
