import sys
from pathlib import Path

import pytest
import support


@pytest.fixture(scope="session", autouse=True)
def check_installed_plugin_matches_checkout():
    """These tests run the installed eb and ebtf. An outdated installation would not test the checkout."""
    package_path = support.run_offline(
        sys.executable, "-I", "-c", "import ebtf; print(ebtf.__path__[0])"
    ).stdout.strip()
    packages = Path(package_path).parent
    for source_path, installed_path in {"ebtf": "ebtf", "easyblocks": "easybuild/easyblocks/generic"}.items():
        for file in (support.REPO / source_path).rglob("*.py"):
            installed_file = packages / installed_path / file.relative_to(support.REPO / source_path)
            if not installed_file.is_file() or installed_file.read_bytes() != file.read_bytes():
                pytest.exit(f"{file} is not what is installed. Run scripts/test, or `pip install -e .`", returncode=1)
