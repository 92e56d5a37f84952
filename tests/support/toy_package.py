"""The build files of a toy `trl`, which needs nothing from an index. Its code is the file `trl.py`."""

BACKEND = """
import zipfile
def build_wheel(folder, *args, **kwargs):
    with zipfile.ZipFile(f"{folder}/trl-0.2.dev0-py3-none-any.whl", "w") as wheel:
        wheel.write("trl.py", "trl/__init__.py")
        wheel.writestr("trl-0.2.dev0.dist-info/METADATA", "Metadata-Version: 2.1\\nName: trl\\nVersion: 0.2.dev0\\n")
        wheel.writestr("trl-0.2.dev0.dist-info/WHEEL", "Wheel-Version: 1.0\\nRoot-Is-Purelib: true\\n")
        wheel.writestr("trl-0.2.dev0.dist-info/RECORD", "")
    return "trl-0.2.dev0-py3-none-any.whl"
build_editable = build_wheel
"""
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
