"""The native replayer: its C++, and the Python that builds and loads it."""
