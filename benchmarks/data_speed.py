"""How long `offload-opt finetune` takes to prepare a chat file, and in how much memory.

The records are cut from the prose in CPython's help, and have the length of Alpaca's.
"""

import argparse
import json
import pathlib
import random
import resource
import tempfile
import time
from pydoc_data.topics import topics

from offload_opt.llm.data import dataset
from offload_opt.llm.data.encoding import Encoder
from offload_opt.llm.hub.pretrained import Pretrained


def write_records(path: pathlib.Path, count: int) -> None:
    words, chance = " ".join(topics.values()).split(), random.Random(0)

    def text(most: int) -> str:
        start = chance.randrange(len(words) - most)
        return " ".join(words[start : start + chance.randint(1, most)])

    with path.open("w") as file:
        for _ in range(count):
            turns = [{"role": "user", "content": text(30)}]
            turns.append({"role": "assistant", "content": text(100)})
            print(json.dumps({"messages": turns}), file=file)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--records", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    source = Pretrained.open(args.model)
    tokenizer, context = source.tokenizer(), source.model.context
    for count in sorted(args.records):
        with tempfile.TemporaryDirectory() as name:
            path = pathlib.Path(name, "chat.jsonl")
            write_records(path, count)
            began = time.perf_counter()
            made = dataset.prepare(
                Encoder(tokenizer), dataset.Request([path], context), path.parent
            )
            seconds = time.perf_counter() - began
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
        print(
            f"{count:,} records: {seconds:.1f} s, a peak of {peak:.0f} MiB so far; packed rows are "
            f"{made.training.padding:.1%} padding"
        )


if __name__ == "__main__":
    main()
