"""NIfTI and MGH files, made and read back by nibabel."""

import gzip
import sys
from pathlib import Path

import nibabel as nib
import numpy as np
import pytest
import tifffile
from commands import (
    STREAMED,
    contents,
    fails,
    levels,
    save_enlarger,
    save_mixer,
    save_ramp,
    save_voxel_mixer,
    succeeds,
)
from numpy.testing import assert_allclose, assert_array_equal

import rowband.io

QFORM = np.array([[0, -1.5, 0, 20], [0.8, 0, 0, -31], [0, 0, -3, 7], [0, 0, 0, 1]])
SFORM = np.array([[0.1, -1.5, 0, 10], [0.8, 0.2, 0, -30], [0, 0.3, -3, 5], [0, 0, 0, 1]])
CT = levels(20, 14, 9, dtype=np.int16) // 16
CLASSES = [[1], [-1], [0]]  # the class is 1 for a negative value, and otherwise 0


def save_scan(path, voxels=CT, kind=nib.Nifti1Image, order="<"):
    if path.endswith((".mgh", ".mgz")):
        return nib.save(nib.MGHImage(voxels, QFORM), path)
    image = kind(voxels, None, kind.header_class(endianness=order), dtype=voxels.dtype)
    image.set_qform(QFORM, "scanner")
    image.set_sform(SFORM, "mni")
    image.header.set_xyzt_units("mm", "msec")
    image.header["pixdim"][4], image.header["cal_max"] = 2500, 900
    nib.save(image, path)


def voxels_of(path):
    return np.asarray(nib.load(path).dataobj)


def patch_header(path, **fields):
    data = Path(path).read_bytes()
    header = nib.Nifti1Header(data[:348])
    for key, value in fields.items():
        header[key] = value
    Path(path).write_bytes(header.binaryblock + data[348:])


@pytest.fixture(autouse=True)
def models(folder):
    save_voxel_mixer("same.onnx", [[1]])
    save_voxel_mixer("classes.onnx", CLASSES)


@pytest.mark.parametrize(
    ("suffix", "kind", "order"),
    [
        ("nii", nib.Nifti1Image, "<"),
        ("nii.gz", nib.Nifti1Image, ">"),
        ("nii", nib.Nifti2Image, ">"),
        ("NII.GZ", nib.Nifti2Image, "<"),
    ],
)
def test_labels_keep_both_forms_with_their_codes(suffix, kind, order):
    save_scan(f"ct.{suffix}", kind=kind, order=order)
    said = succeeds(f"run classes.onnx ct.{suffix} --labels -o out.{suffix}")
    assert "(20x14x9, uint8)" in said
    before, after = nib.load(f"ct.{suffix}"), nib.load(f"out.{suffix}")
    assert type(after) is kind and after.get_data_dtype() == np.uint8
    assert_array_equal(after.dataobj, CT < 0)
    for form in ("get_qform", "get_sform"):
        (old, old_code), (new, code) = (getattr(each, form)(True) for each in (before, after))
        assert np.array_equal(old, new) and code == old_code
    assert after.header.get_xyzt_units() == ("mm", "msec") and after.header["cal_max"] == 0


@pytest.mark.parametrize(
    ("source", "target"), [("mgz", "mgz"), ("mgh", "nii"), ("nii.gz", "mgh"), ("mgz", "nii.gz")]
)
def test_mgh_keeps_its_affine_and_converts(source, target):
    save_scan(f"t1.{source}", voxels := levels(20, 14, 9))
    succeeds(f"run same.onnx t1.{source} -o out.{target} {STREAMED}")
    after = nib.load(f"out.{target}")
    assert after.get_data_dtype().name == "float32"
    assert_array_equal(after.dataobj, voxels)
    assert_allclose(after.affine, nib.load(f"t1.{source}").affine, atol=1e-5)


def test_many_classes_take_a_type_that_freesurfer_reads():
    save_scan("t1.mgz")
    save_voxel_mixer("many.onnx", np.arange(300)[:, None])
    succeeds("run many.onnx t1.mgz --labels -o out.mgz")
    assert nib.load("out.mgz").get_data_dtype().name == "int32"
    assert_array_equal(voxels_of("out.mgz"), 299 * (CT > 0))


