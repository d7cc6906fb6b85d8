"""Every use of another library's private names, a file for each library."""
