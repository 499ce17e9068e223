"""The code that also runs on the far side of an ssh lane, before any environment exists there.

It travels as source, and must run on a bare Python 3.6, the `python3` of RHEL 8. So it imports only the standard
library and this package, and quotes the annotations that such a Python cannot evaluate.
"""

LOG_LINES = 20  # enough for a short traceback


class LaneError(Exception):
    """A lane cannot be used. The message names the cause and the next step."""
