"""Fine-tunes a Llama 3, Qwen2.5, Qwen3, Mistral or SmolLM2 model on text or chat."""

import argparse
import dataclasses
import functools
import pathlib
import sys
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

sys.path.insert(0, str(pathlib.Path(__file__).resolve().parent.parent))

import offload_opt
from offload_opt._models import attention
from offload_opt._models.decoder import Decoder
from offload_opt._tools.planner import decoders
from offload_opt._tools.planner import plan as planner
from offload_opt._training import choices, muon
from offload_opt._training.choices import CHOICES
from offload_opt._training.step import Step, Task
from offload_opt._training.training import Training
from recipes import chat, data, fitting, loop, options, pretrained, tensors

LEVELS = ("none", "state", "gradients", "weights")
COMPILE_SECONDS = 600
HELD_OUT_BATCHES = 16


def parse(argv: list[str] | None) -> argparse.Namespace:
    parser = options.parser(__doc__, "finetune", pathlib.Path(__file__).with_name("chat.jsonl"))
    add, count = parser.add_argument, options.at_least(1)
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a Hub id or a folder")
    add("--export", type=options.local_folder, help="write the result here, for Transformers")
    add(
        "--dtype",
        choices=["float32", "bfloat16"],
        help="bfloat16 keeps float32 master weights; None is bfloat16, and float32 on the CPU",
    )
    add("--accumulate", type=count, default=1, help="micro-batches in a step")
    add(
        "--offload",
        choices=["auto", *LEVELS],
        default="auto",
        help="each also moves the ones before it to the host; auto is the first that fits",
    )
    add("--strategy", choices=list(CHOICES), help="as a plan names it, for --offload and --mode")
    add("--plan", metavar="TARGET", help="do not train: compile for this chip and print the memory")
    add("--devices", type=count, default=1, help="with --plan: how many chips")
    add("--host-memory", metavar="SIZE", help="with --plan: the machine's RAM, as in 96GB")
    add("--device-memory", metavar="SIZE", help="with --plan: for a GPU that it does not know")
    parser.set_defaults(seq_len=512)
    args = parser.parse_args(argv)
    if not args.plan and (args.devices > 1 or args.host_memory or args.device_memory):
        parser.error("--devices, --host-memory and --device-memory need --plan")
    if args.no_offload and args.offload not in ("auto", "none"):
        parser.error(f"--no-offload contradicts --offload {args.offload}")
    args.offload = "none" if args.no_offload else args.offload
    if args.strategy and (args.offload != "auto" or args.mode != "host"):
        parser.error("--strategy takes the place of --offload, --no-offload and --mode")
    if args.offload != "auto":
        args.strategy = ["resident", *choices.ladder(args.mode)][LEVELS.index(args.offload)]
    args.dtype = args.dtype or (
        "bfloat16" if args.plan or jax.default_backend() != "cpu" else "float32"
    )
    return args


def optimizer(args: argparse.Namespace) -> offload_opt.OffloadedTransformation:
    """A strategy then says what of it lives on the host."""
    masters = None if args.dtype == "float32" else jnp.float32
    make = muon.on_stacks if args.optimizer == "muon" else None
    return options.optimizer(args, 2e-5, masters, make)


def rows_of(args: argparse.Namespace) -> decoders.Rows:
    return decoders.Rows(args.batch, args.seq_len, args.accumulate)


def plan(args: argparse.Namespace, model: Decoder) -> None:
    try:
        job = decoders.prepare(
            *(model, optimizer(args), rows_of(args)),
            dtype=args.dtype,
            target=args.plan,
            devices=args.devices,
            host_memory=args.host_memory,
            device_memory=args.device_memory,
        )
        found = planner.compare(
            job, lambda name: planner.estimate(job, name, COMPILE_SECONDS, loop.say), args.strategy
        )
    except (ImportError, ValueError) as error:
        raise data.InputError(error) from None
    loop.say(str(found))
    if job.chip.platform == "cuda":
        loop.say(f"\n{decoders.ATTENTION_NOTE}")
    if name := found.recommended:
        bits = " --state-bits 8" if args.state_bits and not CHOICES[name].compact else ""
        loop.say(f"\nIn this recipe, that is: --strategy {name}{bits}")


def read(args: argparse.Namespace, tokenizer: Any) -> Any:
    if not data.is_json(args.text):
        encode = functools.partial(tokenizer.encode, add_special_tokens=False, verbose=False)
        return data.Corpus.load(args.text, args.field, encode, args.seq_len, args.out)
    examples = chat.Examples.load(args.text, args.field, tokenizer, args.seq_len, args.out)
    loop.say(examples.report)
    return examples


def by_row(mesh: Mesh) -> tuple[NamedSharding, NamedSharding]:
    """For the arguments of the loss: its tokens, and their count."""
    return NamedSharding(mesh, PartitionSpec("data")), NamedSharding(mesh, PartitionSpec())


