"""The worker's ends of burst channels: requests become jobs, and answers become packets. See docs/protocols.md."""
