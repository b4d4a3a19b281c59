import gguf
import numpy as np
import pytest
import torch
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, PerGroup, quantize_
from torchao.quantization.quant_primitives import MappingType, choose_qparams_affine, quantize_affine

from seatrial import quant
from seatrial.core.dtypes import NUMPY
from seatrial.quant import blocks, int4
from seatrial.quant.tensor import Quantized

F32 = NUMPY["f32"]


@pytest.mark.parametrize("group", quant.GROUP_SIZES["8da4w"])
def test_8da4w_weight_codes_equal_torchaos(group):
    weights = np.random.default_rng(group).standard_normal((256, 1024), np.float32)
    weights[0] = 0
    layer = torch.nn.Linear(1024, 256, bias=False)
    layer.weight.data = torch.from_numpy(weights.copy())
    quantize_(layer, Int8DynamicActivationIntxWeightConfig(torch.int4, PerGroup(group)))
    ours = int4.quantize_8da4w(weights, group)
    assert np.array_equal(int4.unpack(ours.data).astype(np.int8) - 8, layer.weight.qdata.numpy())
    assert np.array_equal(ours.scales[1:], layer.weight.scale.numpy()[1:])
    assert np.array_equal(quant.dequantize(ours), layer.weight.dequantize().numpy())


def test_8da4w_activation_codes_equal_torchaos():
    x = np.random.default_rng(0).standard_normal((200, 512), np.float32)
    x[0], x[1], x[2] = 0, abs(x[1]), -abs(x[2])
    tensor = torch.from_numpy(x)
    scale, zero = choose_qparams_affine(tensor, MappingType.ASYMMETRIC, (1, 512), torch.int8)
    assert np.array_equal(int4.quantize_activations(x)[0], quantize_affine(tensor, (1, 512), scale, zero, torch.int8))


@pytest.mark.parametrize("name", blocks.LAYOUTS)
def test_dequantising_equals_the_gguf_packages(name):
    weights = quant.random_weights(np.random.default_rng(0), (2, 9, 768), name, blocks.LAYOUTS[name].size, F32)
    theirs = gguf.dequantize(weights.data, gguf.GGMLQuantizationType[name.upper()])
    assert np.array_equal(quant.dequantize(weights), theirs)


def affine_weights(weights, group_size):
    groups = weights.reshape(len(weights), -1, group_size)
    biases, scales = groups.min(axis=-1), np.ptp(groups, axis=-1) / 15
    codes = np.rint((groups - biases[..., None]) / scales[..., None]).reshape(weights.shape)
    return Quantized("mlx4", weights.shape, group_size, int4.pack(codes), scales, biases)


def test_affine_weights_mean_what_mlx_takes_them_for():
    import mlx.core as mx

    original = np.random.default_rng(0).standard_normal((8, 256), np.float32)
    weights = affine_weights(original, 64)
    parts = map(mx.array, (weights.data.view(np.uint32), weights.scales, weights.biases))
    assert np.allclose(quant.dequantize(weights), np.array(mx.dequantize(*parts, group_size=64, bits=4)), atol=1e-6)
    assert np.abs(quant.dequantize(weights) - original).max() <= weights.scales.max() * 0.501


@pytest.mark.parametrize("name", quant.GROUP_SIZES)
def test_random_weights_have_the_stated_size_and_spread(name):
    group = quant.GROUP_SIZES[name][0]
    weights = quant.random_weights(np.random.default_rng(0), (64, 512), name, group, F32, scale=0.05)
    assert [array.nbytes for array in weights.arrays()] == quant.array_bytes((64, 512), name, group, 4)
    assert 0.025 < quant.dequantize(weights).std() < 0.1
