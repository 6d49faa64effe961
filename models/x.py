import json
import os

_V = json.loads(os.environ.get("X", "{}"))


def X(name, default):
    return _V.get(name, default)
