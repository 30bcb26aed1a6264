"""Errors that end the server."""

from mk_frontend.errors import StartupError

__all__ = ["DeviceFault", "StartupError"]


class DeviceFault(Exception):
    """A decode step failed on the GPU, so no later result can be trusted."""
