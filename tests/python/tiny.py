"""Builders that the tests share, with each family's block written out without families.py."""

import copy
from pathlib import Path

import torch
import transformers as hf
from hyper_expert import GemmaHyperExpert, save_expert, save_tensors
from hyperexpert.runtime.block import Block
from safetensors.torch import load_file
from tokenizers import Tokenizer, models, processors

ROOT = Path(__file__).resolve().parents[2]
WIDTH, LAYERS, CONTEXT = 16, 3, 32
VOCABULARY = ["<pad>", "<eos>", "<bos>", "<unk>", *"abcdefghijklmnopqrstuvwxyz \n01234567"]

COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": WIDTH,
    "num_hidden_layers": LAYERS,
    "num_attention_heads": 2,
    "max_position_embeddings": CONTEXT,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "eos_token_id": None,
    "bos_token_id": 2,
}
LLAMA = COMMON | {"num_key_value_heads": 1, "intermediate_size": 24}
QWEN = LLAMA | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
MIXTRAL = LLAMA | {"num_local_experts": 4, "num_experts_per_tok": 2}
PLAIN_ROPE = {"rope_type": "default", "rope_theta": 10_000.0}
GRANITE = {
    "residual_multiplier": 0.22,
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.3,
    "logits_scaling": 2.0,
}
DEEPSEEK = LLAMA | {
    "num_key_value_heads": 2,
    "first_k_dense_replace": 1,
    "n_routed_experts": 8,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "n_group": 2,
    "topk_group": 1,
    "routed_scaling_factor": 2.5,
    "q_lora_rank": 8,
    "kv_lora_rank": 8,
    "qk_rope_head_dim": 4,
    "qk_nope_head_dim": 4,
    "v_head_dim": 8,
}

HYBRID = LLAMA | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "head_dim": 8,
    "linear_key_head_dim": 4,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}
HYBRID_MOE = HYBRID | QWEN | {"shared_expert_intermediate_size": 16}
GLM = {key: value for key, value in DEEPSEEK.items() if not key.endswith(("_rank", "head_dim"))}


def gemma(per_layer_input=0, moe=True, **others):
    """As in the real ones, global layers have other heads, and the rest see only a window."""
    return hf.Gemma4TextConfig(
        **LLAMA,
        head_dim=8,
        global_head_dim=16,
        num_global_key_value_heads=2,
        attention_k_eq_v=moe,
        sliding_window=8,
        hidden_size_per_layer_input=per_layer_input,
        vocab_size_per_layer_input=len(VOCABULARY),
        enable_moe_block=moe,
        num_experts=4,
        top_k_experts=2,
        moe_intermediate_size=8,
        **others,
    )


CONFIGS = {
    "deepseek-v2": lambda: hf.DeepseekV2Config(**DEEPSEEK, topk_method="group_limited_greedy"),
    "deepseek-v2-greedy": lambda: hf.DeepseekV2Config(**DEEPSEEK, topk_method="greedy"),
    "deepseek-v3": lambda: hf.DeepseekV3Config(**DEEPSEEK),
    "ernie4_5": lambda: hf.Ernie4_5Config(**LLAMA, head_dim=8, use_bias=True),
    "gemma": lambda: hf.GemmaConfig(**LLAMA, head_dim=8),
    "gemma2": lambda: hf.Gemma2Config(**LLAMA, head_dim=8, sliding_window=8),
    "gemma3": lambda: hf.Gemma3TextConfig(**LLAMA, head_dim=8, sliding_window=8),
    "gemma4": gemma,
    "gemma4-dense": lambda: gemma(moe=False),
    "gemma4-per-layer-input": lambda: gemma(
        per_layer_input=4,
        layer_types=["sliding_attention", "full_attention", "full_attention"],
        num_kv_shared_layers=1,
        use_double_wide_mlp=True,
    ),
    "gemma4-multimodal": lambda: hf.Gemma4Config(text_config=gemma()),
    "gemma4-unified": lambda: hf.Gemma4UnifiedTextConfig(
        **LLAMA, head_dim=8, global_head_dim=16, sliding_window=8
    ),
    "glm4-moe": lambda: hf.Glm4MoeConfig(**GLM, head_dim=8),
    "gpt2": lambda: hf.GPT2Config(**COMMON),
    "gpt-neox": lambda: hf.GPTNeoXConfig(**COMMON, intermediate_size=24),
    "gpt-neox-serial": lambda: hf.GPTNeoXConfig(
        **COMMON, intermediate_size=24, use_parallel_residual=False
    ),
    "gpt-oss": lambda: hf.GptOssConfig(
        **MIXTRAL, head_dim=8, sliding_window=8, rope_parameters=dict(PLAIN_ROPE)
    ),
    "granite": lambda: hf.GraniteConfig(**LLAMA, **GRANITE, mlp_bias=True),
    "granitemoe": lambda: hf.GraniteMoeConfig(**MIXTRAL, **GRANITE),
    "lfm2": lambda: hf.Lfm2Config(
        **LLAMA | {"intermediate_size": 36}, block_multiple_of=8, full_attn_idxs=[1]
    ),
    "llama": lambda: hf.LlamaConfig(**LLAMA),
    "ministral": lambda: hf.MinistralConfig(**LLAMA, head_dim=8, sliding_window=8),
    "ministral3": lambda: hf.Ministral3Config(**LLAMA, head_dim=8),
    "mistral": lambda: hf.MistralConfig(**LLAMA, sliding_window=8),
    "mixtral": lambda: hf.MixtralConfig(**MIXTRAL),
    "olmo2": lambda: hf.Olmo2Config(**LLAMA),
    "olmo3": lambda: hf.Olmo3Config(**LLAMA, sliding_window=8),
    "olmoe": lambda: hf.OlmoeConfig(**LLAMA, num_experts=4, num_experts_per_tok=2),
    "phi3": lambda: hf.Phi3Config(**LLAMA, original_max_position_embeddings=CONTEXT),
    "qwen2": lambda: hf.Qwen2Config(**LLAMA),
    "qwen2-moe": lambda: hf.Qwen2MoeConfig(**QWEN, shared_expert_intermediate_size=12),
    "qwen3": lambda: hf.Qwen3Config(**LLAMA, head_dim=8),
    "qwen3-moe": lambda: hf.Qwen3MoeConfig(
        **QWEN, head_dim=8, mlp_only_layers=[1], norm_topk_prob=True
    ),
    "qwen3-next": lambda: hf.Qwen3NextConfig(**HYBRID_MOE),
    "qwen3_5": lambda: hf.Qwen3_5TextConfig(**HYBRID),
    "qwen3_5-moe": lambda: hf.Qwen3_5MoeTextConfig(**HYBRID_MOE),
    "smollm3": lambda: hf.SmolLM3Config(**LLAMA),
    "starcoder2": lambda: hf.Starcoder2Config(**LLAMA),
}
# One for each way that a layer holds its block, for tests that do not depend on the block's inside.
LAYOUTS = [
    *(name for name in CONFIGS if name.startswith("gemma4") and "unified" not in name),
    *("gpt2", "gpt-oss", "granitemoe", "llama", "olmo2", "qwen3-moe"),
]


