"""What it takes to give stock's masks: aten's ops as a table, the self-check, and when a call may draw."""
