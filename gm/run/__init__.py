"""Running a model again and again from the same state, and watching its modules and operators."""
