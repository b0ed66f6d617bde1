"""The reader of GGUF, which is imported only for a file that is one."""
