"""Judging a deployment and the machine under it: the logic of `check`, `isolate` and `doctor`."""
