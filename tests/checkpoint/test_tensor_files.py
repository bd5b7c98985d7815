import torch
from harness.kimi_k3 import GOLDEN
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from graftwork.checkpoint.quantized_formats import pair_codes_with_scales
from graftwork.checkpoint.tensor_files import DTYPES, read_header, write_tensors
from graftwork.distributed.sharding import Region


def test_a_written_file_is_what_the_library_writes_and_reads(tmp_path):
    full = torch.arange(24.0).view(4, 6)
    views = {"é": full, "columns": full[:, 1:3], "one": full[:1, :1].T, "scalar": full[2, 2], "empty": full[:0]}
    write_tensors(tmp_path / "ours", views)
    copies = {name: view.clone(memory_format=torch.contiguous_format) for name, view in views.items()}
    save_file(copies, tmp_path / "theirs", {"format": "pt"})
    assert (tmp_path / "ours").read_bytes() == (tmp_path / "theirs").read_bytes()
    mixed = {name: torch.tensor([1, 2, 4]).to(dtype) for name, dtype in DTYPES.items()}
    write_tensors(tmp_path / "mixed", mixed)
    for name, tensor in load_file(tmp_path / "mixed").items():
        assert tensor.dtype == DTYPES[name] and tensor.view(torch.uint8).equal(mixed[name].view(torch.uint8))


def slices(size):
    return st.sets(st.integers(0, size), min_size=2, max_size=2).map(lambda ends: slice(*sorted(ends)))


@given(rows=slices(8), columns=slices(96))
def test_any_block_of_a_quantized_tensor_can_be_read(rows, columns):
    tensors = read_header(GOLDEN / "mxfp4.safetensors")
    codes_and_scales = {f"w1.{name}": tensor for name, tensor in tensors.items() if "_" in name}
    (quantized,) = pair_codes_with_scales(codes_and_scales, None).values()
    assert torch.equal(quantized.read((rows, columns)), tensors["weight"].read()[rows, columns])


@given(st.integers(1, 4), st.integers(1, 3), st.integers(0, 2))
def test_regions_tile_a_tensor_and_can_be_read_from_a_file(tmp_path_factory, ranks, blocks, axis):
    full = torch.arange(12.0 * 18 * 6).view(12, 18, 6).to(torch.bfloat16)
    path = tmp_path_factory.getbasetemp() / "t.safetensors"
    save_file({"before": torch.ones(3), "t": full}, path)
    stored, covered = read_header(path)["t"], torch.zeros(full.shape)
    for rank in range(ranks):
        region = Region.full(full.shape).split(axis, rank, ranks, blocks)
        local = region.extract(full)
        for half in (range(len(local) // 2), range(len(local) // 2, len(local))):
            narrowed = region.narrow(0, half)
            assert torch.equal(narrowed.extract(full), local[half.start : half.stop])
            for index, _ in narrowed.overlaps():
                assert torch.equal(stored.read(index), full[index])
                covered[index] += 1
    assert (covered == 1).all()
