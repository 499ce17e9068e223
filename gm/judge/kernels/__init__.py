"""The kernel check: each real call of a kernel against its formula, from that call's own arguments."""
