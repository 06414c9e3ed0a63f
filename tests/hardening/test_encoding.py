"""simd.h encodes AVX-VNNI's instructions itself, for assemblers that do not know them."""

import itertools
import platform
import shutil
import subprocess
import sys

import pytest
from scaffold import ROOT

pytestmark = pytest.mark.skipif(
    (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("gcc"),
    reason="needs GCC for x86-64",
)


def assembled(folder, instruction):
    triples = itertools.product(range(16), repeat=3)
    lines = "".join(f"{instruction} %ymm{a}, %ymm{b}, %ymm{c}\\n" for a, b, c in triples)
    (folder / "a.c").write_text(f'#include "simd.h"\n__asm__(".text\\n{lines}");')
    for command in (
        ["gcc", "-c", "-O1", "-mavx2", "-mfma", f"-I{ROOT}/engine", "a.c"],
        ["objcopy", "-O", "binary", "-j", ".text", "a.o"],
    ):
        subprocess.run(command, cwd=folder, check=True)
    return (folder / "a.o").read_bytes()


@pytest.mark.parametrize(("name", "code"), [("vpdpwssd", "0x52"), ("vpdpbusd", "0x50")])
def test_every_choice_of_registers_has_the_assemblers_bytes(tmp_path, name, code):
    assert f"VNNI_SUM({name}, {code}," in (ROOT / "engine/simd.h").read_text()
    ours = assembled(tmp_path, f"vex_0f38 {code},")
    assert len(ours) == 5 * 16**3 and ours == assembled(tmp_path, f"{{vex}} {name}")
