"""Which files of a folder are a cache's shards."""

import pytest
import torch
from hyperexpert.cache import read_shards
from safetensors.torch import save_file


def cache_with(folder, name, shapes):
    save_file({"x": torch.ones(4, 2), "y": torch.ones(4, 2)}, folder / "shard_00.safetensors")
    tensors = {f"t{number}": torch.zeros(shape) for number, shape in enumerate(shapes)}
    save_file(tensors, folder / f"{name}.safetensors")
    return read_shards(folder)


@pytest.mark.parametrize(
    ("name", "shapes"),
    [("shard_1", [(3,)]), ("zz", [(4, 2), (4, 2)]), ("a", [(4, 2), (1,), (4, 2)])],
)
def test_a_misnamed_shard_is_refused_before_any_is_read(tmp_path, name, shapes):
    with pytest.raises(ValueError, match=f"{name}.safetensors looks like a shard.*t0"):
        next(cache_with(tmp_path, name, shapes))


@pytest.mark.parametrize("shapes", [[(2,), (2,)], [(4, 2), (2, 4)], [(4, 2)] * 4])
def test_other_files_are_ignored(tmp_path, shapes):
    assert len(list(cache_with(tmp_path, "statistics", shapes))) == 1
