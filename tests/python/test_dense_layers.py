"""Which quantized dense layers the engines' adapters expand. tests/engines serves such models."""

from types import SimpleNamespace

import pytest

from moe_router._engines.dense import must_expand


def compressed_tensors(block=None, group=None):
    scheme = SimpleNamespace(type="float", num_bits=8, block_structure=block, group_size=group)
    return SimpleNamespace(target_scheme_map={"Linear": {"weights": scheme}})


def fp8(block):
    return SimpleNamespace(
        get_name=lambda: "fp8", is_checkpoint_fp8_serialized=True, weight_block_size=block
    )


@pytest.mark.parametrize(
    ("config", "expands"),
    [
        (fp8([128, 128]), True),
        (fp8([128, 48]), False),
        (compressed_tensors(), True),
        (compressed_tensors(group=-1), True),
        (compressed_tensors(group=32), True),
        (compressed_tensors(group=48), False),
        (compressed_tensors(block=[128, 128]), True),
        (compressed_tensors(block=[48, 128]), False),
    ],
)
def test_blocks_that_the_shapes_do_not_give_away_are_left_to_the_engine(config, expands):
    routers = SimpleNamespace(replace_experts=None)
    assert must_expand(routers, config, has_fp8_kernel=False) == expands
