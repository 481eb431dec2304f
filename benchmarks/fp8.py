"""The held-out loss of a short fine-tune with FP8, beside the same one in bfloat16. Executed.

Any device will do: the CPU gives FP8's numbers, though not its speed. The text is the language
reference that comes with Python, so it needs no download.
"""

import argparse
import functools
from pydoc_data.topics import topics

import numpy as np
import optax

import offload_opt
from benchmarks import tables
from offload_opt import llm

_LENGTH, _ROWS_A_STEP, _HELD_OUT = 96, 2, 8


def held_out_losses(name: str, steps: int, seeds: int, *, fp8: bool) -> list[float]:
    """Before training, and then after the run of each seed, which picks its rows."""
    files = llm.open_model(name)
    lines = (line for topic in topics.values() for line in topic.splitlines(keepends=True))
    tokens = np.array([token for line in lines for token in files.tokenizer.encode(line)], np.int32)
    rows = tokens[: len(tokens) - len(tokens) % (_LENGTH + 1)].reshape(-1, _LENGTH + 1)
    rows = np.random.default_rng(0).permutation(rows)
    held_out, training = rows[:_HELD_OUT], rows[_HELD_OUT:]
    exact = functools.partial(llm.next_token_loss, files.model)
    trainer = offload_opt.Trainer(
        functools.partial(llm.next_token_loss, files.model.run_with(fp8=fp8)),
        files.model.parameters("bfloat16"),
        optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(1e-4)),
        training[:_ROWS_A_STEP],
        progress=None,
    )
    losses = []
    for seed in range(seeds):
        trainer.load(files.weights(like=trainer.params))
        if not losses:
            losses.append(float(trainer.evaluate(held_out, fn=exact)))
        for batch in np.random.default_rng(seed).choice(training, (steps, _ROWS_A_STEP), False):
            trainer.step(batch)
        losses.append(float(trainer.evaluate(held_out, fn=exact)))
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    run = functools.partial(held_out_losses, args.model, args.steps, args.seeds)
    table = [["", "bfloat16", "FP8", "change"]]
    names = ["before", *(f"seed {seed}" for seed in range(args.seeds))]
    for name, wide, narrow in zip(names, run(fp8=False), run(fp8=True), strict=True):
        table.append([name, f"{wide:.4f}", f"{narrow:.4f}", f"{narrow / wide - 1:+.2%}"])
    print(tables.aligned(table))


if __name__ == "__main__":
    main()
