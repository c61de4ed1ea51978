import subprocess
import sys

import fakes
import pytest

from ebtf.core.errors import TensorFlowNotFoundError
from ebtf.core.installation import Installation
from ebtf.core.probe import detect_build
from ebtf.core.results import BuildInfo

PYTHON = sys._base_executable  # a virtual environment always ignores the user's site-packages
BUILD = BuildInfo("2.4.0", python=PYTHON)


@pytest.fixture
def user_site_packages(tmp_path, monkeypatch):
    """The user's site-packages directory, in a temporary HOME, with a fake TensorFlow installed."""
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("site.USER_BASE", str(tmp_path / ".local"))
    result = subprocess.run([PYTHON, "-m", "site", "--user-site"], capture_output=True, text=True)
    directory = result.stdout.strip()
    fakes.create_tensorflow_package(tmp_path / directory / "tensorflow")
    return directory


def test_external_installation_imports_from_user_site_packages(user_site_packages, tmp_path):
    env = Installation.from_external(BUILD, tmp_path).get_environment()
    assert detect_build(PYTHON, env).location == user_site_packages


def test_module_installation_ignores_user_site_packages(user_site_packages, tmp_path):
    env = Installation(tmp_path, BUILD, {}).get_environment()
    with pytest.raises(TensorFlowNotFoundError, match="has no TensorFlow installed"):
        detect_build(PYTHON, env)
