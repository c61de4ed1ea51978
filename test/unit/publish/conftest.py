from functools import partial
from pathlib import Path

import pytest

from ebtf.publish.layout import InstallLayout
from ebtf.publish.transaction import InstallTransaction


@pytest.fixture
def create_transaction():
    def create_transaction(root, **options):
        layout = InstallLayout(prefix=root / "TensorFlow/2.4.0-foss", module_file=root / "modules/2.4.0.lua")
        create_directory = partial(Path.mkdir, parents=True, exist_ok=True)
        return InstallTransaction(layout, create_directory=create_directory, print_warning=print, **options)

    return create_transaction
