import json

import pytest

from ebtf.cli import main
from ebtf.exclusions import store


class ExclusionDirectories:
    """A site directory and a shipped one, both empty at first."""

    def __init__(self, root):
        self.site, self.shipped = root / "site", root / "shipped"
        self.site.mkdir()
        self.shipped.mkdir()

    def write_entries(self, *entries, file="site/common.toml"):
        """Each entry is a dictionary, in which `when` is one too. The reason is optional."""
        lines = ["format = 1"]
        for entry in entries:
            when = {f"when.{key}": value for key, value in entry.get("when", {}).items()}
            keys = {"reason": "Because.", **{key: entry[key] for key in entry if key != "when"}, **when}
            lines += ["", "[[test]]", *(f"{key} = {json.dumps(value)}" for key, value in keys.items())]
        path = self.site.parent / file
        path.write_text("\n".join(lines) + "\n")
        return path


@pytest.fixture
def exclusion_dirs(tmp_path, monkeypatch):
    directories = ExclusionDirectories(tmp_path)
    monkeypatch.setenv("EBTF_EXCLUSIONS", str(directories.site))
    monkeypatch.setattr(store, "SHIPPED_DIRECTORY", directories.shipped)
    return directories


@pytest.fixture
def run_command(capsys):
    """Run `ebtf exclusions`, check its exit code, and return what it printed."""

    def run_exclusions(*args, exit_code=0):
        actual = main(["exclusions", *map(str, args)])
        out, err = capsys.readouterr()
        assert actual == exit_code, out + err
        return json.loads(out) if "--json" in args else out + err

    return run_exclusions
