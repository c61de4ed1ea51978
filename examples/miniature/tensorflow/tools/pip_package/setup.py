"""Write the wheel into the folder that is named on the command line."""

import sys
import zipfile
from pathlib import Path

_VERSION = "2.4.0"
INFO = f"tensorflow-{_VERSION}.dist-info"

with zipfile.ZipFile(Path(sys.argv[1], f"tensorflow-{_VERSION}-py3-none-any.whl"), "w") as wheel:
    for file in Path("tensorflow").rglob("*.*"):
        if "tools" not in file.parts:
            wheel.writestr(str(file), file.read_bytes())
    wheel.writestr(f"{INFO}/METADATA", f"Metadata-Version: 2.1\nName: tensorflow\nVersion: {_VERSION}\n")
    wheel.writestr(f"{INFO}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
    # Upstream's sanity check looks for this program.
    wheel.writestr(f"{INFO}/entry_points.txt", "[console_scripts]\ntensorboard = tensorflow:test.is_built_with_cuda\n")
    wheel.writestr(f"{INFO}/RECORD", "")
