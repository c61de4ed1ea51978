"""A known-answer test of each library that a TensorFlow build can take from the system."""

import contextlib
import ctypes
import hashlib
import json
import os
import socket
import struct
import sys
import tempfile
import threading
import zlib
from typing import Any, Callable, Dict

import numpy as np

from ebtf.worker.compat import VERSION, create_session, get_first_element, require_version, tf
from ebtf.worker.errors import CheckFailedError, CheckSkipped
from ebtf.worker.verify.evaluation import Result, assert_equal

SAMPLE_TEXT = b"A known answer. " * 40
SAMPLE_IMAGE = np.arange(4 * 5 * 3, dtype="uint8").reshape(4, 5, 3) * 4
MAX_JPEG_ERROR = 4  # of 255
HTTP2_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
GRPC_CONNECTION_TIMEOUT = 20  # seconds


def _evaluate_tensor(build_tensor: Callable[[], Any]) -> Any:
    """Call `build_tensor` in a new graph, and return the value of its result."""
    with tf.Graph().as_default(), create_session(optimise=False) as session:
        return session.run(build_tensor())


def check_zlib() -> None:
    """Decompress data that Python has compressed."""
    compressed = zlib.compress(SAMPLE_TEXT)
    actual = _evaluate_tensor(lambda: tf.decode_compressed(compressed, "ZLIB"))
    assert_equal("decompression", actual, SAMPLE_TEXT)


def _create_png_chunk(chunk_type: bytes, data: bytes) -> bytes:
    checksum = zlib.crc32(chunk_type + data)
    return struct.pack(">I", len(data)) + chunk_type + data + struct.pack(">I", checksum)


def _create_png_file() -> bytes:
    """Return SAMPLE_IMAGE as a PNG file, encoded without libpng."""
    height, width, _ = SAMPLE_IMAGE.shape
    header = struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)  # 8-bit RGB
    scanlines = b"".join(b"\0" + row.tobytes() for row in SAMPLE_IMAGE)
    chunks = [(b"IHDR", header), (b"IDAT", zlib.compress(scanlines)), (b"IEND", b"")]
    return b"\x89PNG\r\n\x1a\n" + b"".join(_create_png_chunk(*chunk) for chunk in chunks)


def check_png() -> None:
    """Decode a known PNG file, then encode and decode the same image."""
    decoded = _evaluate_tensor(lambda: tf.image.decode_png(_create_png_file()))
    assert_equal("decoding", decoded, SAMPLE_IMAGE)
    restored = _evaluate_tensor(lambda: tf.image.decode_png(tf.image.encode_png(SAMPLE_IMAGE)))
    assert_equal("encoding and decoding", restored, SAMPLE_IMAGE)


def check_jpeg() -> None:
    """Encode and decode an image of uniform 8x8 blocks, which even a lossy codec must preserve."""
    image = SAMPLE_IMAGE.repeat(8, axis=0).repeat(8, axis=1)

    def build_round_trip() -> Any:
        return tf.image.decode_jpeg(tf.image.encode_jpeg(image, quality=100, chroma_downsampling=False))

    restored = _evaluate_tensor(build_round_trip)
    max_error = np.abs(restored.astype(int) - image).max()
    if max_error > MAX_JPEG_ERROR:
        raise CheckFailedError(
            f"encoding and decoding changed a colour by {max_error} of 255, expected at most {MAX_JPEG_ERROR}"
        )


def check_gif() -> None:
    """Decode a known GIF file with one pixel."""
    header = b"GIF89a" + struct.pack("<HHBBB", 1, 1, 0x80, 0, 0)
    palette = bytes([10, 20, 30, 200, 100, 50])
    image_descriptor = b"," + struct.pack("<HHHHB", 0, 0, 1, 1, 0)
    image_data = b"\x02\x02\x4c\x01\x00;"  # LZW codes: clear, colour 1, end
    decoded = _evaluate_tensor(lambda: tf.image.decode_gif(header + palette + image_descriptor + image_data))
    assert_equal("decoding", decoded, [[[[200, 100, 50]]]])


def check_snappy() -> None:
    """Compress and decompress a tensor."""
    require_version((2, 3), "The Snappy check")
    from tensorflow.python.data.experimental.ops.compression_ops import compress, uncompress

    values = np.arange(1000, dtype="int32") % 7
    restored = _evaluate_tensor(lambda: uncompress(compress(tf.constant(values)), tf.TensorSpec([1000], "int32")))
    assert_equal("compression and decompression", restored, values)


def check_sqlite() -> None:
    """Query an in-memory database."""
    require_version((1, 13), "SqlDataset")

    def build_query() -> Any:
        query = "select 6 * 7, upper('sql')"
        return get_first_element(tf.data.experimental.SqlDataset("sqlite", ":memory:", query, (tf.int64, tf.string)))

    number, text = _evaluate_tensor(build_query)
    assert_equal("the query", repr((int(number), text)), repr((42, b"SQL")))


