"""Structured output: compiling grammars, and the masks that hold a request to one."""
