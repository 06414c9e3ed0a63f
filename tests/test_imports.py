"""Imports go one way: rowband, engine, planner, machine."""

import re

import pytest
from scaffold import ROOT, run_python

ALLOWED = {
    "machine": {"machine"},
    "planner": {"machine", "planner"},
    "engine": {"machine", "planner", "engine"},
}
EXTRAS = {"scipy", "torch", "PIL", "tifffile", "zarr", "h5py", "onnx", "dask", "threadpoolctl"}
EXTRAS |= {"pyvips", "rasterio", "imagecodecs", "pillow_heif", "tqdm", "nibabel"}


def imports(folder):
    sources = [p for p in (ROOT / folder).rglob("*") if p.suffix in (".py", ".pyi", ".pyx", ".pxd")]
    pattern = re.compile(r"^\s*(?:from (\S+) c?import|c?import (\S+))", re.MULTILINE)
    return {"".join(match) for path in sources for match in pattern.findall(path.read_text())}


@pytest.mark.parametrize("folder", ALLOWED)
def test_a_folder_imports_only_those_below_it(folder):
    ours = [name for name in imports(folder) if name.startswith(("rowband", "."))]
    assert {name.removeprefix("rowband.").split(".")[0] for name in ours} == ALLOWED[folder]


def test_the_planner_sees_no_arrays():
    assert not [name for name in imports("planner") if name.startswith("numpy")]


def test_a_call_needs_only_numpy():
    loaded = run_python("import sys; chain()(noise(3, 20, 20)); print(*sys.modules)").split()
    assert not EXTRAS & set(loaded)


def test_importing_the_package_loads_next_to_nothing():
    code = """
        import sys, numpy
        before = set(sys.modules)
        import rowband
        print(*(set(sys.modules) - before))
    """
    loaded = {name for name in run_python(code, prelude="").split() if "importlib" not in name}
    assert loaded == {"rowband", "rowband._hooks", "rowband._hooks.threadpoolctl"}


def test_the_public_names_appear_on_first_use():
    code = """
        import rowband as rb
        assert "Conv2d" in dir(rb) and not hasattr(rb, "Conv9d")
        from rowband import *
        assert type(Crop(1).plan((1, 5, 5))).__module__ == Conv2d.__module__ == "rowband"
    """
    run_python(code, prelude="")