def _create_lmdb_file(key: bytes, value: bytes) -> bytes:
    """Return an LMDB database that maps `key` to `value`: two meta pages and a leaf page, in the 64-bit layout."""
    page_size = 4096
    no_page = 2**64 - 1
    meta = b"".join(
        [
            struct.pack("=IIQQ", 0xBEEFC0DE, 1, 0, 2**20),  # magic number, version, address and map size
            struct.pack("=IHH5Q", page_size, 8, 0, 0, 0, 0, 0, no_page),  # the database of free pages
            struct.pack("=IHH5Q", 0, 0, 1, 0, 1, 0, 1, 2),  # the main database, whose root is page 2
            struct.pack("=QQ", 2, 1),  # last page and transaction ID
        ]
    )
    pages = []
    for page_number in (0, 1):
        header = struct.pack("=QHHHH", page_number, 0, 8, 0, 0)
        pages.append((header + meta).ljust(page_size, b"\0"))
    node = struct.pack("=IHH", len(value), 0, len(key)) + key + value
    node_offset = page_size - len(node)
    leaf_header = struct.pack("=QHHHHH", 2, 0, 2, 18, node_offset, node_offset)
    pages.append(leaf_header.ljust(node_offset, b"\0") + node)
    return b"".join(pages)


def check_lmdb() -> None:
    """Read a known database with one entry."""
    if VERSION >= (2, 13):
        raise CheckSkipped("TensorFlow supports LMDB only before 2.13")
    entry = [b"key!", b"answer"]
    with tempfile.NamedTemporaryFile(suffix=".mdb") as database, tf.Graph().as_default(), create_session() as session:
        database.write(_create_lmdb_file(*entry))
        database.flush()
        filenames = tf.FIFOQueue(1, [tf.string], shapes=())
        session.run(filenames.enqueue([database.name]))
        actual = session.run(tf.LMDBReader().read(filenames))
    assert_equal("reading", list(actual), entry)


def check_icu() -> None:
    """Look up the script codes of a Latin, a Greek and a Cyrillic letter."""
    require_version((1, 13), "The ICU check")
    script_codes = _evaluate_tensor(lambda: tf.strings.unicode_script([0x41, 0x3B1, 0x416]))
    assert_equal("unicode_script", script_codes, [25, 14, 8])


def check_re2() -> None:
    """Swap two words with a regular expression."""
    actual = _evaluate_tensor(lambda: tf.regex_replace("tensor flow", r"(\w+) (\w+)", r"\2 \1"))
    assert_equal("regex_replace", actual, b"flow tensor")


def check_double_conversion() -> None:
    """Parse decimal numbers exactly."""
    literals = ["0.1", "-2.5e-300", "1.7976931348623157e308"]
    actual = _evaluate_tensor(lambda: tf.string_to_number(literals, tf.float64))
    assert_equal("string_to_number", actual, [float(literal) for literal in literals])


def check_jsoncpp() -> None:
    """Find an op in the timeline that the profiler writes with JsonCpp."""
    op_name = "known_answer"
    graph = tf.Graph()
    with graph.as_default(), create_session(optimise=False) as session, tempfile.TemporaryDirectory() as directory:
        metadata = tf.RunMetadata()
        product = tf.matmul(tf.ones([9, 9]), tf.ones([9, 9]), name=op_name)
        session.run(product, options=tf.RunOptions(trace_level=tf.RunOptions.FULL_TRACE), run_metadata=metadata)
        builder = tf.profiler.ProfileOptionBuilder
        options = builder(builder.time_and_memory(0, 0)).with_timeline_output(os.path.join(directory, "timeline"))
        tf.profiler.profile(graph, metadata, cmd="graph", options=options.build())
        timeline_path = os.path.join(directory, os.listdir(directory)[0])
        with open(timeline_path) as stream:
            event_names = [event["name"] for event in json.load(stream)["traceEvents"]]
    if op_name not in event_names:
        raise CheckFailedError(f"the profiler's timeline has no event for the op {op_name}")


def check_grpc() -> None:
    """Check that TensorFlow's gRPC client sends the HTTP/2 connection preface.

    The client connects to a loopback socket. TensorFlow's own server would accept commands from the whole network.
    """
    os.environ.update(no_grpc_proxy="127.0.0.1", no_proxy="127.0.0.1")
    received: list = []

    def receive_preface() -> None:
        with listener, listener.accept()[0] as connection:
            received.append(connection.recv(len(HTTP2_PREFACE), socket.MSG_WAITALL))

    listener = socket.socket()
    listener.bind(("127.0.0.1", 0))
    listener.listen(1)
    target = "grpc://{}:{}".format(*listener.getsockname())
    thread = threading.Thread(target=receive_preface, daemon=True)
    thread.start()
    with contextlib.suppress(tf.errors.UnavailableError, tf.errors.DeadlineExceededError):
        tf.Session.reset(target, config=tf.ConfigProto(operation_timeout_in_ms=300))
    thread.join(GRPC_CONNECTION_TIMEOUT)
    assert_equal("reading the client's connection preface", received, [HTTP2_PREFACE])


