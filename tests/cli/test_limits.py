import io
import os
import struct
import subprocess
import sys
import zipfile
import zlib

import numpy as np
import pytest

CAPPED = """
import resource, sys
from toposentry import Sentry, ToposentryError
from toposentry.images import ImageStream

held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, [held + (1 << 30)] * 2)
for path in sys.argv[1:]:
    try:
        if path.endswith(".sentry"):
            Sentry.load(path)
        stream = ImageStream(path)
        assert not list(stream.frames(lambda pixels: pixels))
        print(stream.unreadable[0].reason)
    except ToposentryError as error:
        print(error)
"""


def png_that_claims(side):
    def chunk(content):
        return struct.pack(">I", len(content) - 4) + content + struct.pack(">I", zlib.crc32(content))

    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n" + chunk(header) + chunk(b"IDAT" + zlib.compress(bytes(99))) + chunk(b"IEND")


def array_that_claims(*shape):
    np.lib.format.write_array_header_1_0(
        header := io.BytesIO(), {"descr": "|u1", "fortran_order": False, "shape": shape}
    )
    return header.getvalue()


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory through /proc")
def test_absurd_sizes_are_refused_under_a_cap_on_memory(tmp_path):
    header = b'{"a":{"dtype":"F32","shape":[1000000000000],"data_offsets":[0,4000000000000]}}'
    files = {
        "large.png": (png_that_claims(12_000), "limit"),
        "absurd.png": (png_that_claims(10**6), "limit"),
        "absurd.npy": (array_that_claims(10**9, 224, 224, 3), "not a readable"),
        "rows.npy": (array_that_claims(10**8, 1, 1, 1), "limit"),
        "absurd.npz": (b"", "not a readable"),
        "header.sentry": (struct.pack("<Q", 2**60) + header, "not a .sentry"),
        "tensor.sentry": (struct.pack("<Q", len(header)) + header, "not a .sentry"),
        "large.sentry": (b"", "limit"),
    }
    for name, (content, _) in files.items():
        (tmp_path / name).write_bytes(content)
    os.truncate(tmp_path / "rows.npy", 10**8 + 128)
    os.truncate(tmp_path / "large.sentry", 3 << 30)
    with zipfile.ZipFile(tmp_path / "absurd.npz", "w") as archive:
        archive.writestr("images.npy", files["absurd.npy"][0])
    result = subprocess.run(
        [sys.executable, "-c", CAPPED, *files], cwd=tmp_path, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    for line, (_, expected) in zip(result.stdout.splitlines(), files.values(), strict=True):
        assert expected in line
