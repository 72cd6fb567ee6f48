"""Asks a Turnout server one question over gRPC, whole and then streamed. See docs/grpc.md."""

import os
import sys

import grpc
from turnout.v1 import inference_pb2 as pb
from turnout.v1.inference_pb2_grpc import InferenceStub


def main(target: str, question: str) -> None:
    key = [("authorization", "Bearer " + os.environ.get("TURNOUT_API_KEY", ""))]
    request = pb.GenerateRequest(
        prompts=[pb.Prompt(chat=pb.Chat(messages=[pb.Message(role="user", content=question)]))],
        sampling=pb.Sampling(temperature=0.7, seed=1),
        max_tokens=64,
    )
    with grpc.insecure_channel(target) as channel:
        stub = InferenceStub(channel)

        response = stub.Generate(request, metadata=key, timeout=120)
        print(response.choices[0].text)

        for response in stub.GenerateStream(request, metadata=key, timeout=120):
            for piece in response.choices:
                print(piece.text, end="", flush=True)
        print(f"\n{response.usage.completion_tokens} tokens")


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit("Usage: generate.py HOST:PORT QUESTION")
    main(sys.argv[1], sys.argv[2])
