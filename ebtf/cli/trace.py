"""`ebtf trace`: record the intermediate tensors of a model."""

import argparse
from pathlib import Path

from ebtf.cli import ExitCode, options
from ebtf.cli.tensorflow_loader import select_tensorflow
from ebtf.core.errors import EbtfError
from ebtf.host.node import Node
from ebtf.trace import recordings
from ebtf.util.serialization import encode_json, to_json_object

DEFAULT_SIGNATURE = "serving_default"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the arguments of `ebtf trace` to `parser`."""
    parser.add_argument("output_directory", type=Path, metavar="DIR", help="a new or empty directory for the recording")
    options.add_tensorflow_arguments(parser, positional_prefix=False)
    parser.add_argument(
        "--format",
        choices=[recordings.TFDBG, recordings.TENSOR_TRACER],
        default=recordings.TFDBG,
        help="tfdbg stores complete tensors; tensor-tracer stores four statistics per tensor (default: %(default)s)",
    )
    parser.add_argument(
        "--device",
        choices=["cpu", "gpu"],
        default="cpu",
        help="the device that runs the model; gpu selects the first visible GPU (default: %(default)s)",
    )
    parser.add_argument(
        "--model", type=Path, metavar="DIR", help="the SavedModel to trace (default: the built-in reference models)"
    )
    parser.add_argument(
        "--signature", metavar="NAME", help=f"the signature of the SavedModel to call (default: {DEFAULT_SIGNATURE})"
    )
    parser.add_argument(
        "--inputs",
        type=Path,
        metavar="FILE",
        help="a .npz file with one array per model input, by name (default: random values with a fixed seed)",
    )
    options.add_json_option(parser)


def run_command(args: argparse.Namespace) -> ExitCode:
    """Record the intermediate tensors of `args.model`, or of the reference models, in `args.output_directory`."""
    if (args.signature or args.inputs) and not args.model:
        raise EbtfError("--signature and --inputs apply only to a SavedModel. Pass its directory to --model.")
    tensorflow = select_tensorflow(args.prefix, args.python)
    node = Node.detect()
    info = recordings.create_recording(
        tensorflow.python,
        tensorflow.env,
        node,
        output_directory=args.output_directory,
        recorder=args.format,
        gpu_id=_get_first_gpu_id(node) if args.device == "gpu" else "",
        model_directory=args.model,
        signature=args.signature or DEFAULT_SIGNATURE,
        inputs_file=args.inputs,
    )
    if args.json:
        directory = str(args.output_directory.absolute())
        print(encode_json({"format": recordings.FORMAT_VERSION, "folder": directory, **to_json_object(info)}))
    else:
        description = recordings.describe_recording(args.output_directory)
        print(f"Recorded {', '.join(info.models)} with {args.format} in {description}")
    return ExitCode.SUCCESS


def _get_first_gpu_id(node: Node) -> str:
    """Return the ID of the first visible GPU of `node`. Raise EbtfError if there is none."""
    if not node.gpus:
        raise EbtfError("--device gpu: no GPU is visible to this job. Run it on a GPU node, or omit --device.")
    return node.gpus[0].id
