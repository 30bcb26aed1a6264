"""Starts, watches and ends the server's processes."""