def test_values_are_clipped_before_they_are_normalised():
    save_scan("ct.nii")
    succeeds("run same.onnx ct.nii --clip -1000 400.5 --mean -300 --std 500 -o out.nii")
    assert_allclose(voxels_of("out.nii"), (CT.clip(-1000, 400.5) + 300) / 500, atol=1e-6)
    fails("run same.onnx ct.nii --clip 400 -1000 -o out.nii", "lower bound", status=2)


def test_a_depth_keeps_a_scans_values_unless_they_were_stretched():
    save_scan("t1.nii", voxels := levels(8, 7, 6))
    succeeds("run same.onnx t1.nii --depth 16 -o out.nii")
    assert_array_equal(voxels_of("out.nii"), voxels.astype(np.uint16), strict=True)
    succeeds("run same.onnx t1.nii --percentiles 0,100 --depth 16 -o out.nii")
    expected = (voxels - voxels.min()) / np.ptp(voxels) * 65535
    assert_allclose(voxels_of("out.nii"), expected, atol=0.51)


def test_a_slope_is_applied_and_not_passed_on():
    save_scan("ct.nii")
    patch_header("ct.nii", scl_slope=0.5, scl_inter=-100)
    succeeds("run classes.onnx ct.nii --labels --scores p.nii -o out.nii")
    assert_array_equal(voxels_of("p.nii"), (CT * 0.5 - 100)[..., None] * [1, -1, 0])
    assert_array_equal(voxels_of("out.nii"), CT < 200)
    header = nib.Nifti1Header(Path("out.nii").read_bytes()[:348])
    assert header.get_slope_inter() == (1, 0)


@pytest.mark.parametrize("suffix", ["nii", "nii.gz", "mgz"])
@pytest.mark.parametrize("order", [None, "xyz", "yzx", "zxy"])
def test_the_model_sees_the_order_that_is_asked_for(order, suffix, monkeypatch):
    monkeypatch.setattr("rowband._io.volumes._SLAB_BYTES", 1000)
    save_scan(f"ct.{suffix}")
    places = ["xyz".index(axis) for axis in order or "zyx"]
    ramp = save_ramp("ramp.onnx", [CT.shape[place] for place in places])
    option = f"--voxel-order {order}" * bool(order)
    succeeds(f"run ramp.onnx ct.{suffix} {option} -o out.{suffix}")
    assert_array_equal(voxels_of(f"out.{suffix}").transpose(places), CT.transpose(places) + ramp)
    assert_allclose(nib.load(f"out.{suffix}").affine, nib.load(f"ct.{suffix}").affine, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ("--region 2,3,4,5,6,7", np.s_[4:11, 3:9, 2:7]),
        ("--region 3,4,6,7", np.s_[4:11, 3:9]),
        ("--region 2,3,4,5,6,3 --voxel-order xyz", np.s_[2:7, 3:9, 4:7]),
    ],
)
@pytest.mark.parametrize("suffix", ["nii", "mgz"])
def test_a_region_stays_in_its_place(suffix, options, kept):
    save_scan(f"ct.{suffix}")
    succeeds(f"run same.onnx ct.{suffix} {options} -o out.{suffix}")
    expected, after = nib.load(f"ct.{suffix}").slicer[kept], nib.load(f"out.{suffix}")
    assert_array_equal(after.dataobj, expected.dataobj)
    assert_allclose(after.affine, expected.affine, atol=1e-5)
    if suffix == "nii":
        corner = [span.start for span in kept] + [0] * (3 - len(kept))
        assert_allclose(after.get_qform()[:, 3], QFORM @ [*corner, 1], atol=1e-5)


def test_a_crop_of_a_file_without_forms_gets_one():
    nib.save(nib.Nifti1Image(CT, None), "bare.nii")
    succeeds("run same.onnx bare.nii --region 2,3,4,5,6,7 -o out.nii")
    expected = nib.load("bare.nii").slicer[4:11, 3:9, 2:7]
    assert_allclose(nib.load("out.nii").affine, expected.affine)


def test_a_2d_model_runs_on_the_planes_and_the_affine_follows_its_scale():
    save_scan("ct.nii.gz")
    save_enlarger("double.onnx", 1)
    succeeds(f"run double.onnx ct.nii.gz -o out.nii.gz {STREAMED}")
    after = nib.load("out.nii.gz")
    assert_array_equal(after.dataobj, CT.repeat(2, 0).repeat(2, 1))
    to_old = nib.affines.from_matvec(np.diag([0.5, 0.5, 1]), [-0.25, -0.25, 0])
    assert_allclose(after.get_sform(), SFORM @ to_old, atol=1e-5)
    assert_allclose(after.get_qform(), QFORM @ to_old, atol=1e-5)
    succeeds("run same1.onnx ct.nii.gz --page 4 -o slice.nii")
    expected = nib.load("ct.nii.gz").slicer[:, :, 3:4]
    assert_array_equal(voxels_of("slice.nii"), expected.dataobj)
    assert_allclose(nib.load("slice.nii").affine, expected.affine, atol=1e-5)


