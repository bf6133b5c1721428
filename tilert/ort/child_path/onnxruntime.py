"""What `import onnxruntime` finds in a child process of `python -m tilert.ort`.

An import gives whatever `sys.modules` holds under the name once the module has run, so this one
only has to put another in its place.
"""

import sys
import warnings
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path

if find_spec("tilert"):
    import_module("tilert.ort").install()
else:
    warnings.warn(f"{sys.executable} cannot import tilert, and uses ONNX Runtime", stacklevel=2)
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).parent]
    del sys.modules[__name__]
    import_module(__name__)
