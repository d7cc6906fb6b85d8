"""`fuse`: finds the work around a model's dropouts, and runs it in one kernel on stock's masks."""
