"""Megatron's MoE layer around halfwide's experts, and the same layer in plain float64."""

import torch
import torch.nn.functional as F

from halfwide.integrations.megatron import with_experts

EXPERTS, TOP_K, HIDDEN, INNER = 4, 2, 16, 24


def make_config(ep=1, etp=1, dtype=torch.bfloat16, **settings):
    from megatron.core.transformer.transformer_config import TransformerConfig

    defaults = {
        "num_layers": 1,
        "hidden_size": HIDDEN,
        "num_attention_heads": 2,
        "num_moe_experts": EXPERTS,
        "moe_ffn_hidden_size": INNER,
        "moe_router_topk": TOP_K,
        "moe_router_dtype": "fp32",
        "moe_router_load_balancing_type": "none",
        "moe_token_dispatcher_type": "allgather",
        "gated_linear_unit": True,
        "activation_func": F.silu,
        "add_bias_linear": False,
        "use_cpu_initialization": True,
        "gradient_accumulation_fusion": True,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": etp,
        "params_dtype": dtype,
        "bf16": dtype == torch.bfloat16,
        "fp16": dtype == torch.float16,
    }
    # Megatron lets these be set only beside TransformerEngine, or beside a schedule that needs a GPU.
    late = ("delay_wgrad_compute", "overlap_dispatch_backward_with_experts_wgrad")
    late += ("moe_single_grouped_weight", "moe_single_grouped_bias")
    config = TransformerConfig(**defaults | {name: value for name, value in settings.items() if name not in late})
    vars(config).update({name: value for name, value in settings.items() if name in late})
    return config


def start_groups(config):
    from megatron.core import parallel_state

    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(
        expert_model_parallel_size=config.expert_model_parallel_size,
        expert_tensor_parallel_size=config.expert_tensor_parallel_size,
    )


def make_layer(config, ours=True):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec

    start_groups(config)
    spec = get_moe_module_spec(use_te=False, num_experts=EXPERTS)
    return (with_experts(spec) if ours else spec)(config=config, layer_number=1)


def whole_weights(config):
    """Those of all ranks together, in float64 but with values that the layer's type holds."""
    shapes = {"router.weight": (EXPERTS, HIDDEN), "1.weight": (EXPERTS, 2 * INNER, HIDDEN)}
    shapes["2.weight"] = EXPERTS, HIDDEN, INNER
    if config.add_bias_linear:
        shapes |= {"router.bias": (EXPERTS,), "1.bias": (EXPERTS, 2 * INNER), "2.bias": (EXPERTS, HIDDEN)}
    generator = torch.Generator().manual_seed(1)
    values = {name: torch.randn(shape, generator=generator) / 4 for name, shape in shapes.items()}
    return {name: value.to(config.params_dtype).double().requires_grad_() for name, value in values.items()}


def local_parts(layer, whole):
    """Each of this rank's parameters, with its part of `whole`."""
    ranks = layer.experts.tp_group.size()
    rank = layer.experts.tp_group.rank()
    for name, value in whole.items():
        owner, kind = name.split(".")
        if owner == "router":
            yield getattr(layer.router, kind), value
            continue
        value = value[layer.local_expert_indices]
        if owner == "1":  # each rank has its share of the gate, then its share of the rest
            value = torch.cat([half.chunk(ranks, 1)[rank] for half in value.chunk(2, 1)], 1)
        elif kind == "weight":
            value = value.chunk(ranks, 2)[rank]
        if hasattr(layer.experts, "local_experts"):
            linears = [getattr(expert, f"linear_fc{owner}") for expert in layer.experts.local_experts]
            yield from ((getattr(linear, kind), part) for linear, part in zip(linears, value, strict=True))
        elif hasattr(linear := getattr(layer.experts, f"linear_fc{owner}"), kind):
            yield getattr(linear, kind), value
        else:
            yield from ((getattr(linear, f"{kind}{expert}"), part) for expert, part in enumerate(value))


@torch.no_grad()
def load(layer, whole):
    for parameter, part in local_parts(layer, whole):
        parameter.copy_(part)


def plain_moe(whole, hidden):
    """Every expert on every token, weighted by the router."""
    scores, chosen = F.linear(hidden, whole["router.weight"], whole.get("router.bias")).topk(TOP_K)
    shares = hidden.new_zeros(*hidden.shape[:-1], EXPERTS).scatter(-1, chosen, scores.softmax(-1))
    gate, up = (torch.einsum("sbh,eih->sbei", hidden, whole["1.weight"]) + whole.get("1.bias", 0)).chunk(2, -1)
    outputs = torch.einsum("sbei,ehi->sbeh", F.silu(gate) * up, whole["2.weight"]) + whole.get("2.bias", 0)
    return (outputs * shares[..., None]).sum(-2)
