"""A model's memory use on a phone, computed from GGUF files that hold only metadata."""

import gguf
import pytest

from pytest_modeleval.backends.weights.gguf_metadata import read_metadata
from pytest_modeleval.backends.weights.kv_cache import estimate_kv_cache_bytes
from pytest_modeleval.core.errors import RunError
from pytest_modeleval.core.model_info import Weights
from pytest_modeleval.suites.mobile.eligibility import describe_weights

MIB = 1 << 20
SSM = {"ssm.conv_kernel": 4, "ssm.inner_size": 4096, "ssm.group_count": 16, "ssm.state_size": 128}


def build_attention_keys(layer_count, kv_head_count, length, **other_keys):
    keys = {"head_count_kv": kv_head_count, "key_length": length, "value_length": length, **other_keys}
    return {"block_count": layer_count} | {
        f"attention.{key}": value for key, value in keys.items() if value is not None
    }


def write_gguf(path, architecture, keys):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_token_list([f"token {number}" for number in range(3000)])
    writer.add_token_scores([0.5] * 3000)
    for key, value in keys.items():
        (writer.add_array if isinstance(value, list) else writer.add_uint32)(f"{architecture}.{key}", value)
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q4_K_M)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.close()
    return path


@pytest.mark.parametrize(
    ("architecture", "keys", "expected_mib"),
    [
        ("qwen3", build_attention_keys(36, 8, 128), 1152),
        ("gemma3", build_attention_keys(34, 4, 256, sliding_window=1024), 160 + 174),
        ("qwen35", build_attention_keys(32, 4, 256) | SSM, 256 + 50.25),
        (
            "phi3",
            build_attention_keys(32, None, None, head_count=32, sliding_window=2047) | {"embedding_length": 3072},
            3072,
        ),
        (
            "lfm2",
            build_attention_keys(4, [0, 8, 0, 0], 64) | {"embedding_length": 2048, "shortconv.l_cache": 3},
            16 + 3 / 64,
        ),
        ("gemma3n", build_attention_keys(30, 2, 256, sliding_window=512), 4 * 16 + 16 * 2),
        (
            "gemma4",
            build_attention_keys(
                4, 1, 512, key_length_swa=256, value_length_swa=256, sliding_window=512, shared_kv_layers=1
            )
            | {"attention.sliding_window_pattern": [True, True, False, False]},
            2 * 1 + 16,
        ),
        ("deepseek2", build_attention_keys(27, 16, 192, kv_lora_rank=512), None),
        ("unheard-of", build_attention_keys(36, 8, 128), None),
        ("gemma3", build_attention_keys(34, 4, 256, sliding_window=0), 1088),
        ("gemma2", build_attention_keys(4, 4, 256, sliding_window=1024, sliding_window_pattern=4), 32 + 3 * 6),
        ("qwen35", build_attention_keys(33, 4, 256) | SSM | {"nextn_predict_layers": 1}, 256 + 50.25),
        ("nanbeige", build_attention_keys(18, 8, 128) | {"num_loops": 2}, 1152),
        ("falcon-h1", build_attention_keys(2, 4, 256) | SSM, 2 * (32 + 50.25 / 24)),
        ("olmo2", build_attention_keys(4, 4, 256, sliding_window=4096), None),
        ("lfm2", build_attention_keys(4, None, 64), None),
    ],
)
def test_the_kv_cache_size_depends_on_each_layers_type(tmp_path, architecture, keys, expected_mib):
    assert estimate_kv_cache_bytes(read_metadata(write_gguf(tmp_path / "m.gguf", architecture, keys)), 8192) == (
        expected_mib and expected_mib * MIB
    )


def test_a_model_is_eligible_up_to_eight_gigabytes_and_never_with_an_unknown_cache_size(tmp_path):
    known, unknown = (
        read_metadata(write_gguf(tmp_path / name, name, build_attention_keys(36, 8, 128))) for name in ("qwen3", "new")
    )
    max_weights_bytes = 8_000_000_000 - 1152 * MIB
    cases = [(max_weights_bytes, known), (max_weights_bytes + 1, known), (1, unknown), (9_000_000_000, unknown)]
    assert [describe_weights(Weights(*case))["eligible"] for case in cases] == [True, False, None, False]
    assert describe_weights(Weights(1, known))["quantization"] == "Q4_K_M"


@pytest.mark.parametrize("byte_count", [0, 10, 100, 20_000, -3])
def test_a_truncated_file_is_rejected(tmp_path, byte_count):
    path = write_gguf(tmp_path / "m.gguf", "qwen3", build_attention_keys(36, 8, 128))
    path.write_bytes(path.read_bytes()[:byte_count])
    with pytest.raises(RunError, match="not a complete GGUF"):
        read_metadata(path)
