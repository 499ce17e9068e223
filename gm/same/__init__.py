"""Two computations that should agree: `gm.assert_same`, and the forms that are checked in the same way."""
