"""`fusion_report`: what drops in each module, how it ran, and what stood in the way."""