@pytest.mark.parametrize("suffix", ["nii.gz", "mgh"])
def test_time_points_are_separate_volumes(suffix):
    series = (levels(8, 7, 6, 3) * np.float32([1, 2, 5])).astype(np.float32)
    save_scan(f"bold.{suffix}", series)
    succeeds(f"run same.onnx bold.{suffix} --zscore -o out.{suffix}")
    expected = (series - series.mean((0, 1, 2))) / series.std((0, 1, 2))
    assert_allclose(voxels_of(f"out.{suffix}"), expected, atol=1e-5)
    before, after = (nib.load(f"{name}.{suffix}").header.get_zooms() for name in ("bold", "out"))
    assert_allclose(after, before)


def test_channels_are_the_fourth_axis_or_the_fifth_beside_time():
    save_scan("mri.nii.gz", voxels := levels(8, 7, 6, 2))
    save_voxel_mixer("difference.onnx", [[1, -1]])
    save_mixer("flat.onnx", [[1.0, -1.0]])
    for model in ("difference", "flat"):
        succeeds(f"run {model}.onnx mri.nii.gz -o out.nii")
        assert_array_equal(voxels_of("out.nii"), voxels @ [1, -1])
    succeeds("run classes.onnx mri.nii.gz -o five.nii.gz")
    assert_array_equal(voxels_of("five.nii.gz"), voxels[..., None] * [1, -1, 0])
    assert nib.load("five.nii.gz").header.get_intent()[0] == "vector"
    succeeds("run same.onnx five.nii.gz --bands 2 -o out.nii")
    assert_array_equal(voxels_of("out.nii"), -voxels.astype(int))
    fails("run classes.onnx mri.nii.gz -o five.mgz", "both time points and channels")


def test_files_on_one_grid_are_the_channels_of_one_scan():
    save_scan("a.nii.gz"), save_scan("b.nii", CT[::-1])
    save_voxel_mixer("difference.onnx", [[1, -1]])
    succeeds("run difference.onnx a.nii.gz b.nii --stack -o out.nii")
    assert_array_equal(voxels_of("out.nii"), CT - CT[::-1])
    patch_header("b.nii", srow_x=[0.1, -1.5, 0, 11])
    fails("run difference.onnx a.nii.gz b.nii --stack -o out.nii", "differ in their affine")


def test_a_scan_and_a_microscopes_stack_exchange_their_voxel_sizes():
    save_scan("ct.nii")
    succeeds("run same.onnx ct.nii -o out.ome.tif", "cannot hold the affine")
    assert_array_equal(tifffile.imread("out.ome.tif"), CT.T)
    succeeds("run same.onnx out.ome.tif -o back.nii")
    after = nib.load("back.nii")
    assert_array_equal(after.dataobj, CT)
    assert_allclose(after.affine, np.diag([0.8, 1.5, 3, 1]), atol=1e-6)
    assert after.header.get_xyzt_units()[0] == "mm"


def test_a_folder_of_scans_keeps_its_names(folder):
    (folder / "in").mkdir()
    save_scan("in/a.nii.gz"), save_scan("in/b.mgz")
    succeeds("run classes.onnx in --labels -o out/")
    succeeds("run classes.onnx in --labels -o other/ --format nii")
    for name in ("out/a.nii.gz", "out/b.mgz", "other/a.nii", "other/b.nii"):
        assert_array_equal(voxels_of(name), CT < 0)


def test_a_dry_run_writes_nothing(folder):
    save_scan("ct.nii.gz")
    before = contents(folder)
    said = succeeds("run classes.onnx ct.nii.gz --labels -o out.nii.gz --dry-run")
    assert "would write out.nii.gz (20x14x9, uint8)" in said and contents(folder) == before


