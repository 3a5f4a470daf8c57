"""Write a GGUF file that the real llama.cpp can load. It is a fixture, not an LLM.

Its one layer is all zeros, so each token depends only on the token before it.
"""

import struct
from pathlib import Path

SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
TOKENS = SPECIAL_TOKENS + [f"<0x{byte:02X}>" for byte in range(256)]
TOKEN_TYPES = [2, 3, 3] + [6] * 256  # unknown, control and byte
WIDTH = 32  # It makes each tensor's size a multiple of ALIGNMENT_BYTES.
ZERO_MATRIX_NAMES = ["attn_q", "attn_k", "attn_v", "attn_output"]
ZERO_MATRIX_NAMES += ["ffn_gate", "ffn_up", "ffn_down"]
METADATA = {
    "general.architecture": "llama",
    "llama.context_length": 32_768,
    "llama.embedding_length": WIDTH,
    "llama.feed_forward_length": WIDTH,
    "llama.block_count": 1,
    "llama.attention.head_count": 1,
    "llama.attention.layer_norm_rms_epsilon": 1e-5,
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": TOKENS,
    "tokenizer.ggml.token_type": TOKEN_TYPES,
}

GGUF_VERSION = 3
ALIGNMENT_BYTES = 32
UINT32, INT32, FLOAT32, STRING, ARRAY = 4, 5, 6, 8, 9  # metadata types
TENSOR_TYPE_F32 = 0


def write_tiny_model(path, reply="ok", is_endless=False):
    """Write a model that always sends `reply`, whose characters must be distinct."""
    Path(path).write_bytes(encode_gguf(build_tensors(reply, is_endless)))
    return path


def build_tensors(reply, is_endless):
    """Dimension N of the hidden state means that N characters have been sent."""
    reply_ids = [len(SPECIAL_TOKENS) + ord(character) for character in reply]
    final_id = reply_ids[0] if is_endless else TOKENS.index("</s>")
    state_by_id = {token_id: state for state, token_id in enumerate(reply_ids, 1)}

    embeddings = create_zero_matrix(len(TOKENS))
    for token_id, row in enumerate(embeddings):
        row[state_by_id.get(token_id, 0)] = 1
    output_weights = create_zero_matrix(len(TOKENS))
    for state, token_id in enumerate([*reply_ids, final_id]):
        output_weights[token_id][state] = 10

    tensors = {"token_embd": embeddings, "output": output_weights}
    for name in "output_norm", "blk.0.attn_norm", "blk.0.ffn_norm":
        tensors[name] = [[1] * WIDTH]
    for name in ZERO_MATRIX_NAMES:
        tensors[f"blk.0.{name}"] = create_zero_matrix(WIDTH)
    return tensors


def create_zero_matrix(row_count):
    return [[0] * WIDTH for _ in range(row_count)]


def encode_gguf(tensors):
    header = b"GGUF" + struct.pack("<IQQ", GGUF_VERSION, len(tensors), len(METADATA))
    for key, value in METADATA.items():
        header += encode_string(key) + encode_value(value)
    data = b""
    for name, rows in tensors.items():
        header += encode_string(f"{name}.weight")
        header += struct.pack("<IQQ", 2, WIDTH, len(rows))  # two dimensions
        header += struct.pack("<IQ", TENSOR_TYPE_F32, len(data))
        data += b"".join(struct.pack(f"<{WIDTH}f", *row) for row in rows)
    return header + bytes(-len(header) % ALIGNMENT_BYTES) + data


def encode_value(value):
    match value:
        case str():
            return struct.pack("<I", STRING) + encode_string(value)
        case int():
            return struct.pack("<II", UINT32, value)
        case float():
            return struct.pack("<If", FLOAT32, value)
        case [str(), *_]:
            items = b"".join(map(encode_string, value))
            return struct.pack("<IIQ", ARRAY, STRING, len(value)) + items
        case _:
            return struct.pack(f"<IIQ{len(value)}i", ARRAY, INT32, len(value), *value)


def encode_string(text):
    return struct.pack("<Q", len(text)) + text.encode()
