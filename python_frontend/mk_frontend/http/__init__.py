"""What stands between a socket and SGLang's handlers: routes, access, limits and refusals."""
