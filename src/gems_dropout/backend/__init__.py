"""The drop-in door: overrides of aten's dropout ops that give stock's bits."""
