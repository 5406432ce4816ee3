"""Opening objects that 0.1.0 pickled, whose classes have since moved."""

import sys
import types


def moved(old_module: str, **classes: type) -> None:
    """Let pickle find classes under the names that they had."""
    sys.modules[old_module] = module = types.ModuleType(old_module)
    vars(module).update(classes)
