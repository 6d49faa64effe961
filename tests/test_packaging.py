import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

ROOT = Path(__file__).parent.parent
FOLDERS = "core", "index_updater", "models", "nextwatch", "stream"


def test_a_wheel_from_the_sdist_holds_every_file_under_one_import_name():
    for name in FOLDERS:
        shutil.copytree(ROOT / name, name, symlinks=True, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, name)
    files = [path for name in FOLDERS for path in Path(name).rglob("*") if path.is_file()]
    expected = {str(path if path.parts[0] == "nextwatch" else "nextwatch" / path) for path in files}
    subprocess.run([sys.executable, "-m", "build"], check=True, capture_output=True)
    names = zipfile.ZipFile(next(Path("dist").glob("*.whl"))).namelist()
    assert {name for name in names if ".dist-info/" not in name} == expected
