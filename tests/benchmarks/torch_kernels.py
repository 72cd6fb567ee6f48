"""PyTorch's side of the kernel table in docs/performance.md. Needs a GPU."""

import statistics
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

HIDDEN, WIDTH, EXPERTS, TOP_K = 2048, 768, 128, 8  # Qwen3-30B-A3B
HEADS, KV_HEADS, HEAD_DIM = 32, 4, 128
QKV = (HEADS + 2 * KV_HEADS) * HEAD_DIM


def random(*shape: int, deviation: float = 1.0) -> Tensor:
    return torch.randn(shape, device="cuda", dtype=torch.bfloat16) * deviation


def report(work: str, calls: list[Callable[[], Tensor]]) -> None:
    """Prints the mean time of `calls`, which between them read more than the L2 cache holds."""
    for call in calls:
        call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    timings = []
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        timings.append(start.elapsed_time(end) * 1000 / len(calls))
    print(f"{'PyTorch ' + torch.__version__:28} {work:44} {statistics.median(timings):9.1f} us", flush=True)


def grouped_products(x: Tensor, gate_up: Tensor, down: Tensor, ends: Tensor) -> Tensor:
    gate, up = torch._grouped_mm(x, gate_up, offs=ends).chunk(2, dim=1)
    return torch._grouped_mm(F.silu(gate) * up, down, offs=ends)


def route(x: Tensor, router: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The picks' weights, their order by expert, and where each expert's end."""
    logits, picks = (x @ router).topk(TOP_K)
    experts, order = picks.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(EXPERTS, device="cuda"), right=True, out_int32=True)
    return logits.softmax(dim=1), order, ends


def moe_layer(residual: Tensor, router: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    x = F.rms_norm(residual, (HIDDEN,))
    weights, order, ends = route(x, router)
    sorted_outputs = grouped_products(x[order // TOP_K], gate_up, down, ends)
    outputs = torch.empty_like(sorted_outputs)
    outputs[order] = sorted_outputs
    return torch.baddbmm(residual[:, None], weights[:, None], outputs.view(-1, TOP_K, HIDDEN))


def time_moe() -> None:
    layers = [
        (
            random(HIDDEN, EXPERTS, deviation=0.02),
            random(EXPERTS, 2 * WIDTH, HIDDEN, deviation=0.02).mT,
            random(EXPERTS, HIDDEN, WIDTH, deviation=0.02).mT,
        )
        for _ in range(8)
    ]
    for tokens in (1, 64, 8192):
        x = random(tokens, HIDDEN)
        report(f"bf16 MoE layer, tokens: {tokens}", [partial(moe_layer, x, *layer) for layer in layers])
        rows = random(tokens * TOP_K, HIDDEN)
        report(
            f"its grouped products alone, tokens: {tokens}",
            [partial(grouped_products, rows, up, down, route(x, router)[2]) for router, up, down in layers],
        )


def time_projections() -> None:
    dense = [random(QKV, HIDDEN, deviation=0.02) for _ in range(24)]
    codes = torch.randint(256, (QKV, HIDDEN // 2), device="cuda", dtype=torch.uint8)
    packed = [(torch._convert_weight_to_int4pack(codes, 8), random(HIDDEN // 32, QKV, 2)) for _ in range(24)]
    for tokens in (1, 64, 8192):
        x = random(tokens, HIDDEN)
        report(f"bf16 QKV projection, tokens: {tokens}", [partial(F.linear, x, weights) for weights in dense])
        report(
            f"int4 QKV projection, tokens: {tokens}",
            [partial(torch._weight_int4pack_mm, x, weights, 32, scales) for weights, scales in packed],
        )


def time_attention() -> None:
    for sequences, context, decode in [(1, 1024, True), (64, 4096, True), (8, 1024, False), (1, 8192, False)]:
        query = random(sequences, HEADS, 1 if decode else context, HEAD_DIM)
        caches = [
            random(2, sequences, KV_HEADS, context, HEAD_DIM) for _ in range(48 if sequences == 1 else 8)
        ]
        attend = partial(F.scaled_dot_product_attention, query, is_causal=not decode, enable_gqa=True)
        report(
            f"{'decode' if decode else 'prefill'} attention, {sequences} x {context}",
            [partial(attend, keys, values) for keys, values in caches],
        )


if __name__ == "__main__":
    time_moe()
    time_projections()
    time_attention()
