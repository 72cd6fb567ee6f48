"""Scores a text file with Turnout's server in several formats, and with Transformers in f32.

    python -m tests.benchmarks.perplexity TEXT [--model MODEL] [--formats bf16/bf16 int4/int8] [--q4-0]

The logprob error is the root mean square of each token's difference from Transformers. On a short text it
ranks formats far more reliably than perplexity does.
"""

import argparse
import re
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.server_process import serve


def transformers_logprobs(model: torch.nn.Module, windows: torch.Tensor) -> torch.Tensor:
    scores = [
        model(window[None]).logits[0, :-1].log_softmax(-1).gather(1, window[1:, None]) for window in windows
    ]
    return torch.cat(scores).flatten()


def round_to_q4_0(model: torch.nn.Module) -> None:
    """Rounds the layers' matrices as llama.cpp's Q4_0 does. Embedding, head and activations stay exact."""
    for name, parameter in model.named_parameters():
        if re.search(r"layers\..*_proj(\.weight)?$", name):
            groups = parameter.view(-1, 32)
            scale = groups.gather(1, groups.abs().argmax(1, keepdim=True)) / -8
            codes = (groups / scale + 8.5).nan_to_num(8).floor().clamp(max=15)
            groups.copy_((codes - 8) * scale.half().float())


def memory_mib(pid: int, field: str) -> float:
    return int(Path(f"/proc/{pid}/status").read_text().split(f"{field}:")[1].split()[0]) / 1024


def turnout_logprobs(
    model: str, formats: str, flags: list[str], windows: torch.Tensor
) -> tuple[torch.Tensor, str]:
    """Also describes the server's memory afterwards."""
    weights, kv = formats.split("/")
    scores: list[float] = []
    with serve(model, "--weights", weights, "--kv", kv, *flags) as server:
        for window in windows.tolist():
            reply = server.call(
                "/v1/completions", {"prompt": window, "max_tokens": 0, "echo": True, "logprobs": 0}
            )
            scores += reply["choices"][0]["logprobs"]["token_logprobs"][1:]
        pid = server.process.pid
        stated = re.findall(r"([\d.]+ .iB) of", server.summary)[0]
        return torch.tensor(
            scores
        ), f"{stated} | {memory_mib(pid, 'VmRSS'):.0f} | {memory_mib(pid, 'VmHWM'):.0f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="ibm-granite/granite-3.1-1b-a400m-instruct")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--window-tokens", type=int, default=1024)
    parser.add_argument(
        "--formats",
        nargs="*",
        default=["bf16/bf16", "int8/bf16", "int4/bf16", "int4/int8"],
        help="WEIGHTS/KV",
    )
    parser.add_argument("--q4-0", action="store_true", help="also score Transformers with Q4_0 weights")
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids
    needed = args.windows * args.window_tokens
    if len(tokens) < needed:
        parser.error(f"{args.text} has {len(tokens)} tokens, and {needed} are needed")
    windows = torch.tensor(tokens[:needed]).view(args.windows, -1)

    model = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32).requires_grad_(False)
    exact = transformers_logprobs(model, windows)

    def report(name: str, scores: torch.Tensor, memory: str = "| |") -> None:
        change = (exact - scores).mean().exp() - 1
        error = (exact - scores).square().mean().sqrt()
        print(
            f"| {name} | {(-scores.mean()).exp():.3f} | {change:+.2%} | {error:.3f} | {memory} |", flush=True
        )

    print("| Weights/KV | Perplexity | Change | Logprob error | Weights | Resident, MiB | Peak, MiB |")
    print("|---" * 7 + "|")
    report("Transformers, f32", exact)
    if args.q4_0:
        round_to_q4_0(model)
        report("Transformers, Q4_0", transformers_logprobs(model, windows))
    del model
    for formats in args.formats:
        report(formats, *turnout_logprobs(args.model, formats, ["--device", args.device], windows))


if __name__ == "__main__":
    main()
