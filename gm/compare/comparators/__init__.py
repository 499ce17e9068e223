"""The comparators: each knows what to keep of one kind of output, and when two are the same."""