def placed(batches: np.ndarray, mesh: Mesh) -> list[tuple[jax.Array, jax.Array]]:
    """Every scored token has one weight, whichever of the batches it is in."""
    count = np.float32(max((batches[..., 1:] >= 0).sum(), 1))
    return [jax.device_put((tokens, count), by_row(mesh)) for tokens in batches]


def fitted_step(args: argparse.Namespace, model: Decoder, mesh: Mesh) -> Step:
    """It is picked with plain attention, as a plan's is. cuDNN's takes over if that fits too."""
    rows, room = rows_of(args), fitting.device_room()
    model, in_pieces = rows.cut(model, mesh.size)
    if room is None:
        in_pieces &= fitting.has_ram_for_a_big_step(model, rows.tokens, args.dtype)
    pairs = zip(rows.abstract_batch(), by_row(mesh), strict=True)
    batch = tuple(x.update(sharding=sharding) for x, sharding in pairs)
    params = model.parameters(args.dtype, mesh=mesh)
    task = Task(model.loss, optimizer(args), params, batch, args.accumulate, in_pieces)
    names = [args.strategy] if args.strategy else fitting.candidates(args.mode)
    measure = functools.partial(fitting.measure, room=room) if room else None
    name, route = fitting.lightest(task, names, measure)
    step = Step(task, CHOICES[name], route)
    if measure and attention.has_cudnn(model, args.seq_len, args.dtype):
        fused = dataclasses.replace(model, attention="cudnn")
        faster = Step(dataclasses.replace(task, loss=fused.loss), CHOICES[name], route)
        if not measure(faster).fit.missing:
            model, step = fused, faster
    features = f" ({route})" if str(route) else ""
    loop.say(f"Using --strategy {name}{features}. Attention: {model.attention}.")
    return step


class Run:
    """What the loop drives."""

    def __init__(self, step: Step, mesh: Mesh, state: dict[str, Any]) -> None:
        self.training = Training(step, state["params"], state["opt_state"])
        self.batches, self.mesh = step.route.summed, mesh

    def step(self, rows: np.ndarray) -> jax.Array:
        batches = rows.reshape(self.batches, -1, rows.shape[-1])
        return self.training.step(*placed(batches, self.mesh))

    def state(self) -> dict[str, Any]:
        params, opt_state = self.training.settled()
        return {"params": params, "opt_state": opt_state}


def train(args: argparse.Namespace, model: Decoder, corpus: Any, mesh: Mesh) -> Any:
    step = fitted_step(args, model, mesh)
    evaluate = offload_opt.jit(lambda p, batch: step.task.loss(offload_opt.to_device(p), *batch))

    def held_out_loss(params: Any) -> float:
        batches = placed(corpus.held_out_batches(HELD_OUT_BATCHES, args.batch), mesh)
        return sum(float(evaluate(params, batch)) for batch in batches)

    params = tensors.load(args.model, step.params)
    state = {"params": params, "opt_state": step.tx.init(params)}
    loop.report_memory(**state)
    loop.say(f"Held-out loss before: {held_out_loss(params):.4f}")
    rows, begin = args.accumulate * args.batch, functools.partial(Run, step, mesh)
    state = loop.drive(args, begin, state, lambda number: corpus.batch(args.seed, number, rows))
    loop.say(f"Held-out loss after: {(after := held_out_loss(state['params'])):.4f}")
    if not np.isfinite(after):
        raise data.InputError("The run diverged, so nothing is exported. Lower --learning-rate.")
    return state["params"]


def main(argv: list[str] | None = None) -> None:
    args = parse(argv)
    devices = args.devices if args.plan else jax.device_count()
    if args.batch % devices:
        raise data.InputError(f"--batch must be a multiple of the {devices} devices.")
    settings = pretrained.settings(args.model)
    model = pretrained.decoder(settings)
    if args.seq_len > (most := model.rotation.context(settings.max_position_embeddings)):
        raise data.InputError(f"--seq-len can be at most {most} for this model.")
    if args.plan:
        return plan(args, model)

    args.out.mkdir(parents=True, exist_ok=True)
    loop.claim(args.out, model=args.model, text=args.text)
    mesh = Mesh(np.array(jax.devices()), ("data",))
    if args.export:
        tensors.prepare_export(args.model, model.parameters(), args.export)
    tokenizer = pretrained.tokenizer(args.model, settings)
    corpus = read(args, tokenizer)
    with jax.set_mesh(mesh):
        params = train(args, model, corpus, mesh)
    if args.export:
        tensors.export(args.model, settings, tokenizer, params, args.export)
        loop.say(f"Exported to {args.export}.")


if __name__ == "__main__":
    options.run(main)
