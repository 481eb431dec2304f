"""Reads the thunks, which are the runtime's list of work, out of a serialized GPU executable.

JAX has no API for this. The executable is a Riegeli file inside another one, whose records are
compressed with Snappy, and one of them is a `GpuExecutableProto`. The schema of that message comes
from the CUDA plugin's own binary, so it always matches the compiler.
"""

import contextlib
import functools
import importlib.util
import mmap
import struct

from google.protobuf import descriptor_pb2, descriptor_pool, message, message_factory

_RIEGELI_SIGNATURE = bytes.fromhex("83af70d10d884a3f")
_BLOCK, _BLOCK_HEADER, _CHUNK_HEADER = 65536, 24, 40
_CHUNK_KINDS = b"rsmp"  # Records, the signature, metadata and padding.
_VARINT, _LENGTH_DELIMITED = 0, 2  # Protobuf's wire types.


def decode(serialized):
    """The `GpuExecutableProto` in what an executable's `serialize` returns."""
    inner = next(x for x in _records(serialized) if x.startswith(_RIEGELI_SIGNATURE))
    for record in reversed(list(_records(inner))):
        with contextlib.suppress(message.DecodeError):  # Other records hold other things.
            if (program := _executable_class().FromString(record)).thunks:
                return program
    raise ValueError("no thunks in this executable")


@functools.cache
def _executable_class():
    (folder,) = importlib.util.find_spec("jax_plugins.xla_cuda13").submodule_search_locations
    with open(f"{folder}/xla_cuda_plugin.so", "rb") as file:
        plugin = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
    pool = descriptor_pool.DescriptorPool()

    @functools.cache
    def add(name):
        schema = _embedded_schema(plugin, name)
        for dependency in schema.dependency:
            add(dependency)
        pool.Add(schema)

    add("xla/service/gpu/gpu_executable.proto")
    return message_factory.GetMessageClass(pool.FindMessageTypeByName("xla.gpu.GpuExecutableProto"))


def _embedded_schema(binary, name):
    """It starts with its name and its package, and ends where the bytes stop being its fields."""
    start = end = binary.find(b"\n" + bytes([len(name)]) + name.encode() + b"\x12")
    while True:
        field, wire_type = divmod(binary[end], 8)
        if not 1 <= field < 15 or wire_type not in (_VARINT, _LENGTH_DELIMITED):
            return descriptor_pb2.FileDescriptorProto.FromString(binary[start:end])
        number, end = _varint(binary, end + 1)
        if wire_type == _LENGTH_DELIMITED:
            end += number


def _records(data):
    """Those of the first Riegeli file in `data`."""
    data = data[data.find(_RIEGELI_SIGNATURE) :]
    # A header interrupts the chunks at the start of every block.
    data = b"".join(data[at + _BLOCK_HEADER : at + _BLOCK] for at in range(0, len(data), _BLOCK))
    at = 0
    while at + _CHUNK_HEADER <= len(data):
        size, kind, count = struct.unpack_from("<8xQ8xc7s", data, at)
        if kind not in _CHUNK_KINDS:
            return
        at += _CHUNK_HEADER
        if kind == b"r":
            yield from _chunk_records(data[at : at + size], int.from_bytes(count, "little"))
        at += size


def _chunk_records(chunk, count):
    """A chunk has its kind of compression, the sizes of its records, and then their bytes."""
    expand = {0: bytes, ord("s"): _unsnappy}[chunk[0]]
    length, start = _varint(chunk, 1)
    sizes, values = expand(chunk[start : start + length]), expand(chunk[start + length :])
    in_sizes = in_values = 0
    for _ in range(count):
        size, in_sizes = _varint(sizes, in_sizes)
        yield values[in_values : in_values + size]
        in_values += size


def _unsnappy(data):
    """Snappy alternates literal bytes with copies of earlier output."""
    _, at = _varint(data, 0)  # The expanded size, from Riegeli,
    _, at = _varint(data, at)  # and again from Snappy.
    out = bytearray()
    while at < len(data):
        length, kind = divmod(data[at], 4)
        is_literal = kind == 0
        extra = max(length - 59, 0) if is_literal else (1, 2, 4)[kind - 1]
        number = int.from_bytes(data[at + 1 : at + 1 + extra], "little")
        at += 1 + extra
        if is_literal:
            length = (number if extra else length) + 1
            out += data[at : at + length]
            at += length
            continue
        if kind == 1:  # The tag also holds the distance's top three bits.
            length, distance = length % 8 + 4, length // 8 * 256 + number
        else:
            length, distance = length + 1, number
        start = len(out) - distance
        pattern = out[start : start + length]  # It repeats, if the copy overlaps its own output.
        out += (pattern * (length // distance + 1))[:length]
    return bytes(out)


def _varint(data, at):
    """The number at `at`, and the position after it."""
    value = shift = 0
    while True:
        value |= (data[at] & 127) << shift
        if data[at] < 128:
            return value, at + 1
        at, shift = at + 1, shift + 7
