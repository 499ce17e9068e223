"""The case of `train.py`."""

import gm


@gm.case
def script():
    return gm.Script("train.py", processes=2)
