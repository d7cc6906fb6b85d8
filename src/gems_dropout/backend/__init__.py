"""The overrides of aten's dropout ops that `enable()` switches on, and their counterpart for Inductor."""
