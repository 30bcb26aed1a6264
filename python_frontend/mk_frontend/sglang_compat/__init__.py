"""Every subclass of, and every write into, SGLang's private parts."""
