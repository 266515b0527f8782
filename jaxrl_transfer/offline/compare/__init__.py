"""`shift`: what differs between a target and each of its sources."""
