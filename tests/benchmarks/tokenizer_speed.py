"""Times Turnout's tokenizer beside the `tokenizers` package, on one thread, and checks that they agree."""

import argparse
import statistics
import time
from pathlib import Path

from tokenizers import Tokenizer

from tests.model.text.text_probe import start_probe

RUNS = 5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="holds tokenizer.json")
    parser.add_argument("text", type=Path)
    arguments = parser.parse_args()
    prose = arguments.text.read_text()
    texts = {"200 characters": prose[:200], "the whole file": prose}
    texts |= {f"200,000 of {unit!r}": unit * 200_000 for unit in "q ."}
    reference = Tokenizer.from_file(str(arguments.folder / "tokenizer.json"))

    print("| Text | Turnout, ms | tokenizers, ms |\n|---|---|---|")
    with start_probe() as probe:
        probe("load", folder=str(arguments.folder))
        for name, text in texts.items():
            ours, theirs = [], []
            for _ in range(RUNS):
                reply = probe("encode", text=text)
                ours.append(reply["seconds"])
                start = time.perf_counter()
                # The package's fastest call, which tracks no offsets.
                (encoding,) = reference.encode_batch_fast([text])
                theirs.append(time.perf_counter() - start)
                assert reply["ids"] == encoding.ids
            print(f"| {name} | {statistics.median(ours) * 1e3:.3f} | {statistics.median(theirs) * 1e3:.3f} |")


if __name__ == "__main__":
    main()
