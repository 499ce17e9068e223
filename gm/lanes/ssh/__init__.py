"""The caller's side of a lane that shares no folder with it. The far side is `portable/agent.py`."""
