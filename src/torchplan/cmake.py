"""`python -m torchplan.cmake` prints a CMAKE_PREFIX_PATH with the C++ package and libtorch."""

import importlib.util
from pathlib import Path

from torchplan.errors import Error


def prefix_path() -> str:
    here = Path(__file__).resolve().parent
    folders = (here / "cpp", here.parent.parent / "cpp")  # installed, or in a checkout
    found = [folder for folder in folders if (folder / "torchplanConfig.cmake").is_file()][:1]
    if not found:
        raise Error("torchplan was installed without its C++ core. Install a wheel.")
    torch = importlib.util.find_spec("torch")
    return ";".join([str(found[0]), *(torch.submodule_search_locations or () if torch else ())])


if __name__ == "__main__":
    print(prefix_path())
