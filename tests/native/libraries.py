"""Running a test on each instruction set: those of this processor, or the one that ATTNLAYERS_TEST_RUNNER names.

That variable holds an instruction set and a command that starts runner.cpp, as in ``neon qemu-aarch64 runner``.
"""

import ctypes
import os
import shlex
import struct
import subprocess
from contextlib import contextmanager
from functools import cache
from unittest import mock

import pytest
import torch

from attnlayers.ops.backends.native import library

RUNNER = shlex.split(os.environ.get("ATTNLAYERS_TEST_RUNNER", ""))
NAMES = RUNNER[:1] or list(library.INSTRUCTION_SETS)
every_instruction_set = pytest.mark.parametrize("instruction_set", NAMES)
needs_kernels = pytest.mark.skipif(library.active is None, reason=f"no native kernels: {library.unavailable()}")


class RemoteLibrary:
    def __init__(self, name, *command):
        self.name, self.instruction_set = name, library.INSTRUCTION_SETS[name]
        self.process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def run(self, kernel, arguments):
        storages = [value.untyped_storage() for value in arguments.values() if isinstance(value, torch.Tensor)]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages}
        request = [_block(kernel.encode() + b"\0"), struct.pack("<q", len(sizes))]
        request += [_block(ctypes.string_at(address, size)) for address, size in sizes.items()]
        request.append(struct.pack("<q", len(arguments)))
        for name, value in arguments.items():
            if isinstance(value, torch.Tensor):
                block = list(sizes).index(value.untyped_storage().data_ptr())
                fields = (block, value.storage_offset() * value.element_size(), library.bytes_spanned(value))
            else:
                fields = (-1, 0, value)
            request += [_block(name.encode() + b"\0"), struct.pack("<qqd", *fields)]
        self.process.stdin.write(b"".join(request))
        self.process.stdin.flush()
        reply = self.process.stdout.read(257)
        assert len(reply) == 257, "the kernel's process ended"
        for address, size in sizes.items():
            ctypes.memmove(address, self.process.stdout.read(size), size)
        library.raise_for_status(kernel, reply[0], reply[1:].split(b"\0")[0].decode())


def _block(content):
    return struct.pack("<q", len(content)) + content


@cache
def load(name):
    """The kernels of an instruction set. It skips the test if they cannot run here."""
    try:
        return RemoteLibrary(*RUNNER) if RUNNER else library.Library(name)
    except OSError as error:
        if RUNNER:
            raise
        pytest.skip(f"{library.INSTRUCTION_SETS[name].title}: {error}")


@contextmanager
def running_on(name, threads=1):
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        with mock.patch.object(library, "active", load(name)):
            yield
    finally:
        torch.set_num_threads(before)
