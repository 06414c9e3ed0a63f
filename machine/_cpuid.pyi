has_avx_vnni: bool