def tiny_model(name):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(CONFIGS[name]()).eval()
    for key, tensor in model.state_dict().items():
        if key.endswith("layer_scalar"):
            tensor.uniform_(0.2, 0.5)
        elif tensor.dim() == 1 or key.endswith("bias"):  # Or norms would all be alike.
            tensor.add_(0.2 * torch.randn_like(tensor))
    return model


def save_teacher(model, folder, save=lambda model, folder: model.save_pretrained(folder)):
    """Saves the model with a tokenizer of one token a character, which adds BOS but for GPT-2."""
    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    if model.config.model_type != "gpt2":
        tokenizer.post_processor = processors.TemplateProcessing(
            single="<bos> $A", special_tokens=[("<bos>", 2)]
        )
    hf.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<bos>").save_pretrained(
        folder
    )
    save(model, Path(folder))
    return str(folder)


def note_origin(experts_dir, folder, **metadata):
    """Gives an expert the metadata that distill copies from a cache."""
    path = experts_dir / f"layer_{folder}" / "expert.safetensors"
    save_tensors(path, load_file(path), metadata)


def encode(text):
    return torch.tensor([VOCABULARY.index(character) for character in text])


def block_norm(layer):
    """The module whose input is X."""
    if type(layer).__name__.startswith(("Olmo2", "Olmo3")):
        return layer.mlp
    names = ("pre_feedforward_layernorm", "ln_2", "ffn_norm", "post_attention_layernorm")
    return next(getattr(layer, name) for name in names if hasattr(layer, name))


class OwnBlock(torch.nn.Module):
    """Y - X by a copy of the teacher's layer."""

    def __init__(self, layer):
        super().__init__()
        self.layer = copy.deepcopy(layer)

    def forward(self, x):
        layer = self.layer
        mlp = next(
            getattr(layer, n)
            for n in ("block_sparse_moe", "feed_forward", "mlp")
            if hasattr(layer, n)
        )
        change = mlp(x if block_norm(layer) is mlp else block_norm(layer)(x))
        if isinstance(change, tuple):
            change = change[0]
        if getattr(layer, "enable_moe_block", False):
            rows = x.flatten(0, 1)
            _, weights, chosen = layer.router(rows)
            routed = layer.experts(layer.pre_feedforward_layernorm_2(rows), chosen, weights)
            routed = layer.post_feedforward_layernorm_2(routed.view_as(x))
            change = layer.post_feedforward_layernorm_1(change) + routed
        change = getattr(layer, "post_feedforward_layernorm", torch.nn.Identity())(change)
        return change * getattr(layer, "residual_multiplier", 1)


def write_expert(experts_dir, layer, d=WIDTH, b=5, **options):
    """Saves and returns an expert whose weights are all random."""
    expert = GemmaHyperExpert(d, 7, 3, b, **options)
    for tensor in expert.state_dict().values():
        tensor.normal_(std=0.1)
    (experts_dir / f"layer_{layer}").mkdir(parents=True, exist_ok=True)
    save_expert(experts_dir / f"layer_{layer}" / "expert.safetensors", expert)
    return expert


def read_cache(folder):
    """x and y over all shards, and each shard's offsets."""
    shards = [load_file(path) for path in sorted(folder.iterdir())]
    x, y = (torch.cat([shard[name] for shard in shards]) for name in "xy")
    return x, y, [shard["offsets"].tolist() for shard in shards]


def halved(block):
    """With the first half of each MLP's neurons, and every other routed expert."""
    tensors = {}
    for name, tensor in block.state_dict().items():
        words = name.split(".")
        if words[0] == "experts" and int(words[1]) % 2:
            continue
        if words[-2] in ("gate", "up"):
            tensor = tensor.chunk(2)[0]
        tensors[name] = tensor.chunk(2, 1)[0] if name.endswith("down.weight") else tensor
    return Block(block.form, tensors)


def changed(before, after):
    """The names of the tensors that differ between two state dicts."""
    assert before.keys() == after.keys()
    assert all(before[name].dtype == after[name].dtype for name in before)
    return {name for name in before if not torch.equal(before[name], after[name])}
