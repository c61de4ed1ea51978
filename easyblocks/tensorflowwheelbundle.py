"""A bundle of Python packages, one of which is a prebuilt wheel of TensorFlow."""

from easybuild.easyblocks.generic.pythonbundle import PythonBundle

from easybuild.easyblocks.generic.tensorflowwheel import WheelInstallation
from ebtf.easybuild import hook


class TensorFlowWheelBundle(WheelInstallation, PythonBundle):
    """Install the packages as PythonBundle does, and test the installed TensorFlow."""

    @staticmethod
    def extra_options() -> dict[str, list]:
        """Return PythonBundle's parameters and the plugin's."""
        return {**PythonBundle.extra_options(), **hook.get_extra_options(for_wheel=True)}
