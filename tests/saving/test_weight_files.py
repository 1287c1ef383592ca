import json
import signal

import keras
import numpy as np
import pytest
from keras import layers
from safetensors import numpy as safetensors

from keras_optim import load_weights
from keras_optim import save_weights
from keras_optim._addons.weight_files import safetensors_file as weight_files
from tests.helpers import assert_same
from tests.helpers import vectors


class Counts(layers.Layer):
    def build(self, _):
        self.counts = self.add_weight(
            (2, 2), "zeros", "int32", trainable=False, name="counts"
        )
        self.counts.assign(np.random.randint(1, 2**30, (2, 2)))

    def call(self, x):
        return x


def build(dtype="float32"):
    hidden = layers.Dense(40, bias_initializer="normal", dtype=dtype)
    return keras.Sequential(
        [
            keras.Input((30,)),
            hidden,
            layers.BatchNormalization(),
            layers.Dense(3),
            Counts(),
        ]
    )


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.safetensors"


@pytest.mark.parametrize("weight_dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("dtype", "error"), [("float32", 0), ("bfloat16", 2**-8), ("sfp8", 0.13)]
)
def test_round_trip_whatever_the_layer_names(path, dtype, error, weight_dtype):
    source, target = build(dtype=weight_dtype), build(dtype=weight_dtype)
    # Tiny values must be scaled up, or SFP would flush them to zero.
    source.weights[0].assign(source.weights[0] * 1e-9)
    save_weights(source, str(path), dtype)
    load_weights(target, path)
    for actual, truth in zip(target.get_weights(), source.get_weights()):
        is_compressed = truth.ndim > 1 and truth.dtype != "int32"
        np.testing.assert_allclose(
            actual.astype("float64"),
            truth.astype("float64"),
            rtol=error * is_compressed,
        )


def test_the_documented_format_can_be_read_with_numpy(path):
    model = build()
    save_weights(model, path)
    tensors, truth = safetensors.load_file(path), model.get_weights()[0]
    key = f"00000:{model.weights[0].path}"
    values = np.array(vectors("sfp_gemma")["decode"], float)[tensors[key]]
    assert np.abs(values).max() == 1.875
    np.testing.assert_allclose(
        values * tensors[f"{key}:scale"], truth, rtol=0.13
    )


def test_a_transformer_s_file_is_under_27_percent(path):
    model = keras.Sequential([keras.Input((4,)), layers.Embedding(1000, 256)])
    x = model.outputs[0]
    x = layers.MultiHeadAttention(4, 64)(x, x)
    model = keras.Model(
        model.inputs,
        layers.Dense(256)(layers.Dense(1024)(layers.LayerNormalization()(x))),
    )
    save_weights(model, path)
    assert path.stat().st_size < 0.27 * 4 * model.count_params()


def test_a_failed_save_leaves_the_earlier_file_whole(path):
    resource = pytest.importorskip("resource")
    model = build()
    save_weights(model, path)
    earlier = path.read_bytes()

    # The operating system refuses the writes, as on a full disk.
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (3000, limits[1]))
    try:
        with pytest.raises(OSError):
            save_weights(model, path, "float32")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)

    kernel = model.layers[2].kernel
    kernel.assign(np.full(kernel.shape, np.inf))
    with pytest.raises(
        ValueError, match=f"'{kernel.path}' holds NaN or infinity"
    ):
        save_weights(model, path)
    assert path.read_bytes() == earlier
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda data: data[:-10], "truncated"),
        (lambda data: b"", "truncated"),
        (lambda data: b"not a weight file at all", "not a safetensors file"),
        (lambda data: safetensors.save({"x": np.ones(2)}), "not written by"),
        (
            lambda data: data.replace(b'_version":"1"', b'_version":"2"'),
            "format version is 2",
        ),
        (lambda data: data[:-1] + bytes([data[-1] ^ 1]), "checksum"),
    ],
)
def test_a_bad_file_leaves_the_model_untouched(path, spoil, message):
    save_weights(build(), path)
    path.write_bytes(spoil(path.read_bytes()))
    model = build()
    before = model.get_weights()
    with pytest.raises(ValueError, match=message):
        load_weights(model, path)
    assert_same(model.get_weights(), before)


def test_another_architecture_is_refused(path):
    def mlp(*widths):
        return keras.Sequential([keras.Input((3,)), *map(layers.Dense, widths)])

    save_weights(mlp(4, 5), path)
    for model, message in [
        (mlp(4, 6), r"shape \(4, 5\) in the file.*\(4, 6\)"),
        (mlp(4), "holds 4 weights"),
    ]:
        before = model.get_weights()
        with pytest.raises(ValueError, match=message):
            load_weights(model, path)
        assert_same(model.get_weights(), before)


def test_bad_arguments(path):
    with pytest.raises(ValueError, match="`dtype` must be one of"):
        save_weights(build(), path, "int4")
    with pytest.raises(ValueError, match="`model` must be built"):
        save_weights(layers.Dense(2), path)
    with pytest.raises(FileNotFoundError, match="no weight file"):
        load_weights(build(), path)


def test_large_models_are_sliced_and_show_progress(path, monkeypatch, capsys):
    model = build()
    save_weights(model, path)
    whole = path.read_bytes()
    assert not capsys.readouterr().out
    monkeypatch.setattr(weight_files, "_PROGRESS_FROM", 100)
    monkeypatch.setattr(weight_files, "_SLICE", 500)
    save_weights(model, path)
    assert "9/9" in capsys.readouterr().out
    assert path.read_bytes() == whole


def dense(dtype="float32"):
    layers = [keras.layers.Dense(3, dtype=dtype) for _ in range(2)]
    return keras.Sequential([keras.Input((3,)), *layers])


@pytest.mark.parametrize("dtype", ["sfp8", "bfloat16", "float32"])
def test_values_too_large_for_the_model_are_refused(path, dtype):
    model, half = dense(), dense("float16")
    model.weights[2].assign(np.full((3, 3), 1e5))
    save_weights(model, path, dtype)
    before = half.get_weights()
    with pytest.raises(ValueError, match="float16 in the model.*too large"):
        load_weights(half, path)
    assert_same(half.get_weights(), before)


@pytest.mark.parametrize("dtype", ["sfp8", "bfloat16"])
def test_every_tensor_is_aligned(path, dtype):
    save_weights(dense(), path, dtype)
    length = int.from_bytes(path.read_bytes()[:8], "little")
    header = json.loads(path.read_bytes()[8 : 8 + length])
    del header["__metadata__"]
    for entry in header.values():
        width = {"U8": 1, "BF16": 2, "F32": 4}[entry["dtype"]]
        assert (8 + length + entry["data_offsets"][0]) % width == 0
