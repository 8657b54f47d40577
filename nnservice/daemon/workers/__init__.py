"""Worker processes: starting and watching them, and the channels that lead to them."""