def check_protobuf() -> None:
    """Pass a message from Python to C++, and one from C++ to Python."""
    example = tf.train.Example()
    example.features.feature["n"].int64_list.value.extend([300, -1])
    feature_spec = {"n": tf.FixedLenFeature([2], tf.int64)}
    features = _evaluate_tensor(lambda: tf.parse_single_example(example.SerializeToString(), feature_spec))
    assert_equal("parsing", features["n"], [300, -1])

    serialized = _evaluate_tensor(lambda: tf.serialize_tensor(SAMPLE_IMAGE))
    tensor_proto_class = type(tf.make_tensor_proto(0))
    assert_equal("serialization", tf.make_ndarray(tensor_proto_class.FromString(serialized)), SAMPLE_IMAGE)


def check_flatbuffers() -> None:
    """Convert a model to TensorFlow Lite, whose file format is FlatBuffers, and run it."""
    require_version((1, 15), "The TensorFlow Lite check")
    # In 1.15, the converter runs toco from PATH.
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), *os.get_exec_path()])
    with tf.Graph().as_default(), create_session() as session:
        x = tf.placeholder("float32", [1, 3])
        model = tf.lite.TFLiteConverter.from_session(session, [x], [x * 2 + 1]).convert()
    interpreter = tf.lite.Interpreter(model_content=model)
    interpreter.allocate_tensors()
    input_index = interpreter.get_input_details()[0]["index"]
    output_index = interpreter.get_output_details()[0]["index"]
    interpreter.set_tensor(input_index, np.array([[1, 2, 3]], "float32"))
    interpreter.invoke()
    assert_equal("the converted model", interpreter.get_tensor(output_index), [[3, 5, 7]])


def check_nsync() -> None:
    """Make one thread wait on a condition variable until another thread has filled a queue."""
    with tf.Graph().as_default(), create_session() as session:
        queue = tf.FIFOQueue(1, [tf.int32], shapes=())
        enqueue_ops = [queue.enqueue([number]) for number in range(5)]
        dequeued = queue.dequeue_many(5)
        thread = threading.Thread(target=lambda: [session.run(op) for op in enqueue_ops], daemon=True)
        thread.start()
        assert_equal("the queue", session.run(dequeued), range(5))
        thread.join()


def _load_c_function(name: str, return_type: Any) -> tuple:
    """Return the C function `name` as TensorFlow's library resolves it, and a result that names its library.

    The checks call such a function directly, because no op uses it without a network.
    """
    module = next(module for key, module in list(sys.modules.items()) if key.endswith("_pywrap_tensorflow_internal"))
    function = getattr(ctypes.CDLL(module.__file__), name, None)
    if function is None:
        raise CheckSkipped(f"this build does not export or link {name}")
    function.restype = return_type
    dl_info = (ctypes.c_char_p * 4)()  # a Dl_info structure, whose first member is the library's path
    ctypes.CDLL("libdl.so.2").dladdr(function, dl_info)
    library_path = os.fsdecode(dl_info[0] or b"?")
    return function, {"message": f"{name} comes from {library_path}"}


def check_curl() -> Result:
    """Parse a date with the curl library that TensorFlow uses."""
    parse_date, result = _load_c_function("curl_getdate", ctypes.c_long)
    assert_equal("curl_getdate", parse_date(b"Sun, 09 Sep 2001 01:46:40 GMT", None), 10**9)
    return result


def check_ssl() -> Result:
    """Compute a SHA-256 digest with the SSL library that TensorFlow uses."""
    compute_sha256, result = _load_c_function("SHA256", ctypes.c_void_p)
    digest = ctypes.create_string_buffer(32)
    compute_sha256(SAMPLE_TEXT, ctypes.c_size_t(len(SAMPLE_TEXT)), digest)
    assert_equal("SHA256", digest.raw.hex(), hashlib.sha256(SAMPLE_TEXT).hexdigest())
    return result


# Each key is part of a check label, //verify/libraries:KEY, and must not change.
CHECKS: Dict[str, Callable] = {
    "zlib": check_zlib,
    "png": check_png,
    "jpeg": check_jpeg,
    "gif": check_gif,
    "snappy": check_snappy,
    "sqlite": check_sqlite,
    "lmdb": check_lmdb,
    "icu": check_icu,
    "re2": check_re2,
    "double_conversion": check_double_conversion,
    "jsoncpp": check_jsoncpp,
    "grpc": check_grpc,
    "protobuf": check_protobuf,
    "flatbuffers": check_flatbuffers,
    "nsync": check_nsync,
    "curl": check_curl,
    "ssl": check_ssl,
}
