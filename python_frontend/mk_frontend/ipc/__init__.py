"""The scheduler's end of SGLang's ZMQ sockets."""
