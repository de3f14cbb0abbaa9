"""The native CPU head: its C++ sources."""
