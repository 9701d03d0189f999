import contextlib
import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

from formats import frozen
from toposentry import Sentry, ToposentryError
from toposentry.arrays import checksum
from toposentry.compute.hardware import has_onednn

FILES = sorted(Path(__file__).parent.glob("*/*.sentry"))
SMALL = [path for path in FILES if path.stem != "clip"]
ODD_VALUES = [None, True, -1, 0, 10**12, 1e300, float("nan"), "", "x", [], [0], {}, {"a": 1}]
CHANGES = [
    lambda values: values[:0],
    lambda values: values[:1],
    lambda values: values[..., 1:],
    lambda values: values[None],
    lambda values: values.astype(np.int8),
    lambda values: values.astype(np.float16),
    lambda values: np.full(values.shape, np.nan),
    lambda values: values * 0 - 1 if values.dtype.kind != "u" else values,
    lambda values: values.astype(np.int64) + 10**12,
    None,
]


def test_every_detector_has_a_file():
    assert {path.stem for path in SMALL} == set(frozen.DETECTORS)


@pytest.mark.parametrize("path", FILES, ids=lambda path: f"{path.parent.name}-{path.stem}")
def test_a_released_file_gives_the_scores_it_gave(path):
    if (is_clip := path.stem == "clip") and not has_onednn():
        pytest.skip("was fitted in bfloat16 on an x86 processor")
    report = Sentry.load(path, None if is_clip else frozen.network()).scan(frozen.images(path.stem)[1])
    expected = json.loads((path.parent / "expected.json").read_text())[path.stem]
    assert frozen.figures(report) == pytest.approx(expected, rel=0.01, abs=0.6 if is_clip else 1e-4)


def places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from places(value[key])


@pytest.mark.filterwarnings("ignore")
@settings(max_examples=600)
@given(st.sampled_from(SMALL), st.data())
def test_a_changed_file_with_a_valid_checksum_is_refused_or_scans(tmp_path_factory, path, data):
    with safe_open(path, "numpy") as file:
        header, arrays = json.loads(file.metadata()["toposentry"]), file.get_tensors()
    if data.draw(st.booleans()):
        found = list(places(header))
        holder, key = found[data.draw(st.integers(0, len(found) - 1))]
        holder[key] = data.draw(st.sampled_from(ODD_VALUES))
    else:
        name, change = data.draw(st.sampled_from(sorted(arrays))), data.draw(st.sampled_from(CHANGES))
        values = arrays.pop(name)
        arrays |= {name: np.ascontiguousarray(change(values))} if change else {}
    text, changed = json.dumps(header), tmp_path_factory.getbasetemp() / "changed.sentry"
    save_file(arrays, changed, {"toposentry": text, "sha256": checksum(text, arrays)})
    with contextlib.suppress(ToposentryError):
        report = Sentry.load(changed, frozen.network()).scan(frozen.images(path.stem)[1])
        assert len(json.loads(report.to_json())["images"]) + len(report.unreadable) == 6