def test_a_compressed_scan_is_decompressed_once(monkeypatch):
    save_scan("ct.nii.gz", voxels := levels(64, 48, 40))
    sizes, read = [], gzip.GzipFile.read

    def counted(self, size):
        sizes.append(len(data := read(self, size)))
        return data

    monkeypatch.setattr(gzip.GzipFile, "read", counted)
    with rowband.io.open_image("ct.nii.gz", volume=True) as scan:
        for row in reversed(range(0, 48, 8)):
            assert_array_equal(scan[0, :, row : row + 8], voxels.T[:, row : row + 8])
    assert voxels.size <= sum(sizes) < voxels.size + 1024


@pytest.mark.parametrize(
    ("suffix", "damage", "cause"),
    [
        ("nii", lambda data: data[:-9], "truncated"),
        ("nii", lambda data: data[:200], "whole NIfTI header"),
        ("nii", lambda data: data[:70] + b"\x07\0" + data[72:], "data code 7 not recognized"),
        ("nii", lambda data: data[:42] + b"\xff\xff" + data[44:], "damaged"),
        ("nii", lambda data: data[:280] + b"\0\0\xc0\x7f" + data[284:], "its affine"),
        ("nii", lambda data: data[:344] + b"ni1\0", "NIfTI pair"),
        ("nii.gz", lambda data: data[:-200], "ended before"),
        ("nii.gz", lambda data: data[:-8] + bytes(4) + data[-4:], "CRC check failed"),
        ("nii.gz", lambda data: gzip.compress(gzip.decompress(data)[:-9]), "truncated"),
        ("mgz", lambda data: data[:-200], "ended before"),
        ("mgh", lambda data: data[:1000], "truncated"),
        ("mgh", lambda data: b"text" * 99, "whole MGH header"),
    ],
)
def test_damage_is_named_and_the_old_result_stays(suffix, damage, cause, folder):
    save_scan(name := f"ct.{suffix}"), save_scan("out.nii.gz")
    Path(name).write_bytes(damage(Path(name).read_bytes()))
    before = contents(folder)
    fails(f"run same.onnx {name} -o out.nii.gz", name, cause)
    assert contents(folder) == before


def test_what_a_scan_cannot_have_is_refused():
    save_scan("ct.nii"), save_scan("wave.nii", CT.astype(np.complex64))
    np.save("array.npy", CT)
    fails("run same.onnx wave.nii -o out.nii", "real numbers")
    fails("run same.onnx ct.nii --level 1 -o out.nii", "no level 1")
    fails("run same.onnx ct.nii --page 2 -o out.nii", "after --page 2", "several slices")
    fails("run same.onnx ct.nii --tile 256 -o out.nii --dry-run", "no tiles")
    fails("run same.onnx ct.nii --compression zstd -o out.nii", "its suffix says")
    fails("run same.onnx array.npy --voxel-order xyz -o out.nii", "NIfTI and MGH")
    fails("run same.onnx ct.nii --voxel-order xxz -o out.nii", "once each", status=2)
    fails("run same.onnx ct.nii --region 5,0,0,5,1,1 -o out.nii", "of 9 slices")
    fails("run same1.onnx ct.nii --region 0,0,0,1,1,1 -o out.nii", "the model is 2-D")


def test_without_nibabel_its_install_command_is_given(monkeypatch):
    save_scan("ct.nii.gz"), np.save("array.npy", CT)
    monkeypatch.setitem(sys.modules, "nibabel", None)
    fails("run same.onnx ct.nii.gz -o out.npy", "pip install nibabel")
    fails("run same.onnx array.npy -o out.mgz", "pip install nibabel")


def test_volumes_are_read_and_written_by_any_boxes():
    save_scan("ct.nii.gz")
    with rowband.io.open_image("ct.nii.gz", volume=True, voxel_order="xyz") as scan:
        assert (scan.shape, scan.dtype) == ((1, *CT.shape), np.int16)
        assert_allclose(rowband.io.percentiles(scan, [5]), [[np.percentile(CT, 5)]])
        with rowband.io.create_image("out.nii.gz", (10, 7, 3), "int16", scan) as target:
            for part in np.s_[4:, :, 1:], np.s_[:4], np.s_[4:, :, :1]:
                target[part] = scan[0, ::2, ::2, 1::3][part]
    assert_array_equal(voxels_of("out.nii.gz"), CT[::2, ::2, 1::3])
    to_old = nib.affines.from_matvec(np.diag([2.0, 2, 3]), [0.5, 0.5, 1])
    assert_allclose(nib.load("out.nii.gz").affine, SFORM @ to_old, atol=1e-5)
